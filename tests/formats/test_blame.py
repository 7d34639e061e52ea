import numpy as np
import pytest
from formats.mindspore_writers import FC, GOOD, LOG, NEGATIVE, NET, UPDATE, Op, faulty, training

from traindbg.formats.opening import open_folder
from traindbg.report.summary import root_cause_first

INF, NAN = float("inf"), float("nan")
WAYS = {
    "whole": {},
    "old": {"old": True},
    "outputs": {"keep": lambda step, name, side: side == "output"},
    "inputs": {"keep": lambda step, name, side: side == "input"},
    "counts": {"statistic": True, "old": True},
    "extremes": {"statistic": True},
    "no graph": {"graphs": False},
    "outputs, no graph": {"graphs": False, "keep": lambda step, name, side: side == "output"},
}
every_way = pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)


def alarms(top):
    return [each for each in root_cause_first(open_folder(top).findings) if each.severity != "info"]


def where(top):
    return [(each.severity, each.step, each.phase, each.op) for each in alarms(top)]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def masked(fill):
    return [fill, Op(f"{NET}Softmax-op3", [fill.name], softmax, 13)]


ADD_MASK = Op(f"{NET}Add-op2", [FC, "inputs1"], np.add, 12)
CAUSAL = GOOD | {"inputs1": [[0, -INF], [0, 0]]}


@every_way
def test_the_op_is_blamed_and_not_the_weights_that_it_spoils(tmp_path, options):
    assert where(faulty(tmp_path, **options)) == [("error", 2, "forward", "log")]


def test_a_finding_has_the_line_the_operands_and_the_path(tmp_path):
    [finding] = alarms(faulty(tmp_path))
    assert (finding.node, finding.module) == (LOG.name, "")
    assert (finding.source.file, finding.source.line, finding.source.function) == (
        "/home/mindspore/train.py",
        11,
        "construct",
    )
    assert finding.library_source.file.endswith("math_func.py")
    assert finding.message.endswith("returned nan in 1 of 4 elements.") and "clamp" in finding.advice
    assert [(each.label, each.stats.nan) for each in finding.operands] == [("input", 0), ("result", 1)]
    assert ([hop.op for hop in finding.path], finding.path_end) == (["log", "reducemean"], "the loss")


@every_way
@pytest.mark.parametrize(
    ("fill", "batch"),
    [
        (ADD_MASK, CAUSAL),
        (Op(f"{NET}MaskedFill-op2", [FC, -INF], lambda x, value: np.where(np.eye(2), value, x)), GOOD),
        (Op(f"{NET}Log-op2", ["inputs1"], np.log), GOOD | {"inputs1": [[1, 0], [1, 1]]}),
    ],
    ids=["added", "filled", "logarithm"],
)
def test_a_mask_is_not_blamed(tmp_path, options, fill, batch):
    assert where(training(tmp_path, masked(fill), [batch] * 2, **options)) == []


@every_way
def test_a_mask_does_not_hide_a_later_fault(tmp_path, options):
    root = Op(f"{NET}Sqrt-op4", [f"{NET}Softmax-op3"], lambda x: np.sqrt(x - 0.5))
    assert where(training(tmp_path, [*masked(ADD_MASK), root], [CAUSAL], **options)) == [
        ("error", 0, "forward", "sqrt")
    ]


@every_way
def test_a_row_that_is_all_masked_is_the_softmax_s_fault(tmp_path, options):
    top = training(tmp_path, masked(ADD_MASK), [CAUSAL, GOOD | {"inputs1": [[-INF, -INF], [0, 0]]}], **options)
    assert where(top) == [("error", 1, "forward", "softmax")]


@every_way
def test_bad_data_is_the_phase_input(tmp_path, options):
    top = training(tmp_path, [], [GOOD, {"inputs0": [[1, NAN], [2, 3]]}, GOOD], **options)
    assert where(top) == [("error", 1, "input", "matmul")]
    assert "inputs0" in alarms(top)[0].message


@every_way
def test_a_derivative_is_named_by_its_forward_op(tmp_path, options):
    top = training(tmp_path, [], [{"inputs0": [[0, 1], [2, 3]]}, GOOD], derivative=np.reciprocal, **options)
    assert where(top) == [("error", 0, "backward", "sqrt")]


@pytest.mark.parametrize("way", ["whole", "outputs", "extremes", "no graph"])
def test_an_update_that_fails_by_itself(tmp_path, way):
    top = training(tmp_path, [], [GOOD] * 2, update=lambda w, g: w / (g - g), **WAYS[way])
    assert where(top) == [("error", 0, "optimizer", "sgd")]


def test_an_update_that_is_not_dumped_shows_in_its_weight(tmp_path):
    top = training(tmp_path, [], [GOOD] * 2, update=lambda w, g: w * NAN, keep=lambda _, name, __: name != UPDATE)
    assert where(top) == [("error", 0, "optimizer", None)]
    assert alarms(top)[0].parameters == ["fc.weight"]


def test_an_overflow_is_worded_as_one(tmp_path):
    square = Op(f"{NET}Square-op1", [FC], np.square)
    [finding] = alarms(training(tmp_path, [square], [{"inputs0": [[1e30, 1], [1, 1]]}]))
    assert "overflowed float32" in finding.message


def test_a_value_that_is_discarded_is_only_a_remark(tmp_path):
    select = Op(f"{NET}Select-op2", [LOG.name], np.nan_to_num)
    top = training(tmp_path, [LOG, select], [NEGATIVE] * 3)
    assert [(each.severity, each.op, each.occurrences) for each in open_folder(top).findings] == [("info", "log", 3)]


def test_a_skipped_update_is_a_warning_and_a_scaler_s_overflow_not_even_that(tmp_path):
    def skip(weight, gradient):
        return weight - gradient / 100 if np.isfinite(gradient).all() else weight

    assert where(faulty(tmp_path / "nan", update=skip)) == [("warning", 2, "forward", "log")]
    large = {"inputs0": [[1e3, 1], [1, 1]]}
    top = training(tmp_path / "scaled", [], [large, GOOD], update=skip, derivative=lambda x: (x * 1024).astype("f2"))
    assert [each.severity for each in open_folder(top).findings] == ["info"]


def test_chosen_kernels_and_iterations(tmp_path):
    assert where(faulty(tmp_path / "a", keep=lambda _, name, __: name == LOG.name)) == [("error", 2, "forward", "log")]
    [missed] = alarms(faulty(tmp_path / "b", keep=lambda step, name, _: step == 2 and name != LOG.name))
    assert f"result of {LOG.name}" in missed.message
    [late] = alarms(faulty(tmp_path / "c", keep=lambda step, *_: step in (0, 3)))
    assert (late.step, late.parameters) == (3, ["fc.weight"]) and "earlier steps" in late.advice


def test_the_rank_that_only_received_it_is_not_blamed(tmp_path):
    for rank, batch in enumerate([GOOD, NEGATIVE]):
        reduce = Op(f"{NET}AllReduce-op2", [LOG.name], lambda x: x + np.float32(NAN))
        training(tmp_path, [LOG, reduce], [batch], rank=rank)
    [finding] = alarms(tmp_path)
    assert (finding.rank, finding.op) == (1, "log") and "spread to rank 0" in finding.notes[-1]
