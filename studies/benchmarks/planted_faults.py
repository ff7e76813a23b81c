"""How often does `diagnose` find a planted fault, stay quiet without one, and suggest a cure? And at what cost?

    python studies/benchmarks/planted_faults.py DATA_FOLDER --set further --seed 3000

The rules were tuned on the development set, and then mended on the held-out one. Cures are checked, and time is
compared, with an ordinary DataLoader loop that owes nothing to autoreg. Times are CPU time on one core.
"""

import argparse
import statistics
import time
from dataclasses import fields
from functools import partial
from pathlib import Path

import torch
from fault_catalogue import DATA_SETS, SET_UPS, USUAL, USUAL_BY_ROLE, SetUp, Task, build, read
from torch import nn
from torch.nn import functional as F

import autoreg
from studies import kit


def loss_of(output, y, own=None):
    if y.is_floating_point():
        return (own or F.mse_loss)(output[:, 0], y)
    return (own or F.cross_entropy)(output, y)


def augmented(x, settings):
    if settings.get("augment"):
        top, left = torch.randint(3, (2,)).tolist()
        x = F.pad(x, (1, 1, 1, 1), "reflect")[..., top : top + x.shape[2], left : left + x.shape[3]]
    return x + settings["input_noise"] * x.std(0) * torch.randn_like(x) if settings.get("input_noise") else x


def train(task: Task, settings: dict, seed: int) -> nn.Module:
    """On four fifths of the rows. The rest stop it early, and the best weights are restored."""
    torch.manual_seed(seed)
    model, x, y = build(task, settings), torch.tensor(task.x), torch.tensor(task.y)
    cut, make = int(0.8 * len(y)), settings.get("optimizer", torch.optim.AdamW)
    return kit.train_plainly(
        model,
        make(model.parameters(), lr=settings["lr"], weight_decay=settings["weight_decay"]),
        (x[:cut], y[:cut]),
        (x[cut:], y[cut:]),
        loss=partial(loss_of, own=settings.get("loss")),
        augment=partial(augmented, settings=settings),
        **{name: settings.get(name) for name in ("batch_size", "max_epochs", "patience", "clip_norm")},
    )


def unseen_loss(model: nn.Module, task: Task) -> float:
    with torch.no_grad():
        return float(loss_of(model(torch.tensor(task.x_unseen)), torch.tensor(task.y_unseen)))


def examine(set_up: SetUp, folder: Path, name: str, seed: int, *, retrain: bool) -> dict:
    task = set_up.change(Task.of(*read(folder, name), set_up.rows, seed))
    settings = USUAL | USUAL_BY_ROLE.get(set_up.role, {}) | set_up.settings
    start = time.process_time()
    trained = train(task, settings, seed) if retrain or set_up.once_trained else None
    one_training = time.process_time() - start

    torch.manual_seed(seed)
    model = build(task, settings)
    if set_up.once_trained:
        set_up.once_trained(model := trained)
    training = autoreg.Training(
        **{each.name: settings[each.name] for each in fields(autoreg.Training) if each.name in settings}
    )
    start = time.process_time()
    data = autoreg.Data((task.x, task.y), task.val)
    findings = autoreg.diagnose(model, data, training=training, seed=seed, n_jobs=1, progress=False)
    seconds = time.process_time() - start

    alarms = [finding for finding in findings if finding.severity != "info"]
    row = {"set_up": set_up, "codes": [finding.code for finding in alarms], "findings": findings}
    if retrain:
        row |= {"model": {2: "MLP", 3: "LSTM", 4: "CNN"}[task.x.ndim], "ratio": seconds / one_training}
    if retrain and set_up.is_curable_by_a_setting:
        changes = alarms[0].actions[0].params if alarms else {}
        row["cured"] = bool(changes) and unseen_loss(train(task, settings | changes, seed), task) < unseen_loss(
            trained, task
        )
    return row


def summarise(rows: list[dict]) -> None:
    faults = [row for row in rows if row["set_up"].cause]
    shares = {
        "cause found": [row["set_up"].cause in row["codes"] for row in faults],
        "cause ranked first": [row["codes"][:1] == [row["set_up"].cause] for row in faults],
        "false warning on a healthy set-up": [bool(row["codes"]) for row in rows if not row["set_up"].cause],
        "first action lowers the loss on unseen rows": [row["cured"] for row in rows if "cured" in row],
    }
    for name, hits in shares.items():
        if hits:
            print(f"{name}: {sum(hits)} of {len(hits)} ({statistics.mean(hits):.0%})")
    for model in ("MLP", "CNN", "LSTM"):
        if ratios := [row["ratio"] for row in rows if row.get("model") == model]:
            print(
                f"time over one ordinary training, {model}: median {statistics.median(ratios):.1f}, "
                f"highest {max(ratios):.1f}, over five in {sum(ratio > 5 for ratio in ratios)} of {len(ratios)}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with tabular/, images/, series/ and weather/")
    parser.add_argument("--set", choices=list(DATA_SETS), default="held-out")
    parser.add_argument("--seed", type=int, help="of the first set-up; by default 0, or 1000 for the held-out set")
    parser.add_argument("--only", nargs="*", help='causes, or "healthy"')
    parser.add_argument("--no-retraining", action="store_true", help="check neither cures nor time")
    parser.add_argument("--verbose", action="store_true", help="print the findings of each miss")
    args = parser.parse_args()
    torch.set_num_threads(1)
    first = args.seed if args.seed is not None else 1000 * (args.set == "held-out")
    # Imports and first calls are paid once, outside the timings.
    examine(SetUp("", "binary", None, {"max_epochs": 1}), args.data, "spambase", 0, retrain=True)
    rows = []
    for seed, set_up in enumerate(SET_UPS, first):
        if args.only and (set_up.cause or "healthy") not in args.only:
            continue
        name = DATA_SETS[args.set][set_up.role]
        rows.append(row := examine(set_up, args.data, name, seed, retrain=not args.no_retraining))
        right = row["codes"][:1] == ([set_up.cause] if set_up.cause else [])
        extra = (f" {row['ratio']:.1f}x" if "ratio" in row else "") + " NOT CURED" * (row.get("cured") is False)
        planted = f"{name:19}{set_up.name:29}{set_up.cause or 'healthy':25}"
        print("ok  " if right else "MISS", f"{planted}{row['codes']}{extra}", flush=True)
        if args.verbose and not right:
            print(row["findings"])
    summarise(rows)


if __name__ == "__main__":
    main()
