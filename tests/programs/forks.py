"""Forks beside threads that run ops, as a DataLoader does beside a thread that saves a checkpoint.

Each trial is a process of its own, so that the probe is starting in some of them as they fork.
"""

import os
import signal
import sys
import threading
import warnings

import torch

warnings.simplefilter("ignore", DeprecationWarning)
FORKS = 10


def trial():
    hung = 0
    for _ in range(FORKS):
        # A new thread copies torch's list of callbacks at its first op.
        threads = [threading.Thread(target=torch.ones, args=(8,)) for _ in range(3)]
        for thread in threads:
            thread.start()
        child = os.fork()
        if not child:
            signal.alarm(60)
            torch.ones(3).cos()
            os._exit(0)
        hung += os.waitpid(child, 0)[1] != 0
        for thread in threads:
            thread.join()
    return hung


# Torch sets each op up at its first call, under a lock that a fork can inherit unwatched too.
torch.ones(3).cos()
hung = 0
for _ in range(int(sys.argv[1]) // FORKS):
    child = os.fork()
    if not child:
        os._exit(trial())
    hung += os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
print("hung:", hung)
