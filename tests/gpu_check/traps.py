"""Programs that look wasteful and are not, run with the GPU as torch's default device.

No finding may name a line that ends in `# not-waste`. `# not-waste: A|B` bars those rules alone.
"""

import math
import re
from functools import partial
from pathlib import Path

import judges
from harness import Check, Failed, Skipped

MARK = re.compile(r"# not-waste(?:: (\S+))?$")
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
HOST_ONLY = re.compile(r"numpy|gloo|\.apply_\(")
# It goes on the line of the import, so that the lines keep their numbers.
TO_THE_DEVICE = "import torch, common; torch.set_default_device(common.DEVICE)"


def checks(folder: Path | None) -> dict:
    files = sorted(folder.glob("*.py")) if folder else []
    files = [file for file in files if not HOST_ONLY.search(file.read_text())]
    return {f"traps {it.stem}": partial(trap, source=it) for it in files} or {"traps": missing}


def missing(check: Check) -> None:
    raise Skipped("there are none for a GPU: name their folder with --traps")


def trap(check: Check, source: Path) -> None:
    check.need_a_card()
    text, moved = re.subn(r"(?m)^import torch$", TO_THE_DEVICE, source.read_text(), count=1)
    lines = enumerate(text.splitlines(), 1)
    marks = {number: mark[1] or "" for number, line in lines if (mark := MARK.search(line))}
    if not moved or not marks:
        raise Skipped("it needs a line `import torch`, and a mark")
    name = f"trap_{source.name}"
    (check.machine.programs / name).write_text(text)
    try:
        expected = NUMBER.findall(check.run(*check.python(name)))
    except Failed as problem:
        raise Skipped(f"it fails unwatched: {problem}") from None
    output, report = check.watch(check.python(name))
    found = NUMBER.findall(output)
    # Kernels that add with atomics change the last digits from run to run.
    is_close = partial(math.isclose, rel_tol=1e-4, abs_tol=1.5e-3)
    is_same = len(found) == len(expected) and all(
        map(is_close, map(float, found), map(float, expected))
    )
    check.require(is_same, f"watching changed its output from {expected} to {found}")
    check.judge(judges.trap(report, name, marks))
