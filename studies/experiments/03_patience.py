"""Patience of 3, 5, 10, 20 and 50 for an MLP on three tables: where training stops, and the loss that it leaves."""

import autoreg
from studies import kit

TASKS = {"vehicle": "classification", "spambase": "classification", "california_housing": "regression"}


def main():
    arguments = kit.parser(__doc__).parse_args()
    parts = []
    for name, task in TASKS.items():
        data = autoreg.Data(kit.table(arguments.data, name)[:2000], target="target", task=task)
        training = autoreg.Training(max_epochs=300)
        found = autoreg.sweep(kit.mlp, data, "patience", [3, 5, 10, 20, 50], training=training, n_jobs=arguments.n_jobs)
        shown = found.table[["value", "epochs", "best_epoch", "score", "behind", "behind_low", "behind_high"]]
        parts += [f"{name}. {' '.join(found.lead())}", shown, found.plot()]
    kit.write_page(arguments.out / "03_patience.html", "Patience", *parts)


if __name__ == "__main__":
    main()
