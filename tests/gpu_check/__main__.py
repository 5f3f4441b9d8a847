"""Checks the GPU paths on a GPU, and prints a line for each check.

It exits with 0 if all passed, 1 if one failed, and 3 if none failed but some could not run.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cost
import judge_cases
import models
import probe
import traps
import verdicts
from harness import Check, Machine
from results import Results

import runtime

PARTS = ("models", "kernels", "verdicts", "pytorch", "cost", "traps", "ops", "demos", "speed")


def doctor(check: Check) -> None:
    check.note("\n" + check.run(check.dltop, "doctor", sys.executable, on="runtime").rstrip())


def untimed(trap_folder: Path | None) -> dict:
    """These share the card. The longest come first."""
    return {
        **{f"models {name}": partial(models.unchanged, name=name) for name in models.MODELS},
        "ops against the CPU": runtime.ops_against_the_cpu,
        "ops against PyTorch": runtime.ops_against_pytorch,
        "kernels hand-over": models.hand_over,
        "pytorch unseen": probe.unseen,
        "pytorch nan": probe.nan,
        **traps.checks(trap_folder),
        **{f"demos {name}": partial(runtime.demo, name=name) for name in runtime.DEMOS},
    }


def timed() -> dict:
    """Each has the card to itself. The most valuable come first, in case time runs out."""
    return {
        **{f"kernels {name}": partial(models.kernels, name=name) for name in models.MODELS},
        **{f"verdicts {name}": partial(verdicts.bound, name=name) for name in verdicts.BOUNDS},
        "verdicts waits": verdicts.waits,
        "cost": cost.measure,
        "pytorch train": probe.train,
        "pytorch busy": probe.busy,
        "speed": runtime.speed,
    }


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--binaries", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=PARTS)
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="save results and traces here")
    parser.add_argument("--traps", type=Path, metavar="FOLDER", help="programs with no waste")
    parser.add_argument("--seconds", type=float, default=530, help="skip what is left after this")
    parser.add_argument("--stand-in", action="store_true", help="try this script with no GPU")
    given = parser.parse_args()
    for name in ("dltop", "ops"):
        if not os.access(given.binaries / name, os.X_OK):
            parser.error(f"{given.binaries} has no {name}: make it with --pack")
    if given.traps and not any(given.traps.glob("*.py")):
        parser.error(f"{given.traps} has no programs")
    if not given.traps and (given.binaries / "traps").is_dir():
        given.traps = given.binaries / "traps"
    if not given.only and not given.traps:
        print("The part `traps` is left out, as no folder was given with --traps.")
    given.only = given.only or [part for part in PARTS if part != "traps" or given.traps]
    try:
        if given.out:
            given.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    return given


def main() -> int:
    given = options()
    with tempfile.TemporaryDirectory(prefix="dltop-") as folder:
        machine = Machine(given.binaries, Path(folder), given.seconds, given.stand_in)
        results = Results(given.out)

        def perform(checks: dict, workers: int) -> None:
            def one(name: str) -> None:
                results.add(Check(machine, name).perform(checks[name]))

            with ThreadPoolExecutor(workers) as pool:
                try:
                    list(pool.map(one, checks))
                except KeyboardInterrupt:
                    machine.deadline = 0
                    raise

        def chosen(checks: dict) -> dict:
            return {name: it for name, it in checks.items() if name.split()[0] in given.only}

        first = {"doctor": doctor, "judges": judge_cases.check}
        cores = len(os.sched_getaffinity(0))
        perform(first | chosen(untimed(given.traps)), min(12, max(1, cores * 3 // 4)))
        perform(chosen(timed()), 1)
        return results.finish()


if __name__ == "__main__":
    sys.exit(main())
