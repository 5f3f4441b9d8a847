"""Runs the commands of a check, and gathers what it finds."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path

import judges

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
LONGEST_COMMAND_SECONDS = 200


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def need(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise Skipped(f"{sys.executable} has no {package}")


def printed(output: str) -> dict:
    """What one of `programs` says of itself. Libraries may print too."""
    return json.loads([line for line in output.splitlines() if line.startswith('{"')][-1])


def library_path(links: Path) -> str:
    """NVRTC and cuBLAS as the loader is told, or else from PyTorch's wheels or the toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or []
    folders = [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")
    # Names with no version are tried first, so a toolkit anywhere would win over the wheels.
    for name in ("libnvrtc.so", "libcublas.so"):
        if found := [file for folder in folders for file in sorted(folder.glob(f"{name}.*"))]:
            (links / name).symlink_to(found[-1])
    paths = [os.environ.get("LD_LIBRARY_PATH"), *map(str, [links, *(folders or [toolkit])])]
    return ":".join(filter(None, paths))


class Machine:
    """What all checks share."""

    def __init__(self, binaries: Path, folder: Path, seconds: float, is_stand_in: bool) -> None:
        self.binaries, self.folder, self.is_stand_in = binaries.resolve(), folder, is_stand_in
        self.deadline = time.monotonic() + seconds
        # From a copy, so that a trace names nobody's own folders.
        self.programs = shutil.copytree(HERE / "programs", folder / "programs")
        self.environment = {name: it for name, it in os.environ.items() if name != "DLTOP_GPU"} | {
            "LD_LIBRARY_PATH": library_path(folder),
            "DLTOP_TEST_PYTHON": sys.executable,
            "OMP_NUM_THREADS": "2",
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TRITON_CACHE_DIR": str(folder / "triton"),
        }
        self.has_run: set[str] = set()


class Check:
    def __init__(self, machine: Machine, name: str) -> None:
        self.machine, self.name, self.dltop = machine, name, machine.binaries / "dltop"
        self.stem = machine.folder / name.replace(" ", "-")
        self.outcome, self.seconds = "ok", 0.0
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.figures: dict = {}
        # The last trace, or the one in which the first problem was found.
        self.trace: Path | None = None
        self.recordings = 0

    def perform(self, body: Callable[["Check"], None]) -> "Check":
        started = time.monotonic()
        try:
            body(self)
        except Skipped as reason:
            self.outcome = "skipped"
            self.note(str(reason))
        except Failed as problem:
            self.problems.append(str(problem))
        except Exception:  # A report that lacks a field must not end the other checks.
            self.problems.append(traceback.format_exc(limit=-2).rstrip())
        self.outcome = "failed" if self.problems else self.outcome
        self.seconds = time.monotonic() - started
        return self

    def note(self, text: str) -> None:
        self.notes.append(text)

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            self.problems.append(problem)

    def judge(self, problems: Iterable[str], mode: str = "") -> None:
        for problem in problems:
            self.problems.append(f"{mode}: {problem}" if mode else problem)

    def need_a_card(self) -> None:
        if self.machine.is_stand_in:
            raise Skipped("a stand-in cannot run it")

    def python(self, program: str | Path, *arguments: str | Path) -> list[str | Path]:
        need("torch")
        flags = ["--stand-in"] if self.machine.is_stand_in else []
        return [sys.executable, self.machine.programs / program, *arguments, *flags]

    def run(self, *command: str | Path, on: str = "torch", **variables: str) -> str:
        """A command's output. `on` names the stand-in that it needs if there is no GPU."""
        seconds = min(self.machine.deadline - time.monotonic(), LONGEST_COMMAND_SECONDS)
        if seconds < 5:
            raise Skipped("there is no time left")
        prefix = [ROOT / "tests/stand-in/run", on] if on and self.machine.is_stand_in else []
        # Unlike Python's own limit, this one ends the command's children too.
        line = ["timeout", "--kill-after=3", f"{seconds:.1f}", *prefix, *command]
        environment = self.machine.environment | variables
        ran = subprocess.run(
            line, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
        if ran.returncode and time.monotonic() >= self.machine.deadline - 0.1:
            raise Skipped("time ran out")
        if ran.returncode:
            words = " ".join(Path(word).name for word in command)
            output = (ran.stdout + ran.stderr)[-1500:].rstrip()
            raise Failed(f"status {ran.returncode} from {words}\n{output}")
        return ran.stdout

    def record(
        self, command: list, *options: str, mode: str = "default", on: str = "torch"
    ) -> tuple[str, dict]:
        """A command's output and its report. `mode` is the value of DLTOP_GPU."""
        self.recordings += 1
        trace = Path(f"{self.stem}-{self.recordings}.dltrace")
        self.trace = self.trace if self.problems and self.trace else trace
        variables = {} if mode == "default" else {"DLTOP_GPU": mode}
        record = [self.dltop, "record", "-o", trace, *options, "--", *command]
        output = self.run(*record, on=on, **variables)
        report = self.run(self.dltop, "report", "--all", "--format", "json", trace, on="")
        return output, json.loads(report)

    def watch(self, command: list, *options: str, mode: str = "default") -> tuple[str, dict]:
        """As `record`, where every part of the probe must have worked."""
        output, report = self.record(command, *options, mode=mode)
        self.judge(judges.whole(report, mode), mode)
        return output, report
