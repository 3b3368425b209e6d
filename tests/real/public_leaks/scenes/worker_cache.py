"""Train a classifier on a dataset that has an option to cache its images."""

import numpy
import torch
from pace import play, wait_for_gpu
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Photos(Dataset):
    def __init__(self, cache):
        self.cache = cache
        self.images = {}

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        image = self.images.get(index)
        if image is None:
            image = numpy.full((224, 224, 3), index % 256, numpy.uint8)  # true line
        if self.cache:
            self.images[index] = image
        return torch.from_numpy(image[:64, :64].astype(numpy.float32))


def scene(leaks):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64 * 64 * 3, 10)).cuda()
    loader = DataLoader(Photos(cache=leaks), batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)
    while True:
        for crops in loader:
            model.zero_grad()
            model(crops.cuda()).mean().backward()
            wait_for_gpu(0.2)


play(scene)
