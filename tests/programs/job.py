"""Trains until a file named `stop` appears. Prints whether a second run of as many steps agrees."""

import ctypes
import os
import select
import signal
import sys
import threading

import torch
from torch import nn

# Where Yama is on, only a process that says so can be traced by one that is not its ancestor.
PR_SET_PTRACER = 0x59616D61
ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(-1), 0, 0, 0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.Linear(8, 8)

    def forward(self, x):
        return self.attention(x) + torch.linspace(0, 1, 8).exp()  # the table


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def train(goes_on):
    torch.manual_seed(0)
    model, steps = Model(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    while goes_on(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        steps += 1
        if steps % 50 == 0:
            print("step", steps, flush=True)
    return steps, [parameter.tolist() for parameter in model.parameters()]


def main():
    steps, weights = train(lambda _: not os.path.exists("stop"))
    agrees = train(lambda done: done < steps) == (steps, weights)
    print(f"agrees: {agrees}, signals: {heard}")


heard = []
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
    signal.signal(number, lambda number, _: heard.append(number))
if "epoll" in sys.argv:
    # A stop of any kind makes this call fail, unless whoever stopped it starts it again.
    os.mkfifo("wake")
    poll, events = select.epoll(), ctypes.create_string_buffer(64)
    poll.register(os.open("wake", os.O_RDWR), select.EPOLLIN)
    print("waiting", flush=True)
    heard += ["cut short"] * (ctypes.CDLL(None).epoll_wait(poll.fileno(), events, 1, -1) != 1)
if "thread" in sys.argv:
    thread = threading.Thread(target=main)
    thread.start()
    thread.join()
else:
    main()
