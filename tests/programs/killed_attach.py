"""Kills `dltop attach` at each of its calls of ptrace in turn, and checks the job after each.

Arguments: dltop, and a library that kills the process which loads it at call number KILL_AT.
"""

import ctypes
import itertools
import os
import select
import signal
import subprocess
import sys

import torch

PR_SET_PTRACER = 0x59616D61
torch.set_num_threads(1)
matrix = torch.randn(384, 384)
product = matrix @ matrix


def computing(stop):
    """It is nearly always inside a kernel, whose sums are in vector registers."""
    while not select.select([stop], [], [], 0)[0]:
        assert torch.equal(matrix @ matrix, product)


def reading(stop):
    """Python would hide a system call that failed, by trying it again."""
    assert ctypes.CDLL(None).read(stop, ctypes.create_string_buffer(1), 1) == 1


def polling(stop):
    """The kernel goes on with this call in a way of its own, to keep the time that is left."""
    wanted = (ctypes.c_int * 2)(stop, select.POLLIN)
    assert ctypes.CDLL(None).poll(wanted, 1, 600_000) == 1


def survives(job, call):
    """Returns whether dltop was killed."""
    (stop, tell_to_stop), (is_ready, tell_ready) = os.pipe(), os.pipe()
    pid = os.fork()
    if not pid:
        ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(-1), 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR2])
        os.write(tell_ready, b"!")
        job(stop)
        os._exit(signal.pthread_sigmask(signal.SIG_BLOCK, []) != {signal.SIGUSR2})
    os.read(is_ready, 1)
    environment = {**os.environ, "LD_PRELOAD": sys.argv[2], "KILL_AT": str(call)}
    command = [sys.argv[1], "attach", str(pid), "--steps", "1"]
    attach = subprocess.run(command, env=environment)
    os.write(tell_to_stop, b"!")
    assert os.waitpid(pid, 0)[1] == 0, (job.__name__, call)
    return attach.returncode == -signal.SIGKILL


for job in (computing, reading, polling):
    print(job.__name__, next(call for call in itertools.count(1) if not survives(job, call)) > 15)
