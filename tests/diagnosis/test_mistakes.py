"""`learn.diagnose()` on the benchmark's reported mistakes and sound runs, and on the shipped baselines."""

from functools import partial

import pytest

from benchmarks.mistakes import tuning
from benchmarks.mistakes.__main__ import diagnosed, rows
from benchmarks.mistakes.cases import collect, collect_sound
from miniai.baselines.config import load_config
from miniai.baselines.data import load_data
from miniai.baselines.recipe import training_callbacks, training_learner
from miniai.learner import Learner

pytestmark = pytest.mark.slow

CASES = {case.name: case for case in collect(tuning)}
SOUND = {sound.run.__name__: sound.run for sound in collect_sound(tuning)}
KINDS = """activation applied twice, wrong loss, unreachable targets, broadcast in the loss, badly scaled targets, badly
    scaled inputs, untrained parameters, samples mix, future leak, random in validation, stale running statistics,
    identical units, too much regularisation, labels unrelated to inputs, unshuffled data, splits differ, splits
    overlap, target leak, class imbalance, overfitting, schedule ends early, wrong metric, exploding signal, saturated
    units, dead units, vanishing signal, rate too high, updates too large, updates too small, no gradient, non-finite
    values, no progress"""


def failures(diagnosis):
    return {name: reason for name, reason in diagnosis.unchecked.items() if "failed" in reason}


def test_the_cases_cover_every_kind():
    assert {case.kinds[0] for case in CASES.values()} == set(" ".join(KINDS.split()).split(", "))


@pytest.mark.parametrize("name", CASES)
def test_a_reported_mistake_is_the_one_finding(name):
    diagnosis, _ = diagnosed(partial(CASES[name].run, False), seed=0)
    assert [finding.kind for finding in diagnosis] == [CASES[name].kinds[0]] and not failures(diagnosis)


# The benchmark has the twins too. These are the ones that come nearest to a check's threshold.
TWINS = """nearly_all_labels_are_zero oversampled_before_the_split no_causal_mask labels_not_shifted
    logits_compared_with_a_half root_of_a_distance_of_zero step_schedule_on_each_batch long_fit_on_few_images"""


@pytest.mark.parametrize("name", [*SOUND, *TWINS.split()])
def test_a_sound_run_has_no_finding(name):
    diagnosis, _ = diagnosed(SOUND.get(name) or partial(CASES[name].run, True), seed=0)
    assert diagnosis == [] and not failures(diagnosis)


EARLY = """squeezed_predictions prices_in_dollars layers_in_a_list lstm_without_batch_first labels_not_shifted
    decay_stepped_in_the_batch_loop loss_is_nan_after_a_few_steps scaler_not_applied_to_validation"""


@pytest.mark.parametrize("name", EARLY.split())
def test_a_mistake_is_found_before_any_fit(name, monkeypatch):
    given = []
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "fit", lambda learn, n_epochs, cbs=None: given.append(cbs))
        learn = CASES[name].run(False)
    assert learn.diagnose(given, budget=1000)[0].kind == CASES[name].kinds[0] and learn.last_fit is None


def test_the_scorer_gives_a_row_for_a_case_and_one_for_its_twin():
    faulty, fixed = rows(tuning, seed=0, only="squeezed_predictions")
    assert (faulty.expected, faulty.found, faulty.right) == ("broadcast in the loss", "broadcast in the loss", True)
    assert (fixed.expected, fixed.found, fixed.right) == ("", "", True)


@pytest.mark.parametrize(("name", "kinds"), [("collapse", ["rate too high"]), ("lsuv", [])])
def test_the_collapse_is_blamed_on_the_rate_and_its_repair_has_no_finding(name, kinds):
    config = load_config(name, {"data.source": "sample", "batch_size": 250, "epochs": 3 if kinds else 1})
    data = load_data(config.data)
    learn = training_learner(config, data.about, data.loaders(config.batch_size, "cpu"), None, "cpu")
    learn.fit(config.epochs, cbs=training_callbacks(config))
    assert [finding.kind for finding in learn.diagnose(budget=600)] == kinds
