"""Tune a plain network on scikit-learn's handwritten digits, and write its report to out/demo.html."""

from pathlib import Path

from sklearn.datasets import load_digits
from torch import nn

import autoreg

x, y = load_digits(return_X_y=True)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10))

result = autoreg.tune(model, (x / 16, y))
print(result)

Path("out").mkdir(exist_ok=True)
print(f"\nThe full report is in {result.report('out/demo.html')}")
