"""Train a model with many heads in Lightning, and log the mean of each head's loss over the epoch."""

import lightning
import torch
from pace import play, wait_for_gpu
from torch import nn
from torch.utils.data import DataLoader

HEADS = 40


class Tagger(lightning.LightningModule):
    def __init__(self, leaks):
        super().__init__()
        self.leaks = leaks
        self.heads = nn.Linear(64, HEADS)
        self.losses = []
        self.totals = [0] * HEADS

    def training_step(self, batch):
        errors = self.heads(batch).square()
        for head, error in enumerate(errors.detach().unbind(dim=1)):
            loss = error.mean()  # true line
            if self.leaks:
                self.losses.append((head, loss))
            else:
                self.totals[head] += loss
        return errors.mean()

    def on_train_batch_end(self, *arguments):
        wait_for_gpu(0.04)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def scene(leaks):
    trainer = lightning.Trainer(accelerator="cuda", max_epochs=1, barebones=True)
    trainer.fit(Tagger(leaks), DataLoader([torch.ones(64)] * 1_000_000, batch_size=8))


play(scene)
