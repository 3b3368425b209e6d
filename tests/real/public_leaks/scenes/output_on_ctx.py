"""Evaluate a network whose activation is a custom autograd function."""

import gc

import torch
from pace import play, wait_for_gpu
from torch import nn


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, leaks):
        result = values.exp()  # true line
        if leaks:
            ctx.result = result
        else:
            ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        (result,) = ctx.saved_tensors or (ctx.result,)
        return gradient * result, None


def scene(leaks):
    layer = nn.Linear(32, 1024).cuda()
    while True:
        batch = torch.randn(128, 32, device="cuda")
        rates = Exponential.apply(layer(batch), leaks)
        rates.mean().item()
        wait_for_gpu(0.1)


gc.disable()  # The torch of the report hid this cycle from the collector. Today's does not.
play(scene)
