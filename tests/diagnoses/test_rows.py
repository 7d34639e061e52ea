"""Every diagnosis on plain rows: a fault, its healthy twin, and what the checklist says of each."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from diagnoses.rows import diagnose, job, noise, run, tensor

from traindbg.conditions.diagnoses import data_evidence as data
from traindbg.conditions.diagnoses import evidence as model
from traindbg.conditions.diagnoses import state_evidence as state
from traindbg.conditions.diagnoses.classes import renumber
from traindbg.conditions.diagnoses.input_rows import EvaluationBatches, TrainedRows
from traindbg.conditions.diagnoses.registry import DIAGNOSES
from traindbg.core.records import Source

JOBS = {}  # By kind: a function of `fixed` that gives the steps, and the step where the fault begins.
LINE = Source("train.py", 7)
REMARKS = """loss_spike overfitting plateau uneven_accumulation axes_mixed same_order eval_with_gradients eval_augmented
majority_class plateau_direction"""


def fault(onset=0):
    def register(function):
        JOBS[function.__name__] = function, onset
        return function

    return register


def seeing(count, *evidence):
    return job(count, lambda _: {"evidence": evidence})


def at(count, number, *evidence, otherwise=()):
    """Inspected steps have other evidence."""
    return job(count, lambda each: {"evidence": evidence if each == number else otherwise})


def curve(count, loss, **inspected):
    return job(count, lambda _: inspected, lambda number: {"loss": loss(number) + noise(number)})


def falling(number):
    return 0.3 + 2 * 0.95**number


def held(module, **changes):
    trained = model.ParameterState("Net", f"{module}.weight", rate="learning_rate", stepped=True, gradient=True)
    return replace(trained, **changes)


def layers(number, gradients, *, still=(), **more):
    """Layers that run in this order. One whose gradient is None gets none."""
    rows = [tensor(name, "weight", 0.2 + (name not in still) * number * 1e-6) for name in gradients]
    rows += [tensor(name, "output", 1.0) for name in gradients]
    rows += [tensor(name, "weight_grad", size) for name, size in gradients.items() if size is not None]
    return {"tensors": rows} | more


def tokens(**changes):
    return replace(data.TokenTargets("Net", value=200, matches=[0.0, 1.0, 0.0], distinct=20, is_causal=True), **changes)


@fault()
def bad_initialization(fixed):
    equal = [model.IdenticalUnits("Net", "a.weight", 16)]
    return job(40, lambda number: layers(number, {"a": 0.1}, evidence=equal * (number < 2 or not fixed)))


@fault()
def clip_before_unscale(fixed):
    clipped = [model.ClippedWhileScaled(value=1024.0, op="clip_grad_norm", limit=1.0)] * (not fixed)
    return job(10, always=lambda _: {"loss_scale": 1024.0, "evidence": clipped})


@fault()
def constant_input(fixed):
    return seeing(40, data.InputRange("Net", "", argument="t", low=5, high=5 + 40 * fixed, is_per_sample=True))


@fault()
def dead_units(fixed):
    """The twin is a head whose outputs are all negative. One of its two passes goes through a `min`."""
    gradients = [
        tensor("a", "output_grad", float(fixed), zeros=0 if fixed else 256),
        tensor("a", "output_grad", 0, zeros=256),
    ]
    rows = [*gradients, tensor("b", "output_grad", 0.1)]
    silent = [model.ModuleKind("Net", "b", text="Linear"), model.SilentUnits("Net", "a", 16, "ffff")]
    return job(40, lambda _: {"tensors": rows, "evidence": silent})


@fault(onset=199)
def diverged(fixed):
    def loss(number):
        return falling(number) + (0.3 * min(max(number - 200, 0) / 100, 1) if fixed else 1.9 * (number >= 200))

    return job(
        400,
        lambda at: {"evidence": [data.Fit(value=loss(at), mismatched=2.3, is_whole=True)]},
        lambda at: {"loss": loss(at) + noise(at)},
    )


@fault()
def double_softmax(fixed):
    twice = [model.ProbabilitiesInLoss(op="cross_entropy", maker="softmax")] * (not fixed)
    return seeing(10, model.LossOps(text="log_softmax"), *twice)


@fault()
def end_token_masked(fixed):
    return seeing(10, tokens(end=2, pad=2, ends_skipped=0 if fixed else 8, ends_counted=8 * fixed))


@fault(onset=16)
def eval_mismatch(fixed):
    training = data.InputSpread("Net", "", 32, spread=0.8, negative=0.5)
    evaluated = replace(training, is_evaluation=True, is_loaded=True, spread=0.9 if fixed else 60.0)
    return at(20, 16, evaluated, otherwise=[training])


@fault(onset=16)
def eval_overlap(fixed):
    """The twin scores its whole training set."""
    rows = data.EvaluatedRows("Net", "", 200, trained=200 if fixed else 70, coverage=1.0, is_continuous=True)
    return at(20, 16, replace(rows, is_loaded=True, share_of_training=1.0 if fixed else 0.1))


@fault()
def expert_collapse(fixed):
    loads = [26, 18, 10, 6, 3, 1] if fixed else [62, 2, 0, 0, 0, 0]
    return seeing(60, data.ExpertLoads("Net", "experts", loads=loads, router="router"))


@fault(onset=55)
def exploding(fixed):
    """The twin grows as far, but steadily."""

    def size(number):
        return 1 + max(number - 50, 0) * 30 if fixed else 1.3 ** max(number - 50, 0)

    return job(100, always=lambda number: {"loss": size(number) + noise(number), "grad_norm": size(number)})


@fault()
def gradients_not_cleared(fixed):
    return seeing(10, *[model.StaleGradients("Net", "", 2, of=2)] * (not fixed))


@fault()
def input_scale(fixed):
    size = 1.0 if fixed else 120.0
    return seeing(20, model.InputSize("Net", "a", size, largest=2 * size, feature_rms=size, median_rms=size))


@fault()
def loss_broadcast(fixed):
    paired = [model.BroadcastInLoss(op="sub", shapes=[[8, 1], [8]], to=[8, 8])] * (not fixed)
    return seeing(10, model.LossOps(), *paired)


@fault(onset=50)
def loss_spike(fixed):
    """The twin moves to a new level."""
    return curve(90, lambda number: 9.0 if number == 50 or (fixed and number > 50) else 1.0)


@fault()
def loss_term_unused(fixed):
    """The twin's term is always 0."""
    return job(10, lambda at: {"evidence": [data.LossTerms(value=0 if fixed else at + 0.5, cut="detach", added_at=7)]})


@fault(onset=10)
def lr_zero(fixed):
    return job(60, always=lambda number: {"learning_rate": 0.1 * (number < (58 if fixed else 10))})


@fault()
def no_gradient(fixed):
    states = [held("a", gradient=fixed), held("b")]
    return job(
        40, lambda at: layers(at, {"a": 0.1 if fixed else None, "b": 0.1}, still="a" * (not fixed), evidence=states)
    )


@fault()
def not_in_optimizer(fixed):
    states = [held("a"), held("b") if fixed else held("b", rate=None, stepped=False)]
    return job(40, lambda number: layers(number, {"a": 0.1, "b": None}, still="b" * (not fixed), evidence=states))


@fault()
def not_learning(fixed):
    def fit(number):
        return data.Fit(value=(0.6 if fixed else 0.69) + noise(number) / 10, mismatched=0.69, is_whole=True)

    return job(300, lambda number: {"evidence": [fit(number)]})


@fault(onset=16)
def overfitting(fixed):
    def evaluated(number):
        loss = 900 * (falling(number) + (not fixed) * max(number - 16, 0) / 10)  # A sum, beside training's mean.
        return {"evidence": [model.Evaluation("Net", value=loss, mode="eval")] * (number % 16 == 0)}

    return job(100, evaluated, lambda number: {"loss": falling(number) + noise(number)})


@fault()
def padding_in_loss(fixed):
    return seeing(10, tokens(pad=0, padding=10 if fixed else 120))


@fault()
def plateau(fixed):
    return curve(1000, lambda number: 1 - fixed * number / 5000)


@fault(onset=3)
def repeated_batches(fixed):
    def batch(number):
        return model.TrainedBatch(None, "indices", number % (40 if fixed else 3), size=8, available=320)

    return job(100, always=lambda number: {"evidence": [batch(number)]})


@fault()
def resume_mismatch(fixed):
    resumed = state.Resumption(None, "Adam", file="last.pt", holds_optimizer=True, has_state=True)
    resumed = replace(resumed, optimizer_restored=True, saved_position=640, is_same_schedule=True)
    return at(3, 0, replace(resumed, position=640 * fixed))


@fault()
def saturated_units(fixed):
    """The twin has learnt its task."""
    return curve(
        60, lambda number: 0.7**number * 3 if fixed else 1.0, evidence=[model.Saturation("Net", "a", 0.99, "tanh")]
    )


@fault(onset=10)
def schedule_mismatch(fixed):
    def schedule(number):
        calls = number // 6 if fixed else number
        fact = state.Schedule(None, "CosineAnnealingLR", calls, size=10, setting="T_max", shape="decay", calls=calls)
        return {"evidence": [replace(fact, updates=number, passes=number, is_final=number == 60)] * (number > 0)}

    return job(61, schedule)


@fault()
def target_shift(fixed):
    return seeing(10, tokens() if fixed else tokens(matches=[0.0, 0.05, 1.0]))


@fault()
def uneven_accumulation(fixed):
    return seeing(10, *(data.MicroBatch("Net", value=count, weight=count / 64 if fixed else 0.5) for count in (4, 60)))


@fault()
def unshuffled(fixed):
    """The twin's batches mostly hold only its common class."""

    def targets(number):
        low, high = (0, number % 8 == 0) if fixed else (number // 10,) * 2
        return {"evidence": [data.BatchTargets("Net", value=16, low=low, high=high, is_sorted=low == high)]}

    return job(60, targets)


@fault()
def vanishing_gradient(fixed):
    """In the twin, `a` and `b` are a tower beside `c` and `d`."""
    towers = [model.Heads("Net", name, text=mask) for name, mask in zip("abcd", "1122", strict=True)] * fixed
    return job(40, lambda number: layers(number, {"a": 1e-6, "b": 1e-5, "c": 0.5, "d": 1.0}, evidence=towers))


@fault()
def weight_not_changing(fixed):
    states = [held("a", dtype="bfloat16")]
    return job(60, lambda number: layers(number, {"a": 0.1}, still="a" * (not fixed), evidence=states))


@fault()
def weights_not_loaded(fixed):
    """The twin leaves out a new head."""
    loaded = state.LoadedWeights(None, "Net", 2, total=6)
    return at(
        3,
        0,
        loaded
        if fixed
        else replace(loaded, held=2, left_out=["a.weight"], held_as=["module.a.weight"], is_prefix=True),
    )


@fault()
def wrong_mode(fixed):
    return seeing(
        20, held("a"), model.TrainingMode("Net", "drop", mode="train" if fixed else "eval", layers="dropout is off")
    )


@fault()
def gradients_discarded(fixed):
    return seeing(10, *[model.DiscardedGradients(value=3, of=4)] * (not fixed))


@fault()
def clipped_logits(fixed):
    clipped = [model.ActivationOnLogits(op="cross_entropy", maker="relu")] * (not fixed)
    return seeing(10, model.LossOps(text="log_softmax"), *clipped)


@fault()
def axes_mixed(fixed):
    moved = [model.MovedAxis(value=8, shape=[4, 8, 12], to=[4, 2, 8, 6])] * (not fixed)
    return seeing(10, model.LossOps(text=""), *moved)


@fault()
def same_order(fixed):
    return at(10, 6, data.ShuffledEpoch(None, "RandomSampler", 1 if fixed else 3, epochs=3))


@fault(onset=2)
def weights_not_copied(fixed):
    return at(10, 7, state.KeptState() if fixed else state.KeptState("Net", "Net", 2, use="restored"))


@fault(onset=5)
def eval_with_gradients(fixed):
    return at(10, 5, model.UnusedGraphs("Net", None, 2 if fixed else 20))


@fault(onset=5)
def eval_augmented(fixed):
    return at(
        10, 5, data.EvaluatedRows("Net", "", 64, is_in_eval_mode=True, seen_before=64, changed=0 if fixed else 40)
    )


@fault(onset=5)
def eval_labels_differ(fixed):
    labels = np.arange(200) % 4
    scored = renumber(labels if fixed else (labels + 1) % 4, labels, data.EvaluatedClasses("Net"))
    return at(10, 5, scored, otherwise=[data.Fit(value=0.3, mismatched=2.3, is_whole=True)])


@fault(onset=28)
def majority_class(fixed):
    return seeing(100, data.ClassCounts(targets=[60, 4], predicted=[61, 3] if fixed else [64, 0]))


@fault()
def softmax_axis(fixed):
    return seeing(10, model.LossOps(text="log_softmax"), *[model.SoftmaxAxis(value=0, shape=[32, 10])] * (not fixed))


@fault(onset=5)
def plateau_direction(fixed):
    return at(10, 5, state.PlateauCut(mode="min", metrics=[0.9, 0.4, 0.5, 0.6] if fixed else [0.3, 0.5, 0.6, 0.7]))


def test_every_diagnosis_has_a_fault_here():
    assert JOBS.keys() == DIAGNOSES.keys()


@pytest.mark.parametrize("kind", JOBS)
def test_a_fault_is_one_finding_from_its_onset(kind):
    steps, onset = JOBS[kind]
    (finding,) = diagnose(steps(fixed=False))
    assert finding.kind == kind and abs(finding.step - onset) <= onset // 10
    assert finding.severity == ("info" if kind in REMARKS.split() else "warning")


@pytest.mark.parametrize("kind", JOBS)
def test_its_twin_is_silent_and_passes(kind):
    runner = run(JOBS[kind][0](fixed=True))
    assert runner.findings == []
    assert [check.outcome for check in runner.checks if check.kind == kind] == ["passed"]


def outcomes(runner):
    return {check.kind: check.outcome for check in runner.checks}


def test_a_check_without_evidence_does_not_pass():
    runner = run(curve(100, falling))
    passed = {kind for kind, outcome in outcomes(runner).items() if outcome == "passed"}
    assert passed == {
        "diverged",
        "exploding",
        "gradients_discarded",
        "gradients_not_cleared",
        "loss_spike",
        "lr_zero",
        "not_learning",
    }
    assert all(check.reason for check in runner.checks if check.outcome != "passed")
    assert set(outcomes(run([])).values()) == {"not_applicable"}
    assert "passed" not in outcomes(run(curve(2, falling))).values()


def test_a_check_that_was_silenced_or_lost_its_probe_has_not_run():
    assert outcomes(run(target_shift(fixed=True), ignored=["target_shift"]))["target_shift"] == "not_run"
    assert outcomes(run(target_shift(fixed=True), gathered=set()))["target_shift"] == "not_run"
    assert outcomes(run(seeing(10, model.CompiledCode("Net"))))["dead_units"] == "not_run"


def test_a_consequence_neither_passes_nor_counts_as_found():
    runner = run(
        job(
            60,
            lambda _: {"evidence": [model.StaleGradients(of=1, value=1)]},
            lambda at: {"loss": 2.0**at, "grad_norm": 2.0**at},
        )
    )
    assert [check.reason for check in runner.checks if check.kind == "exploding"] == [
        "What it saw follows from gradients_not_cleared."
    ]


def test_a_whole_gradient_of_zero_blames_no_layer():
    """LoRA's second matrix begins as zeros, and stays so while every reward is 0."""
    evidence = [held("a"), model.IdenticalUnits("Net", "a.weight", 16), model.SilentUnits("Net", "a", 16, "ffff")]
    rows = [tensor("a", role, 0.0, zeros=256) for role in ("weight", "output", "output_grad", "weight_grad")]
    steps = job(60, lambda _: {"tensors": rows, "evidence": evidence}, lambda _: {"loss": 0.0, "grad_norm": 0.0})
    assert [finding.kind for finding in diagnose(steps)] == ["not_learning"]


def test_batches_of_one_class_that_are_seen_far_apart_are_not_called_sorted():
    def targets(number):
        label = number * 7919 % 11
        return {"evidence": [data.BatchTargets("Net", value=16, low=label, high=label, is_sorted=number > 20)]}

    assert "unshuffled" not in [finding.kind for finding in diagnose(job(300, targets))]


def test_a_constant_loss_with_gradients_that_vary_is_a_surrogate():
    assert diagnose(job(300, always=lambda _: {"loss": 0.0})) == []


def test_a_language_model_that_has_learnt_only_the_frequencies_is_given_time():
    def severities(steps):
        fit = data.Fit(value=0.3, mismatched=0.3, is_whole=True, classes=50_000)
        return [
            finding.severity for finding in diagnose(curve(steps, falling, evidence=[fit]), DIAGNOSES["not_learning"])
        ]

    assert (severities(400), severities(3100)) == (["info"], ["warning"])


def test_a_stall_that_ends_becomes_a_remark():
    (finding,) = diagnose(job(320, always=lambda number: {"loss": 0.0, "grad_norm": 0.0} if number < 300 else {}))
    assert (finding.kind, finding.severity, finding.notes) == ("not_learning", "info", ["That ended by step 300."])


def test_a_trainers_own_pass_is_named_with_its_setting():
    inside = Source("trainer.py", 9, "_get_per_token_logps")
    seen = model.Evaluation(
        "Net", "q.lora_dropout.default", mode="train", layers="dropout is on", trainer_source=inside
    )
    (finding,) = diagnose(at(20, 4, held("a"), seen))
    assert finding.severity == "info" and inside.function in finding.message and "`lora_dropout`" in finding.advice
    assert diagnose(at(20, 4, held("a"), replace(seen, trainer_source=None)))[0].severity == "warning"


@pytest.mark.parametrize("is_evaluated_later", [False, True])
def test_a_stage_that_scores_in_train_mode_on_every_step_is_no_evaluation_once_it_ends(is_evaluated_later):
    def evidence(number):
        is_scored = number < 60 or (is_evaluated_later and number == 300)
        return {"evidence": [held("a"), *[model.Evaluation("Net", "drop", mode="train")] * is_scored]}

    found = diagnose(job(400, always=evidence), DIAGNOSES["wrong_mode"])
    assert [finding.step for finding in found] == [300] * is_evaluated_later


@pytest.mark.parametrize("is_fixed_set", [False, True])
def test_draws_from_a_replay_buffer_are_no_fixed_evaluation_set(is_fixed_set):
    trained, values = TrainedRows(), np.random.default_rng(0).normal(size=(32, 8))
    for _ in range(2):
        trained.add(list(range(1000)))

    def evidence(number):
        first = 0 if is_fixed_set else number
        drawn = EvaluationBatches([list(range(first, first + 32))], [None], [values], 32)
        return {"evidence": [model.Evaluation("Net"), trained.compare(drawn, data.EvaluatedRows("Net", ""))]}

    assert len(diagnose(job(20, evidence), DIAGNOSES["eval_overlap"])) == is_fixed_set


def test_a_model_that_changes_its_dtype_is_judged_anew():
    def inspected(number):
        is_halved = number >= 100
        return layers(min(number, 100), {"a": 0.1}, evidence=[held("a", dtype="bfloat16" if is_halved else "float32")])

    (finding,) = diagnose(job(300, inspected))
    assert (finding.kind, finding.step) == ("weight_not_changing", 112) and "bfloat16" in finding.advice


@pytest.mark.parametrize(("comes_back", "severity"), [(5000, "warning"), (900, "info")])
def test_a_gradient_that_stops(comes_back, severity):
    def inspected(number):
        is_cut = 51 <= number < comes_back
        states = [held("a", stopped_at=51 if is_cut else None), held("b")]
        return layers(number, {"a": None if is_cut else 0.1, "b": 0.1}, evidence=states)

    (finding,) = diagnose(job(990, inspected))
    assert (finding.kind, finding.step, finding.module, finding.severity) == ("no_gradient", 51, "a", severity)


def test_a_mistake_in_one_line_is_one_finding_however_often_it_returns():
    stale = [model.StaleGradients("Net", "", 2, of=2, source=LINE)]
    steps = job(2000, always=lambda number: {"evidence": stale * (number % 900 < 5)})
    (finding,) = diagnose(steps, DIAGNOSES["gradients_not_cleared"])
    assert (finding.step, finding.last_step, finding.occurrences) == (0, 1800, 3)


def test_these_tests_need_no_torch():
    code = "import sys, diagnoses.test_rows, diagnoses.test_rows_curves; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)
