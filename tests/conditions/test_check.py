import json
import operator

import numpy as np
import pytest
from diagnoses.rows import job, tensor
from store.recording import new_writer, record

from traindbg.cli.main import main
from traindbg.conditions.diagnoses.data_evidence import LossTerms
from traindbg.core.records import Fact, Rows, Source, TensorName

TENSORS = [
    TensorName("Net", "fc.weight", "fc", "weight"),
    TensorName("Net", "act:output", "act", "output"),
    TensorName("Net", ":output", "", "output"),
    TensorName("Net", "fc:output_grad", "fc", "output_grad"),
    TensorName("Net", "fc.weight:grad", "fc", "weight_grad"),
]
STATISTICS = {
    "max": np.max,
    "min": np.min,
    "mean": np.mean,
    "abs_mean": lambda x: abs(x).mean(),
    "max_min": np.ptp,
    "zero_percentage": lambda x: 100 * (x == 0).sum() / x.size,
}


def stats_of(x):
    finite = x[np.isfinite(x)]
    counts = [x.size, np.isnan(x).sum(), np.isposinf(x).sum(), np.isneginf(x).sum(), (x == 0).sum()]
    return [*counts, finite.min(), finite.max(), finite.mean(), abs(finite).mean(), np.sqrt((finite**2).mean())]


def write(folder, steps, facts=lambda step: ()):
    """`steps` holds, for each step, one array for each of `TENSORS`."""
    writer = new_writer(folder)
    for step, arrays in enumerate(steps):
        labels = [(tensor, 0, "float64", x.shape) for tensor, x in zip(TENSORS, arrays, strict=True)]
        known = [Fact("activation", "Net", "act", text="relu")] * (step == 0) + list(facts(step))
        writer.add_rows(Rows(step, labels, np.array(list(map(stats_of, arrays)), float), [], True, known))
    writer.close("finished")
    return folder


@pytest.fixture(scope="module")
def random_run(tmp_path_factory):
    values = np.random.default_rng(0).normal(size=(20, len(TENSORS), 8)).round(0) / 4
    values[3, 1, 0], values[4, 0, 0], values[5, 4, :2] = np.nan, np.inf, (np.nan, -np.inf)
    return write(tmp_path_factory.mktemp("run"), values), values


@pytest.fixture
def check(capsys):
    def ask(folder, *watches, as_json=True):
        status = main(["check", str(folder), *(f"--watch={watch}" for watch in watches), *["--json"] * as_json])
        out, errors = capsys.readouterr()
        return (json.loads(out) if as_json else out) if status == 0 else errors

    return ask


def places(answer):
    return [(hit["step"], hit["tensor"]) for hit in answer["hits"]]


@pytest.mark.parametrize(
    ("condition", "limits", "tensors"),
    [
        ("tensor_too_large", {"max_gt": 0.25, "mean_gt": 0.05}, range(5)),
        ("tensor_too_small", {"abs_mean_lt": 0.15}, range(5)),
        ("tensor_all_zero", {"zero_percentage_ge": 50}, range(5)),
        ("tensor_range", {"max_min_lt": 0.6, "max_min_gt": 1}, range(5)),
        ("weight_too_large", {"min_gt": -0.5}, [0]),
        ("weight_too_small", {"min_lt": -0.25, "mean_lt": 0}, [0]),
        ("activation_range", {"max_min_gt": 0.5}, [1]),
        ("gradient_vanishing", {"max_lt": 0.5}, [3, 4]),
        ("gradient_too_large", {"abs_mean_gt": 0.2}, [3, 4]),
    ],
)
def test_hits_equal_numpy(random_run, check, condition, limits, tensors):
    folder, values = random_run
    expected = []
    for step, number in ((step, number) for step in range(20) for number in tensors):
        x = values[step, number]
        actual = {name: STATISTICS[name[:-3]](x) for name in limits}
        if np.isfinite(x).all() and any(getattr(operator, name[-2:])(actual[name], limits[name]) for name in limits):
            expected.append((step, TENSORS[number].name, actual))
    hits = check(folder, " ".join([condition, *(f"{name}={limit}" for name, limit in limits.items())]))["hits"]
    assert expected and [(hit["step"], hit["tensor"], hit["values"]) for hit in hits] == expected


@pytest.mark.parametrize(
    ("watch", "steps"),
    [
        ("tensor_overflow", [3, 4, 5]),
        ("weight_overflow", [4]),
        ("gradient_exploding", [5]),
        ("NAN", [3, 5]),
        ("inf", [4, 5]),
        ("weight_initialization max_gt=-9", [0]),
        ("max_gt param=9", []),
    ],
)
def test_hits_by_step(random_run, check, watch, steps):
    assert [step for step, _ in places(check(random_run[0], watch))] == steps


def test_a_non_finite_tensor_is_listed_with_its_error_code(random_run, check):
    answer = check(random_run[0], "tensor_too_large max_gt=9")
    errors = sorted((each["first_step"], each["error_code"], each["error_list"]) for each in answer["unjudged"])
    assert (errors, answer["complete"]) == ([(3, 1, ["nan"]), (4, 2, ["inf"]), (5, 3, ["nan", "inf"])], False)
    assert "no hits" not in check(random_run[0], "tensor_too_large max_gt=9", as_json=False)
    assert "no hits" in check(random_run[0], "tensor_too_large max_gt=9 on Net:output", as_json=False)


@pytest.mark.parametrize(
    ("watch", "names"),
    [
        ("tensor_too_large max_gt=-9 on fc", ["fc.weight", "fc:output_grad", "fc.weight:grad"]),
        ("tensor_too_large max_gt=-9 on fc.weight Net:output", ["fc.weight", ":output"]),
        ("tensor_too_large max_gt=-9 on Net/a*", ["act:output"]),
        ("gradient_too_large max_gt=-9 on fc.weight", ["fc.weight:grad"]),
    ],
)
def test_globs(random_run, check, watch, names):
    assert [name for step, name in places(check(random_run[0], watch)) if step == 0] == names


@pytest.mark.parametrize(
    ("watch", "cause"),
    [
        ("weight_overflow on fc.wieght", "Did you mean fc.weight"),
        ("weight_overflow on weight", "Did you mean *.weight"),
        ("weight_not_changed", "record the job with --watch"),
        ("operator_overflow", "no evidence on single ops"),
        ("tensor_range range_percentage_gt=1 range_start_inclusive=-0.1 range_end_inclusive=0.1 on Net", "lacks"),
    ],
)
def test_what_the_record_cannot_tell_is_refused(random_run, check, watch, cause):
    assert cause in check(random_run[0], watch)


def test_extremes_and_zeros_settle_some_ranges(tmp_path, check):
    rows = [[0, 0, 0, 1], [2, 3, 2, 3], [-1, -0.5, 0, 0], [-2, -0.5, 1, 1]]
    folder = write(tmp_path, [np.array([row] * len(TENSORS), float) for row in rows])
    answer = check(folder, "activation_range range_start_inclusive=-1 range_end_inclusive=0 range_percentage_gt=50")
    assert [(hit["step"], *hit["values"].values()) for hit in answer["hits"]] == [(0, 75), (2, 100)]
    assert [(each["first_step"], each["error_list"]) for each in answer["unjudged"]] == [(3, ["no_value"])]


def test_an_overflow_flag_in_the_record_makes_operator_overflow_available(tmp_path, check):
    def flags(step):
        return [Fact("operator_overflow", "Net", "act:output", float(step == 1))]

    folder = write(tmp_path, np.ones((3, len(TENSORS), 2)), flags)
    assert places(check(folder, "operator_overflow on act")) == [(1, "act:output")]


def test_every_rank_is_checked_and_a_damaged_file_is_no_clean_bill(tmp_path, check):
    record(tmp_path)
    record(tmp_path, rank=1)
    assert [hit["rank"] for hit in check(tmp_path, "max_gt param=3")["hits"]] == [0, 1]
    [file] = tmp_path.glob("rank1*/stats-*")
    file.write_bytes(bytes(file.stat().st_size))
    assert "no verdict" in check(tmp_path, "tensor_overflow", as_json=False)


def test_a_finding_may_hide_only_the_kinds_that_it_explains(check, tmp_path):
    def inspected(number):
        term = LossTerms(value=number + 1.0, cut="item", source=Source("train.py", 3), added_at=5)
        return {"evidence": [term], "tensors": [tensor("fc", "output", 1.0)]}

    writer = new_writer(tmp_path)
    for rows in job(8, inspected):
        writer.add_rows(rows)
    writer.close("finished")
    assert "loss_term_unused may be hiding diverged" in check(tmp_path, "diverged", as_json=False)
    assert check(tmp_path, "wrong_mode")["complete"]
