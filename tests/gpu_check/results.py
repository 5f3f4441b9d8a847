"""Prints the results, and saves them with some traces."""

import json
import shutil
import threading
from pathlib import Path

from harness import Check

# With the two files of results, a folder then has eight files and under 64 MiB.
MOST_TRACES, LARGEST_TRACE = 6, 10 << 20
EXAMPLE = "kernels transformer"


class Results:
    def __init__(self, folder: Path | None) -> None:
        self.folder, self.lock = folder, threading.Lock()
        self.checks: list[Check] = []
        self.lines: list[str] = []

    def add(self, check: Check) -> None:
        with self.lock:
            self.checks.append(check)
            detail = "; ".join(check.notes) + "".join(f"\n  ! {it}" for it in check.problems)
            self.say(f"{check.outcome:<8}{check.name:<40}{check.seconds:4.0f} s  {detail}")

    def say(self, line: str) -> None:
        """Saves at every line, so that a run which is killed leaves what it had."""
        print(line, flush=True)
        self.lines.append(line)
        if self.folder:
            fields = ("name", "outcome", "seconds", "problems", "notes", "figures")
            checks = [{name: getattr(it, name) for name in fields} for it in self.checks]
            (self.folder / "results.json").write_text(json.dumps(checks, indent=1) + "\n")
            (self.folder / "results.txt").write_text("\n".join(self.lines) + "\n")

    def save_traces(self, folder: Path) -> None:
        """The example beside torch.profiler's of the same work, then those of failed checks."""
        files = {}
        for check in sorted(self.checks, key=lambda it: (it.name != EXAMPLE, not it.problems)):
            if check.problems or check.name.startswith("kernels"):
                files[f"{check.stem.name}.dltrace"] = check.trace
            if check.name == EXAMPLE:
                files[f"{check.stem.name}.json"] = check.stem.with_suffix(".json")
        there = {name: file for name, file in files.items() if file and file.exists()}
        fitting = [name for name, file in there.items() if file.stat().st_size <= LARGEST_TRACE]
        for name in fitting[:MOST_TRACES]:
            shutil.copyfile(there[name], folder / name)

    def finish(self) -> int:
        if self.folder:
            self.save_traces(self.folder)
        names = {
            outcome: [it.name for it in self.checks if it.outcome == outcome]
            for outcome in ("ok", "failed", "skipped")
        }
        if names["failed"]:
            self.say(f"failed: {', '.join(names['failed'])}")
        self.say(", ".join(f"{len(them)} {outcome}" for outcome, them in names.items()))
        return 1 if names["failed"] else 3 if names["skipped"] else 0
