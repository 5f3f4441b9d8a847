"""How near the saving that dltop predicts is to what a program's mended form really saves.

Each program in the folder has a step loop, and a mended form under `--fixed`. Both forms are timed
unwatched, in turns. Only those whose findings come to a tenth of a step or more are listed.
"""

import argparse
import ast
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

MIN_SHARE = 0.1


def predicted(dltop, program):
    command = [dltop, "report", "--format", "json", "--", sys.executable, program]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    findings = report["findings"]
    return findings[0]["rule"] if findings else None, sum(each["share"] for each in findings)


def with_a_clock(program):
    """The program's code, with a call of `tick` at the end of each pass of its step loop."""
    tree = ast.parse(program.read_text())
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For)]
    named = [loop for loop in loops if "step" in ast.unparse(loop.target)]
    training = [loop for loop in loops if ".step()" in ast.unparse(loop)]
    (named or training[-1:])[0].body.append(ast.parse("tick()").body[0])
    return compile(ast.fix_missing_locations(tree), program, "exec")


def step_time(code, arguments):
    """The mean of the steps after the first, in a child that has imported torch already."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        ticks, sys.argv, sys.stdout = [], ["program", *arguments], None
        exec(code, {"__name__": "__main__", "tick": lambda: ticks.append(time.perf_counter())})
        os.write(writing, str((ticks[-1] - ticks[0]) / (len(ticks) - 1)).encode())
        os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with open(reading) as answer:
        return float(answer.read())


def use_one_thread():
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # An optimiser's first use imports much, which each child would otherwise do again.
    torch.optim.SGD([torch.zeros(1)]).zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dltop")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--programs", type=Path, default=Path(__file__).parent / "programs/cases")
    arguments = parser.parse_args()
    use_one_thread()

    rows = []
    for program in sorted(arguments.programs.glob("*.py")):
        rule, share = predicted(arguments.dltop, program)
        if share >= MIN_SHARE:
            code = with_a_clock(program)
            turns = range(arguments.rounds)
            ratios = [step_time(code, ["--fixed"]) / step_time(code, []) for _ in turns]
            saved = 1 - statistics.median(ratios)
            row = {"name": program.stem, "rule": rule, "predicted": share, "measured": saved}
            rows.append({**row, "error": abs(share / saved - 1)})
    if arguments.json:
        print(json.dumps(rows, indent=2))
        return
    print(f"{'share of a step':<48}{'predicted':>10}{'measured':>10}{'error':>8}")
    for row in rows:
        print("{name:<32}{rule:<16}{predicted:>10.0%}{measured:>10.0%}{error:>8.0%}".format(**row))
    print(f"median error: {statistics.median(row['error'] for row in rows):.0%}")


if __name__ == "__main__":
    main()
