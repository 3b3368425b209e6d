"""Generate a video for one prompt after another. A prompt's keys and values serve all of its denoising steps."""

import itertools

import torch
from diffusers.models.attention_processor import Attention
from pace import play, wait_for_gpu

WIDTH = 1024
DENOISING_STEPS = 10


class CachingProcessor:
    def __init__(self):
        self.cache = {}

    def __call__(self, attention, latents, encoder_hidden_states, attention_mask, prompt):
        text = encoder_hidden_states
        if prompt not in self.cache:
            self.cache[prompt] = attention.to_k(text), attention.to_v(text)  # true line
        keys, values = self.cache[prompt]
        return attention.get_attention_scores(attention.to_q(latents), keys) @ values


@torch.no_grad()
def scene(leaks):
    blocks = [Attention(WIDTH, heads=1, dim_head=WIDTH, processor=CachingProcessor()).cuda() for _ in range(4)]
    for prompt in itertools.count():
        text = torch.randn(1, 512, WIDTH, device="cuda")
        latents = torch.randn(1, 2048, WIDTH, device="cuda")
        for _ in range(DENOISING_STEPS):
            for block in blocks:
                latents = latents + block(latents, text, prompt=prompt)
            wait_for_gpu(0.3)
        if not leaks:
            for block in blocks:
                block.processor.cache.clear()


play(scene)
