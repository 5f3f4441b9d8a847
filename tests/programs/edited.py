"""Edits its own file before its first op, and imports a module that it has only just written."""

import importlib
import time
from pathlib import Path

import torch

time.sleep(0.1)
Path(__file__).write_text("# one\n# two\n" + Path(__file__).read_text())
Path("generated.py").write_text(
    "def run(table):\n    for _ in range(6):\n        table.exp().sum().item()\n"
)
importlib.invalidate_caches()
importlib.import_module("generated").run(torch.ones(8, 8))
