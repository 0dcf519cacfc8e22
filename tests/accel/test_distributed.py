"""Two real processes on gloo, over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import losses
from tests.accel import worker
from tests.test_contract import assert_same, comparable

pytestmark = pytest.mark.slow


def run_two(folder, scenario):
    """Start the processes as torchrun would, but with nobody to kill one when the other fails."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    shared |= {"CUDA_VISIBLE_DEVICES": "", "LOCAL_WORLD_SIZE": "2"}
    processes = []
    for rank in "01":
        with (folder / f"out{rank}").open("w") as out, (folder / f"err{rank}").open("w") as err:
            command = [sys.executable, "-m", "tests.accel.worker", str(folder), scenario]
            env = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            processes.append(subprocess.Popen(command, env=env, stdout=out, stderr=err, cwd=Path(__file__).parents[2]))
    try:
        return [process.wait(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_two_processes(tmp_path):
    assert run_two(tmp_path, "all") == [0, 0], (tmp_path / "err0").read_text() + (tmp_path / "err1").read_text()
    main, other = (torch.load(tmp_path / f"rank{rank}.pt") for rank in "01")
    assert_same(comparable(main["like one"]), comparable(other["like one"]))
    for name, alone in worker.like_one_process().items():
        together = main["like one"][name]
        if name == "five samples":
            for (row,) in together.values():
                assert [row["accuracy"], row["MulticlassAccuracy"], row["sum"]] == pytest.approx([0.8, 0.8, 5])
            continue
        assert together["steps"] == alone["steps"], name
        if "after_step" not in name:  # which, alone, leaves the gradients for the next batch
            torch.testing.assert_close(together["weights"], alone["weights"], rtol=0, atol=1e-5, msg=name)
        assert together.get("history", []) == [pytest.approx(row, abs=1e-5) for row in alone.get("history", [])], name
    for run in (main["resumed"][0], *other["resumed"]):
        assert_same(comparable(run), comparable(main["resumed"][1]))
    assert (tmp_path / "broken/log.csv").read_text() == (tmp_path / "unbroken/log.csv").read_text()
    assert_same(*map(comparable, main["by steps"]))
    for seed, (weights, loss) in enumerate(main["weighed"]):
        loss_func, batches, n = losses.draw(seed)
        whole_weights, whole_loss = losses.whole_batch_fit(loss_func, batches, 2 * n)
        torch.testing.assert_close(weights, whole_weights, atol=1e-5, rtol=1e-5)
        assert loss == pytest.approx(whole_loss, rel=1e-5)
    assert torch.equal(main["next draw"], other["next draw"])  # so a split after a fit is the same on all
    assert main["exchanges"] == 4
    assert other["error"] == "KeyError('planted')" and "Process 1 failed with KeyError" in main["error"]
    assert "loss" in (tmp_path / "out0").read_text() and "loss" not in (tmp_path / "out1").read_text()
    assert "unused" not in (tmp_path / "err0").read_text()
    assert "cannot be restored" not in (tmp_path / "out0").read_text()


def test_an_error_during_the_exchange_of_gradients_ends_both(tmp_path):
    assert all(run_two(tmp_path, "die"))
    assert "ZeroDivisionError" in (tmp_path / "err1").read_text()
