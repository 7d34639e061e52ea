"""Each probe's evidence reaches its diagnosis, in MindSpore's words."""

import ast
from pathlib import Path

import mindspore as ms
import mindspore.dataset as ds
import numpy as np
import pytest
from mindspore import nn, ops
from mindspore_jobs.parts import SIZE, Net, alarms, batches, outcomes, sql, stepper, table, train

import traindbg
from traindbg.adapters.mindspore.probes.losses import _fit
from traindbg.adapters.mindspore.wording import PHRASES
from traindbg.store.lineage import read_lineage

STEPS = 30


def dead_units():
    net = Net(nn.ReLU())
    net.fc1.bias.set_data(ops.full((6,), -30.0, dtype=ms.float32))
    train(net, STEPS)


def not_in_optimizer():
    net = Net()
    train(net, STEPS, optimizer=nn.SGD(net.fc2.trainable_params(), 0.05))


def no_gradient():
    net = Net()
    net.spare = nn.Dense(3, 3)
    train(net, STEPS)


def lr_zero():
    net = Net()
    train(net, STEPS, optimizer=nn.SGD(net.trainable_params(), nn.PolynomialDecayLR(0.1, 0.0, 2, 1.0)))


def schedule_mismatch():
    net = Net()
    train(net, STEPS, optimizer=nn.SGD(net.trainable_params(), nn.CosineDecayLR(0.01, 0.1, 3)))


def on_tokens(ids, targets):
    net, criterion = nn.SequentialCell(nn.Embedding(12, 4), nn.Dense(4, 12)), nn.CrossEntropyLoss()
    step = stepper(net, criterion=lambda scores, labels: criterion(scores.reshape(-1, 12), labels.reshape(-1)))
    for _ in range(7):
        step(ms.Tensor(ids, ms.int32), ms.Tensor(targets, ms.int32))


def target_shift():
    text = np.random.default_rng(0).integers(1, 12, (8, 12))
    on_tokens(text[:, :-2], text[:, 2:])


def padding_in_loss():
    text = np.random.default_rng(0).integers(1, 12, (8, 12)) * (np.arange(12) < np.arange(3, 11)[:, None])
    on_tokens(text[:, :-1], text[:, 1:])


def wrong_mode():
    train(Net(nn.Dropout(p=0.1)), STEPS)


def loss_broadcast():
    step, (x, y) = stepper(Net()), table()
    for _ in range(4):
        step(ms.Tensor(x), ms.Tensor(y[:, 0]))


def double_softmax():
    step, (x, y) = stepper(nn.SequentialCell(nn.Dense(4, 2), nn.Softmax()), criterion=nn.CrossEntropyLoss()), table()
    for _ in range(4):
        step(ms.Tensor(x), ms.Tensor(y[:, 0] > 0, ms.int32))


class Denoiser(Net):
    def construct(self, x, t):
        return super().construct(x) * (1 + t / 10)


def constant_input(levels=1):
    net, chance = Denoiser(), np.random.default_rng(0)
    optimizer = nn.SGD(net.trainable_params(), 0.05)
    step = stepper(lambda x: net(x, ms.Tensor(chance.integers(0, levels, (SIZE, 1)), ms.float32)), optimizer)
    for x, y in batches(STEPS):
        step(x, y)


def weights_not_loaded():
    net = Net()
    ms.load_param_into_net(net, {f"network.{each.name}": each for each in Net().get_parameters()}, strict_load=True)
    train(net, 2)


def fit(test):
    net = Net()
    sets = [ds.NumpySlicesDataset(each, ["x", "y"]).batch(SIZE) for each in (table(rows=128), test)]
    ms.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), 0.05), metrics={"mae"}).fit(2, *sets)


def eval_overlap():
    fit(
        tuple(np.concatenate([own[:16], new]) for own, new in zip(table(rows=128), table(rows=32, seed=5), strict=True))
    )


@pytest.mark.parametrize(
    ("job", "says"),
    [
        (dead_units, "fc1"),
        (not_in_optimizer, "take part in the loss"),
        (no_gradient, "Use it in `construct`"),
        (lr_zero, "`LearningRateSchedule`"),
        (schedule_mismatch, "not epochs"),
        (target_shift, "two places ahead"),
        (padding_in_loss, "`nn.CrossEntropyLoss`"),
        (wrong_mode, "`set_train()`"),
        (loss_broadcast, "(64, 64)"),
        (double_softmax, "softmax"),
        (constant_input, "`t` of Denoiser is 0"),
        (weights_not_loaded, "`load_param_into_net`"),
        (eval_overlap, "16 of 48"),
    ],
)
def test_a_fault_is_found(watched, job, says):
    (found,) = alarms(watched(job))
    assert found.kind == job.__name__ and says in f"{found.message} {found.advice}"


def test_the_fit_leaves_out_the_targets_that_the_loss_ignores():
    scores, targets = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32), np.int32([0, 1, 2, 0, 0, 1])
    loss = nn.CrossEntropyLoss(ignore_index=0)(ms.Tensor(scores), ms.Tensor(targets))
    assert _fit("CrossEntropyLoss", scores, targets, 0).value == pytest.approx(loss.item(), rel=1e-4)


def test_an_input_that_varies_passes(watched):
    assert outcomes(watched(lambda: constant_input(levels=10)))["constant_input"] == "passed"


def test_a_healthy_job_its_checks_and_its_lineage(watched):
    ms.set_seed(3)
    run = watched(lambda: fit(table(rows=32, seed=5)))
    checks = outcomes(run)
    assert not alarms(run)
    assert {checks[kind] for kind in ("non_finite", "dead_units", "eval_overlap", "repeated_batches")} == {"passed"}
    assert {checks[kind] for kind in ("gradients_not_cleared", "batch_leak")} == {"not_applicable"}
    assert checks["expert_collapse"] == "not_run"
    assert len(sql(run, "select * from scalars where name = 'eval_loss'")) == 2
    lineage = read_lineage(run)
    expected = {"optimizer": "SGD", "learning_rate": 0.05, "loss_function": "MSELoss", "batch_size": SIZE, "epoch": 2}
    expected |= {"network": "Net", "train_dataset_count": 128, "test_dataset_count": 32}
    assert {name: lineage.hyperparameters.get(name) for name in expected} == expected and lineage.seed == 3
    graph = lineage.dataset_graph
    assert (graph["op_type"], graph["children"][0]["sampler"]["sampler_name"]) == ("BatchDataset", "RandomSampler")


def test_each_phrase_that_is_reworded_is_still_said():
    files = (each for each in Path(traindbg.__file__).parent.rglob("*.py") if "adapters" not in each.parts)
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    assert [each for each in PHRASES if each not in texts and "gradients, and " not in each] == []
