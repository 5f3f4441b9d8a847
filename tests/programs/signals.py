"""Signals a job that runs under dltop in each way that people do, and prints how many arrived.

Its arguments are the words that come before the job's own.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

# The wake-up descriptor counts each delivery, where Python's handlers would merge two.
JOB = """
import os, signal, sys
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT}:
    signal.signal(number, lambda *_: None)
print(os.getpid(), flush=True)
heard = b""
while signal.SIGRTMAX not in heard:
    heard += os.read(reader, 1)
    print(heard[-1], flush=True)
"""


def family(pid):
    """A process and all that descend from it."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(stat.parent.name)] = int(stat.read_text().rsplit(")")[-1].split()[1])
        except OSError:
            continue
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found


def named(word, pid):
    return [it for it in family(pid) if word in Path(f"/proc/{it}/cmdline").read_text()]


SENDERS = {
    "dltop": lambda dltop, job: [dltop],
    "the job": lambda dltop, job: [job],
    "the group": lambda dltop, job: [-dltop],
    "timeout": lambda dltop, job: [dltop, -dltop],
    "a scheduler": lambda dltop, job: family(dltop),
    "a scheduler, from the bottom": lambda dltop, job: family(dltop)[::-1],
    "pkill dltop": lambda dltop, job: named(sys.argv[1], dltop),
    "pkill -f the script": lambda dltop, job: named("set_wakeup_fd", dltop),
}
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGALRM, signal.SIGRTMIN]

# dltop inherits this, as it does SIGHUP from `nohup` and SIGINT from a script's `&`.
signal.signal(signal.SIGUSR1, signal.SIG_IGN)

for name, targets in SENDERS.items():
    command = [*sys.argv[1:], sys.executable, "-c", JOB]
    dltop = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    job = int(dltop.stdout.readline())
    pids = targets(dltop.pid, job)
    for target in pids:
        for number in SIGNALS:
            os.kill(target, number)
    heard = [int(dltop.stdout.readline()) for _ in SIGNALS]
    # A scheduler warns first, and later signals the same pids again.
    time.sleep(0.5)
    for target in pids:
        os.kill(target, signal.SIGTERM)
    heard.append(int(dltop.stdout.readline()))
    # This one is passed on after any second copy of the others would have been.
    os.kill(dltop.pid, signal.SIGRTMAX)
    heard += [int(line) for line in dltop.stdout]
    assert dltop.wait() == 0
    sent = [*SIGNALS, signal.SIGTERM, signal.SIGRTMAX]
    print(f"{name}: {sorted(heard) == sorted(sent) or heard}")
