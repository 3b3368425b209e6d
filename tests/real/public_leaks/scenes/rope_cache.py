"""Serve images of whatever size each request asks for."""

import functools
import inspect
import random

import torch
from diffusers.models.transformers.transformer_qwenimage import QwenEmbedRope
from pace import play, wait_for_gpu

UNCACHED = inspect.unwrap(QwenEmbedRope._compute_video_freqs)


@torch.no_grad()
def scene(leaks):
    QwenEmbedRope._compute_video_freqs = functools.lru_cache(maxsize=None if leaks else 4)(UNCACHED)
    rope = QwenEmbedRope(theta=10_000, axes_dim=[16, 56, 56], scale_rope=True)
    requests = random.Random(0)
    gpu = torch.device("cuda")
    while True:
        height = requests.randrange(48, 96)
        width = requests.randrange(48, 96)
        patches = torch.randn(height * width, 64, dtype=torch.complex64, device=gpu)
        frequencies, _ = rope([(1, height, width)], max_txt_seq_len=64, device=gpu)  # true line
        torch.view_as_real(patches * frequencies).mean().item()
        wait_for_gpu(0.5)


play(scene)
