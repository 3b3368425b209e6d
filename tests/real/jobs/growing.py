"""A training loop that runs until it fails, or is told to end. Its arguments are what it keeps, and how many MiB."""

import select
import sys
import time

import torch
from talk import pause, say
from torch import nn

WIDTH = 1024
kind = sys.argv[1]
rows = int(sys.argv[2]) * 256

model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)).cuda()
optimizer = torch.optim.Adam(model.parameters())
batch = torch.empty(8192, WIDTH, device="cuda")
features = torch.empty(rows, WIDTH, device="cuda")
history = []


def step():
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()


step()
pause()
while not select.select([sys.stdin], [], [], 0)[0]:
    step()
    if kind == "gpu":
        history.append(features * 2)  # on the GPU
    elif kind == "host":
        history.append(torch.ones(rows, WIDTH).numpy())  # in RAM
    elif len(history) < 50:
        history.append(features * 2)  # a cache that fills, and then stays as it is
    elif kind == "cache":
        kind = "full"
        say()
    time.sleep(0.05)  # as long as kernels might take

torch.empty(1 << 40, device="cuda")  # far too large
