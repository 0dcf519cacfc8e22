"""What `learn.diagnose()` promises whatever it finds: proof, honest silence, a bounded cost and plain results."""

import copy
import json
import math
import re
from functools import partial
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import r2_score
from torch import nn, optim

import miniai.learner
from benchmarks.mistakes.tuning.parts import Net
from miniai import ActivationStats, Callback, CannotCheck, Diagnosis, Finding, Learner, StopOnNaNCB, TrainCB
from miniai.diagnosis.scores import Score, Task
from miniai.record import Record, trouble
from tests.helpers import On, assert_same_weights, blobs, in_batches, loaders, mlp

X, Y = blobs(1280)
VALID = in_batches(blobs(320, seed=1), 64)


def learner(lr=0.3, model=None, train=None, loss=F.cross_entropy, **options):
    return Learner(model or mlp(), loaders(train or in_batches((X, Y), 32), VALID), loss, lr, **options)


def fitted(*args, cbs=None, epochs=2, **options):
    learn = learner(*args, **options)
    learn.fit(epochs, cbs=cbs)
    return learn


def kinds(diagnosis):
    return [finding.kind for finding in diagnosis]


def code_in(finding):
    return re.findall(r"`(.+?)`", finding.remedy)[0]


@pytest.mark.parametrize("lr", [1e-5, 30.0, 1e30])
def test_the_rate_in_the_remedy_mends_the_fit_and_the_trial_reports_a_plain_loop(lr):
    [finding] = fitted(lr).diagnose()
    assert finding.kind == ("updates too small" if lr < 1 else "rate too high")
    scores = fitted(float(code_in(finding).removeprefix("lr="))).validate()
    assert (
        scores["loss"] < 0.9
        and f"with the remedy, the validation data had a loss of {scores['loss']:.3g}" in finding.trial
    )


def test_a_huge_rate_is_named_where_the_optimizer_caps_the_size_of_a_step():
    opt_func = partial(miniai.Muon, renormalise=True)
    [finding] = fitted(1e6, opt_func=opt_func).diagnose()
    assert finding.kind == "rate too high"
    assert fitted(float(code_in(finding).removeprefix("lr=")), opt_func=opt_func).validate()["loss"] < 0.9


def test_the_code_in_a_remedy_standardises_the_inputs():
    x = X * torch.tensor([1, 1, 5000, 1, 1, 1])
    learn = Learner(mlp(), loaders(in_batches((x, Y), 32)), F.cross_entropy, 0.1)
    [finding] = learn.diagnose()
    assert (finding.kind, finding.layer) == ("badly scaled inputs", "input column 2")
    torch.testing.assert_close(eval(code_in(finding), {"x": x, "x_train": x}).std(0), torch.ones(6))


def test_a_suspicion_that_the_trial_does_not_bear_out_is_dropped():
    model = Net(lambda net, x: net.body(x / 1000), body=mlp())
    learn = Learner(model, loaders(in_batches((X * 1000, Y), 32)), F.cross_entropy, 0.3)
    learn.fit(2)
    diagnosis = learn.diagnose()
    assert diagnosis == [] and "badly scaled data" in diagnosis.checked


def test_no_remedy_redraws_weights_that_were_trained():
    model = fitted().model
    model[0].weight.data *= 1e-4
    Learner(model, loaders(in_batches((X, Y), 32)), F.cross_entropy, 1e-9).fit()  # so that these count as trained
    findings = [*fitted(1e-3, model).diagnose(), *fitted(100.0, model).diagnose()]
    assert findings and not any(re.search("new model|LSUV|reset_parameters", finding.remedy) for finding in findings)


def test_the_callbacks_and_the_rate_that_were_given_to_fit_count_also_after_a_validation():
    learn = learner(0.1)
    learn.fit(2, lr=1e30, cbs=StopOnNaNCB())
    learn.fit(1, train=False)
    [finding] = learn.diagnose()
    assert finding.kind == "rate too high" and "1e+30" in finding.evidence


def test_attached_statistics_give_the_layer():
    [finding] = fitted(30.0, cbs=ActivationStats()).diagnose()
    assert finding.kind == "rate too high" and "this layer grew" in finding.evidence and finding.trial
    assert finding.layer != "opt"


def test_two_faults_apart_are_both_listed_and_symptoms_are_not():
    model = nn.Sequential(mlp(), nn.Softmax(1))
    diagnosis = fitted(1e-5, model, in_batches((X, Y), 32) + VALID).diagnose()
    assert kinds(diagnosis) == ["activation applied twice", "splits overlap"]
    assert "mended first" in diagnosis.unchecked["updates too small"]


def test_a_step_that_waits_for_several_batches_is_sound():
    class EveryTenth(TrainCB):
        def step(self, learn):
            if learn.iter % 10 == 9:
                learn.opt.step()
                learn.opt.zero_grad()

        def zero_grad(self, learn):
            pass

    assert fitted(0.1, cbs=EveryTenth(), epochs=6).diagnose() == []


def test_a_stream_is_not_read_and_the_result_says_so():
    stream = ((X[i % 40 :: 40], Y[i % 40 :: 40]) for i in count())
    learn = learner(train=stream)
    learn.fit(1, steps_per_epoch=60)
    diagnosis = learn.diagnose()
    assert torch.equal(next(stream)[0], X[20::40])
    assert diagnosis == [] and "stream" in diagnosis.unchecked["samples mix"]
    assert re.match(r"No findings in \d of \d\d checks", repr(diagnosis)) and "`dl=`" in repr(diagnosis)
    assert "samples mix" in learn.diagnose(dl=in_batches((X, Y), 32)).checked


def test_an_output_that_cannot_be_read_is_named():
    model = Net(lambda net, x: torch.distributions.Normal(net.body(x), 0.5), body=mlp())
    diagnosis = fitted(model=model, loss=lambda d, y: -d.log_prob(F.one_hot(y, 3)).mean(), lr=0.05).diagnose()
    assert diagnosis == [] and "Normal" in diagnosis.unchecked["samples mix"]
    assert "rate too high" in diagnosis.checked


def test_checks_of_your_own_run_and_one_that_fails_stops_no_other():
    def broken(lab):
        raise KeyError("oops")

    def blind(lab):
        raise CannotCheck("it is dark")

    def too_few_epochs(lab):
        longer = lab.trial(rates=lab.rates * 4)
        return lab.with_trial(Finding("too few epochs", "fit", None, "It was still learning.", "Go on."), longer)

    diagnosis = fitted(0.1).diagnose(checks=[broken, blind, too_few_epochs])
    assert kinds(diagnosis) == ["too few epochs"] and diagnosis[0].gain > 0 and "too few epochs" in diagnosis.checked
    assert (
        diagnosis.unchecked["broken"] == "it failed (KeyError: 'oops')" and diagnosis.unchecked["blind"] == "it is dark"
    )


class Counted(list):
    """A loader of `n` batches that counts how many are taken."""

    def __init__(self, n):
        super().__init__(in_batches((X, Y), 32))
        self.n, self.taken = n, count()

    def __len__(self):
        return self.n

    def __iter__(self):
        for i in range(self.n):
            next(self.taken)
            yield self[i % 40]


def test_the_cost_does_not_grow_with_the_data_and_keeps_to_the_budget():
    def cost(n, budget):
        steps, train = count(), Counted(n)
        learner(1e-6, train=train).diagnose(On(after_step=lambda learn: next(steps)), budget=budget)
        return next(steps), next(train.taken)

    looks, read = cost(10**6, 0)
    assert cost(10**9, 0) == (looks, read) and looks < 20 and read < 600
    assert looks < cost(10**9, 300)[0] <= 300 + 20


def test_with_no_budget_the_checks_that_need_a_trial_say_so():
    diagnosis = fitted(1e-5).diagnose(budget=0)
    assert kinds(diagnosis) == ["no progress"] and "budget" in diagnosis.unchecked["updates too small"]
    with pytest.raises(ValueError, match="whole number"):
        learner().diagnose(budget=0.5)


def test_without_the_starting_weights_a_collapse_and_an_overflow_are_still_found(monkeypatch):
    monkeypatch.setattr(miniai.learner, "MAX_KEPT_BYTES", 100)
    assert fitted().last_fit.weights is None and fitted().diagnose() == []
    deep = nn.Sequential(mlp(), nn.ReLU(), nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3))
    assert kinds(fitted(1.0, deep, opt_func=optim.Adam).diagnose()) == ["dead units"]
    attention = Net(lambda net, x: net.layer(net.first(x)[:, None])[:, 0, :3], first=nn.Linear(6, 16))
    attention.layer = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True), 3)
    assert kinds(fitted(0.3, attention, opt_func=optim.Adam).diagnose()) == ["updates too large"]
    diagnosis = fitted(1e30).diagnose()
    assert kinds(diagnosis) == ["non-finite values"] and "not kept" in diagnosis.unchecked["rate too high"]


def test_callbacks_that_save_or_print_at_the_end_of_a_pass_do_not_act(capsys):
    class Saver(Callback):
        def after_batch(self, learn):
            print("batch")

        def after_epoch(self, learn):
            saved.append(learn.probing)

        after_fit = after_epoch

    saved = []
    learn = fitted(30.0, cbs=Saver())
    capsys.readouterr()
    assert learn.diagnose() and not any(saved) and not capsys.readouterr().out


def test_a_kept_optimizer_and_weights_outside_the_model_are_left_as_they_were():
    learn, scale = learner(opt_func=None), nn.Parameter(torch.ones(()))
    learn.loss_func = lambda preds, y: F.cross_entropy(preds * scale, y)
    learn.opt = optim.Adam([*learn.model.parameters(), scale], 1e-6)
    learn.fit(2)
    model, state = copy.deepcopy((learn.model, [scale, learn.opt.state_dict()["state"]]))
    assert kinds(learn.diagnose()) == ["updates too small"] and learn.opt.param_groups[0]["lr"] == 1e-6
    assert_same_weights(learn.model, model)
    torch.testing.assert_close([scale, learn.opt.state_dict()["state"]], state, rtol=0, atol=0)


def test_a_model_that_was_replaced_or_changed_since_the_fit_is_looked_at_afresh():
    learn = fitted(1e30)
    learn.model, learn.lr = mlp(), 0.3
    assert learn.diagnose(budget=1000) == []
    learn.fit(2)
    learn.model[2] = nn.Linear(16, 5)
    assert learn.diagnose(budget=1000).unchecked["overfitting"] == "there has been no fit"


def test_a_diagnosis_goes_through_json_and_findings_of_five_fields_load():
    diagnosis = fitted(30.0).diagnose()
    again = Diagnosis.from_dict(json.loads(json.dumps(diagnosis.to_dict(), allow_nan=False)))
    assert again == diagnosis and repr(again) == repr(diagnosis) and "Tried:" in again._repr_html_()
    old = {"kind": "dead units", "layer": "1 (ReLU)", "step": 7, "evidence": "Seen.", "remedy": "Do."}
    assert repr(Diagnosis.from_dict({"findings": [old]})).startswith("1. Dead units: 1 (ReLU), at step 7")


@pytest.mark.parametrize("seed", range(5))
def test_skill_is_r_squared_for_values_and_nothing_for_a_blind_guess(seed):
    torch.manual_seed(seed)
    truth = torch.randn(200, 3) * torch.tensor([1, 10, 100])
    guess, values = truth + 0.5 * truth.std(0) * torch.randn(200, 3), Task("values", "mse_loss", logits=False)
    assert Score(1.0, 200, values, values.answers(guess, truth)).skill == pytest.approx(r2_score(truth, guess))
    classes, labels = Task("classes", "cross_entropy"), torch.multinomial(torch.rand(4), 200, replacement=True)
    skill = partial(lambda scores: Score(1.0, 200, classes, classes.answers(scores, labels)).skill)
    assert skill(labels.bincount(minlength=4).log().expand(200, 4)) < 1e-5 and skill(F.one_hot(labels, 4).float()) == 1


def falling(start, end, n=100):
    return [end + (start - end) * 0.9**i for i in range(n)]


@pytest.mark.parametrize(
    ("losses", "verdict"),
    [
        ([], None),
        (falling(2.3, 0.5), None),
        (falling(1.0, -3.0), None),
        ([2.3] * 10, None),
        ([0.1, *falling(5.0, 3.5)], None),  # an easy first batch
        ([*falling(2.3, 0.5), math.nan, 0.5, 0.5], None),  # a batch with no labels
        ([2.3] * 100, "learnt nothing"),
        ([2.3, 40.0, 900.0, 30.0, *[2.31] * 100], "learnt nothing"),
        ([2.3, math.nan], "diverged"),
        ([*falling(2.3, 0.5), *[math.inf] * 50], "diverged"),
        ([2.3 * 1.2**i for i in range(50)], "diverged"),
    ],
)
def test_the_record_shows_a_fit_that_diverged_or_learnt_nothing(losses, verdict):
    record = Record()
    record.losses.extend(losses)
    assert trouble(record) == verdict


def test_noise_is_taken_neither_for_progress_nor_for_divergence():
    def verdicts(draw):
        records = [Record() for _ in range(100)]
        for record in records:
            record.losses.extend(draw().tolist())
        return [trouble(record) for record in records]

    assert verdicts(lambda: 2 + 0.4 * torch.randn(100)).count("learnt nothing") >= 85
    assert verdicts(lambda: torch.linspace(2, 1, 100) + 0.4 * torch.randn(100)).count(None) >= 98
    assert verdicts(lambda: 0.01 * torch.randn(50).exp()).count("diverged") <= 3
