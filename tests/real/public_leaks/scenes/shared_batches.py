"""Test a model, and note each batch's targets for a score at the end."""

import torch
from pace import play, wait_for_gpu
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Scans(Dataset):
    def __init__(self):
        # Made once: with new tensors for each sample the workers' heaps grow, and the twin would not be flat.
        self.sample = torch.ones(1024), torch.ones(256, 256)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return self.sample


@torch.no_grad()
def scene(leaks):
    model = nn.Linear(1024, 256).cuda()
    all_targets = []
    positives = 0
    for scans, targets in DataLoader(Scans(), batch_size=4, num_workers=2):  # true line
        model(scans.cuda())
        positives += targets.sum().item()
        if leaks:
            all_targets.append(targets)
        wait_for_gpu(0.25)


play(scene)
