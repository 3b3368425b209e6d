"""Explain each image with a new class activation map."""

import torch
from pace import play, wait_for_gpu
from torch import nn


class Explainer:
    def __init__(self, layer):
        self.activations = []
        self.hook = layer.register_forward_hook(self.record)

    def record(self, layer, inputs, output):
        self.activations.append(output.detach().cpu())  # true line

    def heat_map(self):
        return self.activations[-1].mean(dim=1)


def scene(leaks):
    model = nn.Sequential(nn.Linear(768, 256), nn.ReLU(), nn.Linear(256, 10)).cuda()
    while True:
        explainer = Explainer(model[1])
        model.zero_grad()
        model(torch.randn(49, 768, device="cuda"))[:, 0].sum().backward()
        explainer.heat_map()
        if not leaks:
            explainer.hook.remove()
        wait_for_gpu(0.5)


play(scene)
