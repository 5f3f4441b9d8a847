"""What the PyTorch probe costs, against torch.profiler. A ratio is the peer's figure over ours."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import turns
from turns import command, paired_row, row

WORKLOADS = {**turns.WORKLOADS, "threads": turns.FOLDER / "workloads/four_threads.py"}
FULL, PLAIN = "torch.profiler with shapes, stacks and memory", "torch.profiler"
ALONE = "no profiler"
# The first window of a sampled run lies within so many stretches.
FIRST_STRETCHES = 6


def report(dltop, trace):
    return json.loads(subprocess.check_output([dltop, "report", "--format", "json", trace]))


def recorded(dltop, workload, folder, rounds):
    own = command(workload)
    commands = {"alone": own, "ours": [dltop, "record", "-o", folder / "ours", "--", *own]}
    has_one_thread = workload in turns.WORKLOADS.values()
    if has_one_thread:
        # With the calls of `step` as the steps, the wait for a turn is in none.
        line = 1 + workload.read_text().splitlines().index("    def step():")
        named = ["--step", f"{workload.name}:{line}"]
        commands["named"] = [dltop, "record", *named, "-o", folder / "named", "--", *own]
    times = turns.one_at_a_time(commands, 4 * rounds)
    yield paired_row("unwatched", times["ours"], times["alone"], ALONE)
    if has_one_thread:
        reported = report(dltop, folder / "named")["activities"][0]["step_ns"] / 1e9
        yield row("reported", reported, statistics.mean(times["alone"]), ALONE)


def profilers(dltop, workload, folder, rounds):
    commands = {kind: command(workload, watcher=kind) for kind in ("plain", "full")}
    commands["ours"] = [dltop, "record", "-o", folder / "ours", "--", *command(workload)]
    times = turns.one_at_a_time(commands, rounds)
    yield paired_row("full", times["ours"], times["full"], FULL)
    yield paired_row("plain", times["ours"], times["plain"], PLAIN)


def sampled(dltop, workload, folder, _):
    watcher = [dltop, "record", "--capture", "sampled", "-o", folder / "sampled", "--"]
    ours, alone = turns.side_by_side([[*watcher, *command(workload)], command(workload)])
    yield row("sampled", sum(ours), sum(alone), ALONE)
    yield row("sampled-later", sum(ours[FIRST_STRETCHES:]), sum(alone[FIRST_STRETCHES:]), ALONE)


def run(workload, profiler="none", watcher=()):
    """The workload's own figures, when the whole command ended, and the watcher's peak."""
    words = [*watcher, *command(workload, "whole", profiler)]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(words, stdout=output, stderr=output, env=turns.ENVIRONMENT)
        own_peak = 0
        while process.poll() is None:
            own_peak = max(own_peak, peak_of(process.pid))
            time.sleep(0.02)
        finished = time.time()
        output.seek(0)
        lines = output.read().splitlines()
    if process.returncode != 0:
        sys.exit("\n".join(lines))
    figures = json.loads(next(line for line in lines if line.startswith('{"steps"')))
    return {**figures, "finished": finished, "watcher_peak": own_peak}


def peak_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")), 0)


def results(dltop, workload, folder, _):
    alone, ours = run(workload), run(workload, watcher=(dltop, "report", "--"))
    plain, full = run(workload, "plain"), run(workload, "full")
    yield row("answer", ours["finished"] - ours["ended"], plain["answer"], PLAIN)
    extra = max(ours["peak"] - alone["peak"], 0) + ours["watcher_peak"]
    yield row("memory", extra, plain["peak"] - alone["peak"], PLAIN)
    steps = run(workload, watcher=(dltop, "record", "-o", folder / "whole", "--"))["steps"]
    size = (folder / "whole").stat().st_size
    yield row("size", size / steps, full["bytes"] / full["steps"], FULL)


PARTS = {part.__name__: part for part in (recorded, profilers, sampled, results)}


def main():
    parser = turns.parser(__doc__, WORKLOADS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments, rows = parser.parse_args(), []
    for name, workload in turns.chosen(arguments, WORKLOADS):
        # torch.profiler sees only the thread that starts it.
        for part in [it for it in arguments.parts if name != "threads" or it == "recorded"]:
            with tempfile.TemporaryDirectory() as folder:
                measured = PARTS[part](arguments.dltop, workload, Path(folder), arguments.rounds)
                rows += [it | {"name": f"{it['name']}-{name}"} for it in measured]
    turns.show(rows, arguments.json)


if __name__ == "__main__":
    main()
