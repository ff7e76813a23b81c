"""What the numbered studies share: their arguments, data, models and page."""

import argparse
import html
from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn


def parser(description: str) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("data", type=Path, help="the data folder that docs/studies.md describes")
    found.add_argument("out", type=Path, nargs="?", default=Path("out"), help="where the page goes (default: out)")
    found.add_argument("--n-jobs", type=int, help="cores to use (default: all)")
    return found


def table(folder: Path, name: str, seed: int = 0) -> pd.DataFrame:
    """Shuffled, and without repeated rows."""
    frame = pd.read_csv(folder / "tabular" / f"{name}.csv.gz")
    return frame.drop_duplicates(list(frame.columns.drop("target"))).sample(frac=1, random_state=seed)


def eurosat(folder: Path, rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """A random sample of standardised tiles, (rows, 3, 32, 32), and their classes."""
    with np.load(folder / "images" / "eurosat32.npz") as file:
        x, y = file["x"], file["y"]
    chosen = np.random.default_rng(seed).permutation(len(y))[:rows]
    x = x[chosen].transpose(0, 3, 1, 2).astype(np.float32, order="C")
    return (x - x.mean()) / x.std(), y[chosen].astype(np.int64)


def cnn(batch_norm: bool = False) -> nn.Module:
    """Small enough that dozens of trainings take a minute on a CPU."""

    def block(before: int, after: int, size: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, size, 2, 1), *[nn.BatchNorm2d(after)] * batch_norm, nn.ReLU()]

    head = nn.Flatten(), nn.Linear(16 * 4 * 4, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*block(3, 8, 4), *block(8, 16, 3), nn.MaxPool2d(2), *head)


def mlp(n_features: int, n_outputs: int, width: int = 128, rate: float = 0.0) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(n_features, width), nn.ReLU(), nn.Dropout(rate)),
        *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(rate)),
        nn.Linear(width, n_outputs),
    )


def write_page(path: Path, title: str, *parts: object) -> None:
    """One offline page of paragraphs, DataFrames and plotly figures. All but the figures are printed too."""
    blocks, has_plotly = [f"<h1>{html.escape(title)}</h1>"], False
    print(title)
    for part in parts:
        if isinstance(part, str):
            print(f"\n{part}")
            blocks.append(f"<p>{html.escape(part)}</p>")
        elif isinstance(part, pd.DataFrame):
            print(part.to_string(float_format="{:.4g}".format))
            blocks.append(part.to_html(float_format="{:.4g}".format, border=0))
        else:
            blocks.append(part.to_html(full_html=False, include_plotlyjs=not has_plotly, default_height=450))
            has_plotly = True
    style = "body{font:15px system-ui;max-width:60em;margin:2em auto}td,th{padding:.2em .7em;text-align:right}"
    head = f'<!doctype html><meta charset="utf-8"><title>{html.escape(title)}</title><style>{style}</style>'
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(head + "".join(blocks), encoding="utf-8")
    print(f"\nWrote {path}")
