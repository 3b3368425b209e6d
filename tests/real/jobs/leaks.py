"""Training loops with a leak, or with its usual cure. Each line of input is `NAME leaks` or `NAME healthy`.

A comment with a loop's name marks each line whose tensors its leak keeps.
"""

import functools
import gc
import itertools
import os
import random
import select
import sys
import time
from collections import deque

import torch
from talk import say
from torch import nn

WIDTH = 512


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, 8))

    def forward(self, batch):
        hidden = self.embed(batch)  # hooks
        return self.head(hidden)


def new_batch(rows=256):
    return torch.randn(rows, WIDTH, device="cuda")


def train(model, optimizer):
    """Makes tensors that are larger than any leak's, and short-lived."""
    optimizer.zero_grad()
    model(new_batch(4096)).square().mean().backward()
    optimizer.step()


def losses(leaks, model):
    history, batch, layers = [], new_batch(), nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()).cuda()
    while True:
        loss = layers(batch).square().mean()  # losses
        history.append(loss if leaks else loss.item())
        yield


def running_total(leaks, model):
    total, batch, layer = 0, new_batch(), nn.Linear(WIDTH, WIDTH).cuda()
    while True:
        error = (layer(batch) - batch).abs().mean()  # running_total
        total += error if leaks else error.detach()
        yield


def cache(leaks, model):
    @functools.lru_cache(maxsize=None if leaks else 8)
    def encoded(request):
        return torch.zeros(random.Random(request).randint(64, 256), WIDTH, device="cuda")  # cache

    for request in itertools.count():
        encoded(request)
        yield


def hooks(leaks, model):
    seen = [] if leaks else deque(maxlen=1)
    other = Net().cuda()
    other.embed.register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
    while True:
        other(new_batch())
        yield


def evaluation(leaks, model):
    predictions, batch = [], new_batch()
    while True:
        with torch.set_grad_enabled(leaks):
            logits = model.head(model.embed(batch))  # evaluation
        predictions.append(logits.cpu())
        yield


def traceback(leaks, model):
    def attempt():
        scores = torch.ones(256, WIDTH, device="cuda")  # traceback
        raise ValueError(f"no use for {scores.shape}")

    errors = []
    while True:
        try:
            attempt()
        except ValueError as error:
            errors.append(error if leaks else str(error))
        yield


def hidden_state(leaks, model):
    weights, state = torch.randn(WIDTH, WIDTH, device="cuda", requires_grad=True), new_batch()
    while True:
        state = torch.tanh(state @ weights)  # hidden_state
        state = state if leaks else state.detach()
        yield


def concatenation(leaks, model):
    keys, token = new_batch(64), new_batch(16)
    while True:
        keys = torch.cat([keys if leaks else keys[-48:], token])  # concatenation
        yield


def view(leaks, model):
    firsts, batch = [], new_batch()
    while True:
        features = batch * 2  # view
        firsts.append(features[0] if leaks else features[0].cpu())
        yield


def checkpoints(leaks, model):
    best = [] if leaks else deque(maxlen=3)
    while True:
        best.append({name: value.clone() for name, value in model.state_dict().items()})  # checkpoints
        yield


def gradients(leaks, model):
    norms, batch, weights = [], new_batch(), torch.randn(WIDTH, WIDTH, device="cuda", requires_grad=True)
    while True:
        loss = (batch @ weights).sum()
        loss.backward()  # gradients
        norms.append(weights.grad if leaks else weights.grad.sum().item())
        weights.grad = None
        yield


def moving_average(leaks, model):
    average = model.embed.weight.detach().clone()
    while True:
        with torch.set_grad_enabled(leaks):
            average = average * torch.sigmoid(model.embed.weight)  # moving_average
        yield


def copies_on_the_host(leaks, model):
    outputs, batch = [] if leaks else deque(maxlen=2), new_batch()
    while True:
        torch.ones(4096, WIDTH)  # it takes the heap's new pages, and keeps none
        outputs.append(batch.cpu().numpy())  # copies_on_the_host
        yield


def arrays(leaks, model):
    import numpy  # only the full environment has it

    frames = [] if leaks else deque(maxlen=2)
    while True:
        screen = numpy.ones((2048, WIDTH))
        frames.append(screen[:64].copy())  # arrays
        yield


def main():
    model = Net().cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for request in iter(functools.partial(os.read, 0, 100), b""):
        name, how = request.decode().split()
        loop = globals()[name](how == "leaks", model)
        for step, _ in enumerate(loop):
            train(model, optimizer)
            time.sleep(0.02)  # as long as kernels might take
            if step == 1:
                say()
            if select.select([sys.stdin], [], [], 0)[0]:
                break
        loop.close()
        gc.collect()


main()
