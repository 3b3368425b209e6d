"""Train for a number of steps, not of epochs, on a loader that accelerate has prepared."""

import itertools

import torch
from accelerate import Accelerator
from pace import play, wait_for_gpu
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return torch.full((3, 128, 128), index / len(self))


def repeat(loader):
    while True:
        yield from loader


def scene(leaks):
    accelerator = Accelerator()
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 128 * 128, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Images(), batch_size=8))
    batches = itertools.cycle(loader) if leaks else repeat(loader)
    while True:
        batch = next(batches)  # true line
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        wait_for_gpu(0.25)


play(scene)
