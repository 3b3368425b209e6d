"""Predict over a large dataset in Lightning."""

import lightning
import torch
from pace import play, wait_for_gpu
from torch import nn
from torch.utils.data import DataLoader


class Encoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 4096)

    def forward(self, batch):
        return self.layer(batch)

    def on_predict_batch_end(self, *arguments):
        wait_for_gpu(0.1)


def scene(leaks):
    loader = DataLoader([torch.ones(64)] * 200_000, batch_size=32)
    trainer = lightning.Trainer(accelerator="cuda", barebones=True)
    trainer.predict(Encoder(), loader, return_predictions=leaks)  # true line


play(scene)
