"""Whether memory stays flat: over 50 million events, and over shapes that never repeat.

Each row gives the most memory that a process has held by a fifth, half and all of the run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from analysis import events_in, report
from screens import Screen

PROGRAM = Path(__file__).with_name("endless.py")
STEPS = {"events": 17_500, "shapes": 10_000}


def measure(dltop, kind, steps, folder):
    levels, trace = folder / "levels.json", folder / "run.dltrace"
    program = [sys.executable, PROGRAM, kind, str(steps), levels]

    def take_levels():
        text = levels.read_text()
        levels.unlink()
        return zip(*json.loads(text), strict=True)

    subprocess.run(program, check=True)
    alone, _ = take_levels()
    yield "program, unwatched", alone

    subprocess.run([dltop, "record", "-o", trace, "--", *program], check=True)
    watched, recorder = take_levels()
    yield "program, recorded", watched
    yield "dltop record", recorder
    _, peak, summary = report(dltop, trace)
    if summary["steps"] != steps or not summary["complete"]:
        sys.exit(f"{kind}: the trace is not whole")
    yield f"dltop report of {events_in(trace):,} events in {trace.stat().st_size:,} bytes", [peak]

    capped = ["--capture", "all", "-o", trace, "--max-size", "10MB"]
    screen = Screen([dltop, "run", *capped, "--", *program])
    screen.wait("/step")
    while not levels.exists():
        screen.tour_ms(1)
    screen.close()
    _, viewer = take_levels()
    yield f"dltop run, its trace capped to {trace.stat().st_size:,} bytes", viewer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dltop")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--fraction", type=float, default=1, help="of the steps, for a short run")
    arguments, rows = parser.parse_args(), []
    for kind, steps in STEPS.items():
        with tempfile.TemporaryDirectory() as folder:
            steps = int(steps * arguments.fraction)
            for name, peaks in measure(arguments.dltop, kind, steps, Path(folder)):
                rows.append({"name": f"{kind}: {name}", "peak_bytes": peaks})
                if not arguments.json:
                    sizes = ", ".join(f"{peak / 1e6:.1f}" for peak in peaks)
                    print(f"{kind}: {name}: {sizes} MB", flush=True)
    if arguments.json:
        print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
