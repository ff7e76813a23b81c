"""The time of `sweep` and `data_needs` over that of the plain loops that they replace."""

import time
from functools import partial

import pandas as pd
import torch
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import StandardScaler

import autoreg
from studies import kit

DECAYS, SEEDS = (0, 0.01, 0.1, 0.3, 1), 3


def ordinary_training(build, x, y, seed, weight_decay=1e-2):
    """What `autoreg.Training()` describes, in a DataLoader loop and on the same shares of the rows."""
    torch.manual_seed(seed)
    x, y, train = torch.from_numpy(x), torch.from_numpy(y), int(0.68 * len(y))
    model, val = build(), slice(train, int(0.85 * len(y)))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=weight_decay)
    return kit.train_plainly(model, optimizer, (x[:train], y[:train]), (x[val], y[val]))


def main():
    parser = kit.parser(__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; use it with --n-jobs 1")
    arguments = parser.parse_args()
    clock, options = time.process_time if arguments.cpu_time else time.perf_counter, {"n_jobs": arguments.n_jobs}

    def seconds(*calls):
        start = clock()
        for call in calls:
            call()
        return clock() - start

    frame = kit.table(arguments.data, "magic")[:3000]
    y = pd.factorize(frame.pop("target"))[0]
    table, tiles = (StandardScaler().fit_transform(frame).astype("float32"), y), kit.eurosat(arguments.data, 1000)
    mlp, forest = partial(kit.mlp, table[0].shape[1], 2, rate=0.3), RandomForestClassifier(random_state=0)
    ordinary_training(mlp, table[0][:100], y[:100], 0)  # neither side pays for imports or for starting workers
    autoreg.sweep(mlp(), table, "lr", [1e-3, 2e-3], **options)

    loop = [partial(ordinary_training, mlp, *table, seed, decay) for decay in DECAYS for seed in range(SEEDS)]
    rows = {
        "sweep, MLP, against 15 trainings": (
            seconds(partial(autoreg.sweep, mlp(), table, "weight_decay", DECAYS, seeds=SEEDS, **options)),
            seconds(*loop),
        )
    }
    for name, build, data in (("MLP", mlp, table), ("CNN", kit.cnn, tiles)):
        rows[f"data_needs, {name}, against 3 trainings"] = (
            seconds(partial(autoreg.data_needs, build(), data, **options)),
            seconds(*(partial(ordinary_training, build, *data, seed) for seed in range(3))),
        )
    rows["data_needs, forest, against 3 fits"] = (
        seconds(partial(autoreg.data_needs, forest, table, **options)),
        seconds(*[partial(clone(forest).fit, *(part[: int(0.68 * len(y))] for part in table))] * 3),
    )
    found = pd.DataFrame(rows, ["autoreg", "plain"]).T.assign(ratio=lambda found: found.autoreg / found.plain)
    kit.write_page(arguments.out / "cohort_speed.html", "Seconds of sweep and data_needs", found)


if __name__ == "__main__":
    main()
