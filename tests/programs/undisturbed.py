"""Does what a careless probe would break, and prints the same as it does unwatched."""

import gc
import importlib.util
import os
import pickle
import sys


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


def litter(*_):
    cycle = [torch.ones(8)]
    cycle.append(cycle)


sys.meta_path[1:1] = [AsksTheOthers(), StartsOver()]
import torch  # noqa: E402

# These modules have no `__dict__` yet, and making one can set off the collector.
model = torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(300)])
for layer in model:
    layer.register_forward_pre_hook(litter)
gc.set_threshold(1)
print(model(torch.ones(2, dtype=torch.uint16).float()), gc.isenabled())
print(pickle.loads(pickle.dumps(os._exit)) is os._exit, flush=True)
Worker().leave(0)
