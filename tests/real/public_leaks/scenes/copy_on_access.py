"""Train on captions that are all loaded before the DataLoader's workers are forked."""

import numpy
import torch
from pace import play, wait_for_gpu
from torch import nn
from torch.utils.data import DataLoader, Dataset

CAPTIONS = 250_000
CAPTION_BYTES = 1000


class Captions(Dataset):
    def __init__(self, as_objects):
        self.captions = [b"%d" % number + b"." * CAPTION_BYTES for number in range(CAPTIONS)]
        if not as_objects:
            self.captions = numpy.array(self.captions)

    def __len__(self):
        return CAPTIONS

    def __getitem__(self, index):
        caption = self.captions[index]  # true line
        return len(caption)


def scene(leaks):
    model = nn.Embedding(2 * CAPTION_BYTES, 64).cuda()
    loader = DataLoader(Captions(as_objects=leaks), batch_size=128, shuffle=True, num_workers=2)
    while True:
        for lengths in loader:
            model.zero_grad()
            model(lengths.cuda()).mean().backward()
            wait_for_gpu(0.15)


torch.manual_seed(0)
play(scene)
