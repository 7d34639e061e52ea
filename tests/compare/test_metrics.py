import math
import tarfile
from dataclasses import astuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from traindbg.compare.diff import diff_runs
from traindbg.compare.metrics import distance
from traindbg.formats.opening import open_folder

DATA = Path(__file__).parents[3] / "shared" / "data"


def test_metrics_over_several_chunks():
    random = np.random.default_rng(0)
    golden = random.normal(size=600_000).astype(np.float32)
    golden[0] = 0
    target = (golden + 1e-3 * random.normal(size=golden.size)).astype(np.float32)
    found = distance(golden, target).metrics
    ours, theirs = golden.astype(float), target.astype(float)
    relative = abs(theirs - ours) / np.where(ours == 0, np.finfo(np.float32).eps, abs(ours))
    assert found.cosine == pytest.approx(ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs), rel=1e-12)
    assert found.euclidean_distance == pytest.approx(np.linalg.norm(theirs - ours))
    assert (found.max_abs_error, found.max_relative_error) == (abs(theirs - ours).max(), relative.max())
    assert found.one_thousandth_ratio == (relative < 0.001).mean()
    assert found.five_thousandths_ratio == (relative < 0.005).mean()
    assert found.is_accurate
    assert not distance(golden, -target).metrics.is_accurate


def test_edges():
    zeros, ones = np.zeros(3), np.ones(3)
    assert distance(zeros, zeros).metrics.cosine == 1
    assert math.isnan(distance(zeros, ones).metrics.cosine)
    assert distance(np.array(1.0), np.array(2.0)).metrics.cosine is None
    assert distance(ones[:0], ones[:0]).metrics.max_abs_error == 0
    assert distance(ones.astype(ml_dtypes.bfloat16), ones.astype(bool)).metrics.max_abs_error == 0
    assert distance(np.array([np.nan, np.inf, 1]), np.array([np.nan, -np.inf, 3])).metrics.max_abs_error == 2
    assert distance(np.array([np.nan, 1]), np.array([1, np.nan])).metrics is None
    assert distance(ones, np.ones((3, 1))).problem == "the shapes differ"


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpack(name, *folders):
        if not (archive := DATA / f"{name}.tar.gz").exists():
            pytest.skip("The sample dumps are not beside the checkout.")
        with tarfile.open(archive) as files:
            wanted = [each for each in files if any(f"{folder}/" in each.name for folder in folders)]
            files.extractall(tmp_path, wanted, filter="data")
        return [open_folder(next(tmp_path.rglob(folder))) for folder in folders]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return unpack


def test_msprobes_own_figures(unpack):
    diff = diff_runs(*unpack("ascend", "tensor/golden", "tensor/target"))
    (pair,) = [pair for pair in diff.dumped.tensors if pair.is_origin]
    assert pair.place == diff.first_difference.place
    assert (pair.place.step, pair.place.node, pair.verdict) == (1, "Functional.gelu.0.forward", "error")
    expected = (0.9591559725, 3.6853715285, 0.6864839792, 88.49972, 0, 0, False)
    assert astuple(pair.metrics) == pytest.approx(expected)


def test_mindspore_dumps(unpack):
    clean, nan, older = unpack("mindspore", "dump_clean", "dump_nan", "dump_nan_ms20")
    place = diff_runs(clean, nan).first_difference.place
    assert (place.step, place.phase, place.node) == (3, "input", "inputs1")
    diff = diff_runs(nan, older)
    assert diff.first_difference is None
    assert any(pair.place.op == "log" for pair in diff.dumped.tensors)
