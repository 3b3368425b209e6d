"""Train an anomaly detector in Lightning, with a precision-recall curve over its pixels."""

import lightning
import torch
from pace import play, wait_for_gpu
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryPrecisionRecallCurve


class Detector(lightning.LightningModule):
    def __init__(self, leaks):
        super().__init__()
        self.leaks = leaks
        self.decoder = nn.Linear(16, 128 * 128)
        self.curve = BinaryPrecisionRecallCurve(validate_args=False)

    def training_step(self, batch):
        return self.decoder(batch).square().mean()

    def validation_step(self, batch):
        logits = self.decoder(batch)
        is_anomaly = torch.zeros_like(logits, dtype=torch.bool)
        self.curve.update(logits, is_anomaly)  # true line

    def on_train_batch_end(self, *arguments):
        wait_for_gpu(0.2)

    def on_validation_batch_end(self, *arguments):
        wait_for_gpu(0.1)

    def on_validation_epoch_end(self):
        if not self.leaks:
            self.curve.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def scene(leaks):
    loader = DataLoader([torch.ones(16)] * 128, batch_size=16)
    trainer = lightning.Trainer(accelerator="cuda", max_epochs=-1, barebones=True)
    trainer.fit(Detector(leaks), loader, loader)


play(scene)
