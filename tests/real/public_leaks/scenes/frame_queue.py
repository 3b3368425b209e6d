"""Track people in the frames that a camera thread reads."""

import queue
import threading

import numpy
import torch
from pace import play, wait_for_gpu
from torch import nn

FRAME_INTERVAL_S = 1 / 15
MAX_QUEUED = 2


def capture(frames, stopped, leaks):
    while not stopped.wait(FRAME_INTERVAL_S):
        if frames.qsize() >= MAX_QUEUED and not leaks:
            continue
        frame = numpy.full((360, 640, 3), 128, numpy.uint8)  # true line
        frames.put(frame)


@torch.no_grad()
def scene(leaks):
    detector = nn.Linear(3, 4).cuda()
    frames = queue.Queue()
    stopped = threading.Event()
    threading.Thread(target=capture, args=(frames, stopped, leaks)).start()
    try:
        while True:
            frame = torch.from_numpy(frames.get()).cuda()
            detector(frame.float()).max().item()
            wait_for_gpu(0.125)
    finally:
        stopped.set()


play(scene)
