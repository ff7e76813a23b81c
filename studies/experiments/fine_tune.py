"""Fine-tune a pretrained model from the Hugging Face hub, which `transformers` downloads by name.

    python studies/experiments/fine_tune.py text banking77.csv.gz --rows 3000 --timeout 600
    python studies/experiments/fine_tune.py images eurosat32.npz --rows 2000 --timeout 600

The table has the columns text and target. The archive has x, bytes of shape (rows, height, width, 3), and y.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from torch.utils.data import DataLoader

import autoreg

TEXT_MODEL, IMAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def text(path: Path, rows: int) -> tuple[torch.nn.Module, object, autoreg.Training]:
    """Sentences are tokenised and padded batch by batch, in the loader's collate_fn."""
    table = pd.read_csv(path).sample(frac=1, random_state=0)
    labels, names = pd.factorize(table["target"], sort=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)

    def collate(items: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
        sentences, targets = zip(*items, strict=True)
        batch = tokenizer(list(sentences), padding=True, truncation=True, max_length=48, return_tensors="pt")
        return {**batch, "labels": torch.tensor(targets)}

    loader = DataLoader(list(zip(table["text"], labels, strict=True))[:rows], batch_size=32, collate_fn=collate)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL, num_labels=len(names))
    return model, loader, autoreg.Training(lr=5e-5, max_epochs=3)  # the rate and epochs of transformers' Trainer


def images(path: Path, rows: int) -> tuple[torch.nn.Module, object, autoreg.Training]:
    archive = np.load(path)
    chosen = np.random.default_rng(0).permutation(len(archive["y"]))[:rows]
    x = ((archive["x"][chosen] / 255 - IMAGENET_MEAN) / IMAGENET_STD).transpose(0, 3, 1, 2).astype(np.float32)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        IMAGE_MODEL, num_labels=len(np.unique(archive["y"])), ignore_mismatched_sizes=True
    )
    return model, (x, archive["y"][chosen]), autoreg.Training(lr=5e-5, batch_size=32, max_epochs=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["text", "images"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--timeout", type=float, default=600)
    parser.add_argument("--n-trials", type=int)
    parser.add_argument("--n-jobs", type=int)
    args = parser.parse_args()
    torch.manual_seed(0)  # for the new last layer
    model, data, training = {"text": text, "images": images}[args.task](args.path, args.rows)
    result = autoreg.tune(
        model, data, training=training, timeout=args.timeout, n_trials=args.n_trials, n_jobs=args.n_jobs
    )
    print(result)
    print(result.study.trials_dataframe(("number", "value", "state", "params")).to_string(index=False))


if __name__ == "__main__":
    main()
