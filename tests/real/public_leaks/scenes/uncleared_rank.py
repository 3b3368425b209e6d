"""One rank of a torchrun job that stores its shard of each result until the controller has fetched it."""

import itertools

import torch
import torch.distributed as dist
from pace import play, wait_for_gpu
from torch import nn


@torch.no_grad()
def scene(leaks):
    model = nn.Linear(512, 2048).cuda()
    is_head = dist.get_rank() == 0
    shards = {}
    for call in itertools.count():
        log_probabilities = model(torch.randn(256, 512, device="cuda")).log_softmax(dim=-1)
        shards[call] = log_probabilities.cpu()  # true line
        dist.barrier()
        if is_head or not leaks:
            del shards[call]
        wait_for_gpu(0.5)


dist.init_process_group("gloo")
play(scene)
