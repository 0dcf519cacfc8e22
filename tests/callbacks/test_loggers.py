import csv

import pytest
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torcheval.metrics import MulticlassAccuracy

from miniai.callbacks import CheckpointCB, CSVLoggerCB, TensorBoardCB
from miniai.learner import Learner, MetricsCB, ProgressCB
from tests.helpers import On, blob_loaders, mlp, raising


def learner(*cbs, **metrics):
    return Learner(mlp(), blob_loaders(), F.cross_entropy, cbs=[MetricsCB(**metrics), *cbs])


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_events(folder):
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_csv_holds_the_history_in_full_precision_and_later_fits_add_to_it(tmp_path):
    learn = learner(CSVLoggerCB(tmp_path / "log.csv"), each=MulticlassAccuracy(average=None, num_classes=3))
    learn.fit(1)
    learn.fit(2)
    rows = read_csv(tmp_path / "log.csv")
    assert list(rows[0]) == ["epoch", "train", "each_0", "each_1", "each_2", "loss"] and len(rows) == 6
    assert [float(row["loss"]) for row in rows[2:]] == [row["loss"] for row in learn.metrics.history]


def test_a_metrics_name_stays_text(tmp_path):
    learner(CSVLoggerCB(tmp_path / "log.csv"), **{'=1+1,"é"\n': lambda preds, y: -1.0}).fit()
    assert read_csv(tmp_path / "log.csv")[0]['\'=1+1,"é"\n'] == "-1.0"


def test_tensorboard_events_read_back(tmp_path):
    learn = learner(progress := ProgressCB(), TensorBoardCB(tmp_path))
    learn.fit(2)
    events = read_events(tmp_path)
    assert events["batch/loss"] == list(enumerate(progress.losses, 1))
    assert events["eval/loss"] == [(step, pytest.approx(loss)) for step, loss in zip((6, 12), progress.val_losses)]


def test_another_runs_logs_are_kept_apart(tmp_path):
    for epochs in (2, 1):
        learner(CSVLoggerCB(tmp_path / "log.csv"), TensorBoardCB(tmp_path)).fit(epochs)
    assert [len(read_csv(tmp_path / name)) for name in ("log.1.csv", "log.csv")] == [4, 2]
    assert [len(read_events(tmp_path / name)["eval/loss"]) for name in ("earlier.1", "")] == [2, 1]


@pytest.mark.parametrize("every", [None, 4])
@pytest.mark.parametrize("crash", [(0, False), (1, True), (1, False), (2, True)])
def test_a_resumed_run_neither_repeats_nor_loses_rows(tmp_path, every, crash):
    def run(folder, *cbs):
        logs = [CSVLoggerCB(folder / "log.csv"), TensorBoardCB(folder)]
        learner(*logs, CheckpointCB(folder, every, resume=True), *cbs).fit(3)
        return read_csv(folder / "log.csv"), read_events(folder)

    with pytest.raises(OSError, match="crash"):
        run(tmp_path / "a", On(99, after_epoch=raising(OSError("crash"), lambda x: (x.epoch, x.training) == crash)))
    assert run(tmp_path / "a") == run(tmp_path / "b")
