"""Validate a segmentation model."""

import numpy
import torch
from pace import play, wait_for_gpu
from torch import nn

CLASSES = 8


@torch.no_grad()
def scene(leaks):
    model = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, CLASSES)).cuda().eval()
    masks = []
    pixels_by_class = numpy.zeros(CLASSES, numpy.int64)
    while True:
        images = torch.rand(2, 256, 256, 3).cuda()
        scores = model(images)
        mask = scores.argmax(dim=-1).cpu().numpy()  # true line
        if leaks:
            masks.append(mask)
        else:
            pixels_by_class += numpy.bincount(mask.ravel(), minlength=CLASSES)
        wait_for_gpu(0.2)


play(scene)
