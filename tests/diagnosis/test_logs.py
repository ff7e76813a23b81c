import numpy as np
import pandas as pd
import pytest

import autoreg

EPOCHS = np.arange(30)
TRAIN = np.exp(-EPOCHS / 6) + 0.1
VAL = TRAIN + 0.03 * EPOCHS


def assert_both_curves_are_read(path, **options):
    findings = autoreg.diagnose_history(path, **options)
    assert [each.code for each in findings] == ["overfitting"]
    np.testing.assert_allclose(list(findings.curves.values()), [TRAIN, VAL], rtol=1e-6)


@pytest.mark.parametrize(
    ("train", "val", "sep"),
    [("loss", "val_loss", ","), ("Train Loss", "Validation Loss", ";"), ("trainLoss", "test_loss", "\t")],
)
def test_a_csv_log_with_a_row_for_each_epoch(tmp_path, train, val, sep):
    table = pd.DataFrame({"epoch": EPOCHS, "aux_loss": 1.0, train: TRAIN, "val_aux_loss_x": 1.0, val: VAL})
    table.drop(columns="val_aux_loss_x" if val == "test_loss" else []).to_csv(tmp_path / "log.csv", sep=sep)
    assert_both_curves_are_read(str(tmp_path / "log.csv"))


def test_lightnings_own_csv_log(tmp_path):
    logger = pytest.importorskip("lightning.fabric.loggers").CSVLogger(tmp_path)
    for epoch in EPOCHS.tolist():
        for values in ({"train_loss_step": 9.0}, {"val_loss": VAL[epoch]}, {"train_loss_epoch": TRAIN[epoch]}):
            logger.log_metrics(values | {"epoch": epoch}, epoch)
    logger.log_metrics({"test_loss": 1.0}, 30)
    logger.save()
    assert_both_curves_are_read(logger.log_dir)


@pytest.mark.parametrize("written_as", ["", "nan"])
def test_a_log_that_ends_in_nan_has_diverged(tmp_path, written_as):
    losses = np.where(EPOCHS < 12, TRAIN, np.nan)
    pd.DataFrame({"loss": losses, "val_loss": losses}).to_csv(tmp_path / "log.csv", na_rep=written_as)
    assert "nan at epoch 13" in autoreg.diagnose_history(tmp_path / "log.csv")[0].evidence


def test_tensorboard_logs(tmp_path):
    board = pytest.importorskip("torch.utils.tensorboard")
    with board.SummaryWriter(tmp_path / "flat") as flat, board.SummaryWriter(tmp_path / "nested") as nested:
        for epoch in EPOCHS:
            flat.add_scalar("Loss/train", TRAIN[epoch], epoch)
            flat.add_scalar("Loss/val", VAL[epoch], epoch)
            nested.add_scalars("loss", {"train": TRAIN[epoch], "val": VAL[epoch]}, epoch)
    for path in (tmp_path / "flat", next((tmp_path / "flat").iterdir()), tmp_path / "nested"):
        assert_both_curves_are_read(path)


def test_unusual_names_must_be_given(tmp_path):
    pd.DataFrame({"fit": TRAIN, "held": VAL}).to_csv(path := tmp_path / "log.csv")
    assert_both_curves_are_read(path, names=("fit", "held"))
    for log, names, message in [
        (path, None, "no name for the training loss"),
        (path, ("fit", "hold"), "held"),
        (tmp_path / "absent.csv", None, "no log"),
    ]:
        with pytest.raises(autoreg.InputError, match=message):
            autoreg.diagnose_history(log, names=names)
