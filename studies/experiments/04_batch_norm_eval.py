"""A BatchNorm CNN's predictions on EuroSAT, with and without `eval()`."""

import copy

import pandas as pd
import plotly.express as px
import torch

import autoreg
from studies import kit


def predict(model, x, order, size):
    with torch.no_grad():
        labels = torch.cat([model(x[batch]).argmax(1) for batch in order.split(size)])
    return labels[order.argsort()]


def main():
    arguments = kit.parser(__doc__).parse_args()
    x, y = kit.eurosat(arguments.data, 4000)
    no_dropout = dict.fromkeys(("dropout_conv", "dropout_linear", "dropout_input"), autoreg.OFF)
    result = autoreg.tune(
        kit.cnn(batch_norm=True),
        (x[:2000], y[:2000]),
        n_trials=2,
        space=no_dropout,
        training=autoreg.Training(max_epochs=30),
        n_jobs=arguments.n_jobs,
    )
    x, y = torch.from_numpy(x[2000:]), torch.from_numpy(y[2000:])
    orders = {"shuffled": torch.arange(len(y)), "sorted by class": y.argsort(stable=True)}
    right, rows = predict(result.model, x, orders["shuffled"], 256), []
    for mode in ("eval", "train"):
        for name, order in orders.items():
            for size in (256, 32, 4, 1):
                model = copy.deepcopy(result.model).train(mode == "train")
                said = predict(model, x, order, size)
                afterwards = predict(model.eval(), x, orders["shuffled"], 256)
                shares = [float(hits.float().mean()) for hits in (said == y, said != right, afterwards == y)]
                rows.append((mode, name, size, *shares))
    found = pd.DataFrame(rows, columns=["mode", "rows", "batch", "accuracy", "changed", "accuracy in eval afterwards"])
    kit.write_page(
        arguments.out / "04_batch_norm_eval.html",
        "BatchNorm with and without eval()",
        "In training mode a batch is normalised by its own statistics, which also overwrite the stored ones.",
        found,
        px.line(found, "batch", "accuracy", color="mode", line_dash="rows", log_x=True, markers=True),
    )


if __name__ == "__main__":
    main()
