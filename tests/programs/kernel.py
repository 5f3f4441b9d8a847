"""Starts a Jupyter kernel, and has it run each line of standard input: a cell, as a JSON string."""

import json
import sys

from jupyter_client import KernelManager

manager = KernelManager(transport="ipc", ip="kernel")
manager.start_kernel()
client = manager.client()
client.start_channels()
client.wait_for_ready()
for line in sys.stdin:
    reply = client.execute_interactive(json.loads(line), allow_stdin=False)["content"]
    print(f"In[{reply['execution_count']}]:", reply.get("ename", "ok"), flush=True)
client.stop_channels()
manager.shutdown_kernel()
