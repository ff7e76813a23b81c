"""Weight decay for a CNN on EuroSAT, from 0 up to where it hurts: as Adam's L2 penalty, and decoupled in AdamW."""

import torch

import autoreg
from studies import kit

VALUES = {
    torch.optim.Adam: [0, 1e-5, 1e-4, 1e-3, 1e-2, 3e-2, 1e-1],
    torch.optim.AdamW: [0, 1e-2, 0.3, 3, 10],
}


def main():
    arguments = kit.parser(__doc__).parse_args()
    x, y = kit.eurosat(arguments.data, 2000)
    data = autoreg.Data((x[:1000], y[:1000]), val=(x[1000:], y[1000:]))
    parts = []
    for optimizer, values in VALUES.items():
        training = autoreg.Training(optimizer, lr=3e-3, max_epochs=40, patience=None)
        found = autoreg.sweep(
            kit.cnn, data, "weight_decay", values, seeds=2, training=training, n_jobs=arguments.n_jobs
        )
        shown = found.table[["value", "score", "low", "high", "accuracy", "gap", "best_epoch", "verdict"]]
        parts += [f"{optimizer.__name__}. {' '.join(found.lead())}", shown, found.plot(), found.plot("curves")]
    kit.write_page(arguments.out / "01_weight_decay.html", "Weight decay", *parts)


if __name__ == "__main__":
    main()
