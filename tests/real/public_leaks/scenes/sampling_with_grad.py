"""Sample images with a denoising loop of one's own."""

import torch
from diffusers import DDIMScheduler, UNet2DModel
from pace import play, wait_for_gpu

SIDE = 32


def scene(leaks):
    unet = UNet2DModel(
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
    ).cuda()
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(1000)
    while True:
        latents = torch.randn(1, 3, SIDE, SIDE, device="cuda")
        for timestep in scheduler.timesteps:
            with torch.set_grad_enabled(leaks):
                noise = unet(latents, timestep).sample  # true line
                latents = scheduler.step(noise, timestep, latents).prev_sample
            wait_for_gpu(0.75)


torch.backends.cudnn.enabled = False  # The stand-in has no convolutions, so torch uses its own.
play(scene)
