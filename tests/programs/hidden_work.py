"""Does wasteful work where a check could miss it. The argument names the way."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import torch

# OpenMP hangs in a child that is forked once its threads have started.
torch.set_num_threads(1)
model = torch.nn.Linear(64, 64)


def clean(*_):
    for _ in range(6):
        model(torch.randn(8, 64)).sum().item()


def waste(*_):
    for _ in range(6):
        batch = torch.randn(8, 64)
        for _ in range(10):
            model(batch).sum().item()


def start(way, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, __file__, way], **quiet, **options)


def in_a_pool(task=waste):
    clean()
    # Leaving the block kills the workers at once.
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(task, range(2))


def in_a_clean_pool():
    in_a_pool(clean)


def with_a_spawned_loader():
    """Its worker unpickles a tensor before it starts to work, and is killed at the exit."""
    global loader
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = torch.utils.data.DataLoader(torch.randn(64, 64), batch_size=8, **options)
    for batch in loader:
        model(batch).sum().item()


def without_the_probe():
    clean()
    start("waste", env={**os.environ, "PYTHONPATH": "."}).wait()


def until_told_to_stop():
    clean()
    open("started", "w").close()
    while not os.path.exists("stop") and os.path.exists("started"):
        time.sleep(0.05)


def in_a_survivor():
    clean()
    start("until_told_to_stop", start_new_session=True)
    while not os.path.exists("started"):
        time.sleep(0.05)


def beside_a_survivor_without_torch():
    clean()
    subprocess.Popen(["sleep", "10"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def in_a_killed_child():
    clean()
    if not os.fork():
        model(torch.ones(64))
        time.sleep(1)
        waste()
        os.kill(os.getpid(), signal.SIGKILL)
    os.wait()


def after_a_failed_exit():
    clean()
    for arguments, options in [(["x"], {}), ([], {"code": 1}), ([2**40], {}), ([], {})]:
        try:
            os._exit(*arguments, **options)
        except (TypeError, OverflowError):
            continue
    waste()
    os._exit(status=0)


def compiled():
    global model
    model = torch.compile(model, backend="aot_eager")
    waste()


def in_long_steps():
    total = torch.zeros(2)
    for _ in range(2):
        for _ in range(132_000):
            total = total + 1
        model(torch.randn(64))


def borrowed():
    """Tensors hold 8 MB of an array, and half a megabyte more for a while in each step."""
    array = np.ones((2000, 1000), "f")
    whole, again, part = map(torch.from_numpy, (array, array, array[1000:]))
    mapped = torch.from_numpy(np.memmap("mapped", "f", "w+", shape=(4000, 1000)))
    own = torch.ones(1000, 250)
    alias = torch.from_numpy(own.numpy()[10:])
    for step in range(30):
        for tensor in (whole, again, part, mapped, alias):
            tensor[step].sum().item()
        torch.from_numpy(np.ones(125_000, "f"))[:8].sum().item()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
