"""Each function is a loop that is slow in one way. A comment marks the line of each finding."""

import gc
import io
import threading
import time

import torch
from torch import nn

torch.set_num_threads(1)
model = nn.Linear(16, 4)


def train(batch):
    model.zero_grad()
    model(batch).square().mean().backward()
    with torch.no_grad():
        model.weight -= 0.01 * model.weight.grad


def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end: pass  # fmt: skip # noqa: E701 # the busy line


def computes():
    for _ in range(12):
        train(torch.randn(8, 16))
        spin(0.03)


def sleeps():
    for step in range(12):
        train(torch.randn(8, 16))
        time.sleep(0.8 if step == 5 else 0.03)  # the sleep


def waits_for_the_gil():
    def hog():
        while not done: pass  # fmt: skip # noqa: E701 # the holder

    done = False
    thread = threading.Thread(target=hog)
    thread.start()
    for _ in range(12):
        train(torch.randn(8, 16))
        for _ in range(8):
            time.sleep(0.0005)
    done = True
    thread.join()


def collects():
    for _ in range(5):
        train(torch.randn(8, 16))
        gc.collect()  # the collection


class Large:
    def __reduce__(self):
        time.sleep(0.05)  # the checkpoint
        return int, ()


def saves():
    for _ in range(6):
        for _ in range(2):
            train(torch.randn(8, 16))
        torch.save(Large(), io.BytesIO())


def detects_anomalies():
    for _ in range(5):
        with torch.autograd.set_detect_anomaly(True):  # the setting
            train(torch.randn(8, 16))


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.01)  # the slow item
        return torch.randn(16)


def loads():
    loader = torch.utils.data.DataLoader(Slow(), 4, num_workers=1, multiprocessing_context="fork")
    for batch in loader:
        train(batch)


for loop in [computes, sleeps, waits_for_the_gil, collects, saves, detects_anomalies, loads]:
    loop()
