"""Does what a careless probe would break, and prints the same as it does unwatched."""

import gc
import importlib.util
import multiprocessing
import os
import pickle
import signal
import sys
import time


class AsksTheOthers:
    def find_spec(self, name, path=None, target=None):
        others = (finder for finder in sys.meta_path if finder is not self)
        return next(filter(None, (it.find_spec(name, path, target) for it in others)), None)


class StartsOver:
    is_busy = False

    def find_spec(self, name, path=None, target=None):
        if self.is_busy or name != "torch":
            return None
        self.is_busy = True
        return importlib.util.find_spec(name)


class Worker:
    leave = os._exit


def work():
    torch.ones(2).erf()
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)


sys.meta_path[1:1] = [AsksTheOthers(), StartsOver()]
import torch  # noqa: E402


class Model(torch.nn.Sequential):
    def forward(self, x):
        gc.collect()
        cycle = [torch.ones(8)]
        cycle.append(cycle)
        del cycle
        # The others have no `__dict__` yet, and making them all would set off the collector.
        return last(x)


model = Model(*[torch.nn.Tanh() for _ in range(2000)])
last = model[-1]
for _ in range(2):
    result = model(torch.ones(2, dtype=torch.uint16).float())
print(result, gc.isenabled())
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
print(pickle.loads(pickle.dumps(os._exit)) is os._exit, flush=True)
Worker().leave(0)
