"""The time of a sweep whose runs may be stacked, over that of the same runs one at a time, by the model's width.

A model that holds a buffer is never stacked, so an unused one switches stacking off. Where the rule declines to stack,
the ratio is 1.
"""

import argparse
import time

import torch
from sklearn.datasets import make_classification

import autoreg
from studies import kit

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    data = make_classification(3000, 20, n_informative=8, random_state=0)
    options = {"training": autoreg.Training(max_epochs=15), "n_jobs": 1, "device": device, "progress": False}
    autoreg.sweep(kit.mlp(20, 2, 16), data, "weight_decay", [0, 0.1, 1], **options)  # untimed, for the imports
    for width in (16, 32, 64, 128, 256):
        seconds = []
        for stackable in (True, False):
            model = kit.mlp(20, 2, width, rate=0.2)
            if not stackable:
                model.register_buffer("unused", torch.zeros(1))
            started = time.perf_counter()
            autoreg.sweep(model, data, "weight_decay", [0, 0.01, 0.1, 0.3, 1], **options)
            seconds.append(time.perf_counter() - started)
        print(f"width {width:4}: {seconds[0]:.2f} s against {seconds[1]:.2f} s, {seconds[0] / seconds[1]:.2f}")
