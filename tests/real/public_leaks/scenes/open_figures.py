"""Train an autoencoder in Lightning, and plot a reconstruction after each epoch."""

import lightning
import torch
from matplotlib import pyplot
from pace import play, wait_for_gpu
from torch import nn
from torch.utils.data import DataLoader

SIDE = 1024


class Autoencoder(lightning.LightningModule):
    def __init__(self, leaks):
        super().__init__()
        self.leaks = leaks
        self.layers = nn.Sequential(nn.Linear(SIDE, 32), nn.Linear(32, SIDE))

    def training_step(self, rows):
        return (self.layers(rows) - rows).square().mean()

    def on_train_batch_end(self, *arguments):
        wait_for_gpu(0.25)

    @torch.no_grad()
    def on_train_epoch_end(self):
        picture = self.layers(torch.rand(SIDE, SIDE, device="cuda")).cpu().numpy()
        figure, axes = pyplot.subplots()
        axes.imshow(picture)  # true line
        if not self.leaks:
            figure.clear()
            pyplot.close(figure)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def scene(leaks):
    trainer = lightning.Trainer(accelerator="cuda", max_epochs=-1, barebones=True)
    trainer.fit(Autoencoder(leaks), DataLoader([torch.ones(SIDE)] * 48, batch_size=8))


pyplot.switch_backend("agg")
play(scene)
