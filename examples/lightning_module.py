"""Tune a LightningModule with Lightning's own Trainer. Nothing is added to the module."""

import tempfile

import lightning
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import autoreg


class Classifier(lightning.LightningModule):
    def __init__(self, hidden: int = 128) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", F.cross_entropy(self.network(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


class Digits(lightning.LightningDataModule):
    def setup(self, stage: str) -> None:
        digits = load_digits()
        self.x, self.y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(self.x[:600], self.y[:600]), batch_size=50, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(self.x[600:], self.y[600:]), batch_size=600)


if __name__ == "__main__":
    lightning.seed_everything(0)
    result = autoreg.tune(Classifier(), Digits(), trainer={"max_epochs": 5, "devices": 1}, trainings=4)
    print(result)
    with tempfile.TemporaryDirectory() as folder:
        reloaded = Classifier.load_from_checkpoint(result.export(f"{folder}/winner.ckpt"))
