"""Weight decay alone, dropout alone and both, for a CNN on EuroSAT: accuracy, and the gap to the training rows."""

import autoreg
from studies import kit


def main():
    arguments = kit.parser(__doc__).parse_args()
    x, y = kit.eurosat(arguments.data, 4500)
    data = autoreg.Data((x[:1000], y[:1000]), val=(x[1000:1500], y[1000:1500]), test=(x[1500:], y[1500:]))
    found = autoreg.compare_regularizers(
        kit.cnn,
        data,
        regularizers=["weight_decay", "dropout"],
        metric="accuracy",
        training=autoreg.Training(lr=3e-3, max_epochs=70, patience=20),
        n_jobs=arguments.n_jobs,
    )
    columns = ["strength", "score", "gain", "gain_low", "gain_high", "train_score", "gap", "log loss", "verdict"]
    kit.write_page(
        arguments.out / "02_decay_and_dropout.html",
        "Weight decay and dropout",
        " ".join(found.lead()),
        found.table.set_index("regularizer")[columns],
        found.plot(),
        found.plot("gap"),
    )


if __name__ == "__main__":
    main()
