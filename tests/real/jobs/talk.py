"""How the jobs talk to the tests. Everything else in them is as a user would write it."""

import atexit
import json
import os
import sys
import time

import torch

# With or without a daemon, torch aborts if Python exits while autograd's thread is still tidying up after backward().
atexit.register(time.sleep, 0.5)


def say(**facts):
    memory = {"reserved": torch.cuda.memory_reserved(), "allocated": torch.cuda.memory_allocated()}
    sys.stdout.write(json.dumps({"pid": os.getpid(), **memory, **facts}) + "\n")
    sys.stdout.flush()


def pause(**facts):
    say(**facts)
    return sys.stdin.readline().strip()
