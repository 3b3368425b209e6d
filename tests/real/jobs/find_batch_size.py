"""Let accelerate find a batch size, from the argument down. A sample takes 64 MiB."""

import sys

import torch
from accelerate import find_executable_batch_size
from talk import pause

tried = []


@find_executable_batch_size(starting_batch_size=int(sys.argv[1]))
def train(batch_size):
    tried.append(batch_size)
    return torch.ones(batch_size, 64 << 20, dtype=torch.uint8, device="cuda")


batch = train()
pause(tried=tried)
