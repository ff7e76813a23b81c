"""Tune a PyTorch loop of your own. Two lines are added to it: `autoreg.prepare` and `autoreg.log`."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import autoreg

EPOCHS = 15
digits = load_digits()
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
x_train, y_train, x_val, y_val = x[:600], y[:600], x[600:], y[600:]


def train() -> nn.Module:
    torch.manual_seed(0)
    model = autoreg.prepare(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        model.train()
        losses = []
        for rows in torch.randperm(len(y_train)).split(50):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x_train[rows]), y_train[rows])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        schedule.step()
        autoreg.log(val_loss=validate(model), train_loss=sum(losses) / len(losses))
    return model


@torch.no_grad()
def validate(model: nn.Module) -> float:
    return F.cross_entropy(model.eval()(x_val), y_val).item()


if __name__ == "__main__":
    result = autoreg.tune(train, trainings=5)
    print(result)
    with autoreg.using(result):
        print(f"The same code with the winner's settings has a validation loss of {validate(train()):.4f}.")
