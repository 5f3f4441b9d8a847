"""How much of a hand-made fix's gain the patch of `dltop fix` gives.

`fixable` has programs with no mended form inside. Their namesakes in `cases` have one, under
`--fixed`. All forms are timed unwatched, in turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from savings import step_time, use_one_thread, with_a_clock


def patched(dltop, program, folder):
    """The program's code with the accepted patches, if there are any."""
    copy = folder / program.name
    copy.write_text(program.read_text())
    command = [dltop, "fix", "--apply", "--format", "json", "--", sys.executable, copy.name]
    outcome = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return with_a_clock(copy) if outcome["is_applied"] else None


def saved(before, after, rounds):
    return 1 - statistics.median(step_time(*after) / step_time(*before) for _ in range(rounds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dltop", type=lambda text: Path(text).resolve())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--programs", type=Path, default=Path(__file__).parent / "programs")
    arguments = parser.parse_args()
    programs = arguments.programs.resolve()
    use_one_thread()
    # The guarded cache lies beside the patched program.
    sys.path.insert(0, "")

    print(f"{'share of a step that is saved':<32}{'by hand':>10}{'by patch':>10}{'ratio':>8}")
    for program in sorted(programs.glob("fixable/*.py")):
        if not (case := programs / "cases" / program.name).exists():
            continue
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            code, original = patched(arguments.dltop, program, Path(folder)), with_a_clock(program)
            mendable = with_a_clock(case)
            by_hand = saved((mendable, []), (mendable, ["--fixed"]), arguments.rounds)
            by_patch = saved((original, []), (code, []), arguments.rounds) if code else 0.0
        row = f"{program.stem:<32}{by_hand:>10.0%}{by_patch:>10.0%}{by_patch / by_hand:>8.2f}"
        print(row, flush=True)


if __name__ == "__main__":
    main()
