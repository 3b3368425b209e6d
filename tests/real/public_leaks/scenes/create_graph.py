"""Take a differentiable saliency map of each batch."""

import torch
from pace import play, wait_for_gpu
from torch import nn


def scene(leaks):
    critic = nn.Sequential(nn.Linear(64, 1024), nn.Tanh(), nn.Linear(1024, 1)).cuda().requires_grad_(False)
    while True:
        batch = torch.randn(128, 64, device="cuda", requires_grad=True)
        if leaks:
            critic(batch).sum().backward(create_graph=True)  # true line
            saliency = batch.grad
        else:
            (saliency,) = torch.autograd.grad(critic(batch).sum(), batch, create_graph=True)
        saliency.norm().item()
        wait_for_gpu(0.15)


play(scene)
