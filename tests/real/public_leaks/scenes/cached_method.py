"""Load one detector after another, try it, and delete it."""

import torch
from pace import play, wait_for_gpu
from torch import nn
from transformers.pytorch_utils import compile_compatible_method_lru_cache

WIDTH = 2048


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(WIDTH, WIDTH)

    def anchors(self, count):
        return torch.linspace(0, 1, count, device="cuda")

    def forward(self, features):
        return self.backbone(features) + self.anchors(WIDTH)


class CachingDetector(Detector):
    anchors = compile_compatible_method_lru_cache(maxsize=32)(Detector.anchors)


@torch.no_grad()
def scene(leaks):
    while True:
        model = CachingDetector() if leaks else Detector()
        model.cuda()  # true line
        model(torch.randn(300, WIDTH, device="cuda"))
        wait_for_gpu(4)
        del model


play(scene)
