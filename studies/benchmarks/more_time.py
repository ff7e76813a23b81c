"""Does more time buy a better model? Two full tables and all the images, with a short timeout and a long one."""

import numpy as np
from sklearn.metrics import log_loss

import autoreg
from studies import kit

parser = kit.parser(__doc__)
parser.add_argument("--timeouts", type=float, nargs="+", default=[12, 120])
parser.add_argument("--only", nargs="+", default=["adult", "letter", "eurosat32"])
args = parser.parse_args()


def cases():
    for name in ("adult", "letter"):
        table = kit.table(args.data, name)
        yield name, kit.mlp, table.drop(columns="target"), table["target"].to_numpy()
    yield "eurosat32", kit.cnn(batch_norm=True), *kit.eurosat(args.data, rows=10**6)


for name, model, x, y in (case for case in cases() if case[0] in args.only):
    cut = int(0.8 * len(y))
    data = autoreg.Data((x[:cut], y[:cut]), task="classification")
    for timeout in args.timeouts:
        result = autoreg.tune(model, data, timeout=timeout, n_jobs=args.n_jobs, progress=False)
        loss = log_loss(y[cut:], np.asarray(result.predict_proba(x[cut:])), labels=result.classes)
        print(
            f"{name:10} timeout {timeout:4g}: {result.seconds:6.1f} s, log loss {loss:.4f}",
            flush=True,
        )
