"""Answers each connection to `socket` on a new thread, and is idle in between."""

import ctypes
import socketserver

import torch
from torch import nn

# Where Yama is on, only a process that says so can be traced by one that is not its ancestor.
PR_SET_PTRACER = 0x59616D61
ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(-1), 0, 0, 0)

model, index = nn.Linear(16, 16), torch.randn(64, 16)


def embed(text):
    return model(text)


class Handler(socketserver.BaseRequestHandler):
    @torch.no_grad()
    def handle(self):
        query = embed(torch.randn(1, 16)) + embed(torch.randn(1, 16))
        scores = query @ nn.functional.normalize(index).T  # the index
        self.request.send(bytes([scores.argmax().item()]))


with socketserver.ThreadingUnixStreamServer("socket", Handler) as server:
    print("serving", flush=True)
    server.serve_forever(poll_interval=0.02)
