"""Runs the code of a notebook in IPython, with no kernel. It stops at the first error."""

import gc
import json
import sys

from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
with open(sys.argv[1]) as notebook:
    for cell in json.load(notebook)["cells"]:
        shell.run_cell(cell["source"], store_history=True).raise_error()
        # The next cell's code then comes to lie where this one's was.
        gc.collect(1)
