"""What msprobe itself wrote, and Ascend files that the vendor's parser has read."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from traindbg.formats.opening import open_folder

ARCHIVE = Path(__file__).parents[3] / "shared/data/ascend.tar.gz"
pytestmark = pytest.mark.skipif(not ARCHIVE.exists(), reason="needs ../shared")


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    with tarfile.open(ARCHIVE) as tar:
        tar.extractall(folder, filter="data")
    return folder / "ascend"


def test_each_fault_is_found_once(top):
    for name, case in json.loads((top / "expected.json").read_bytes())["dumps"].items():
        run, first = open_folder(top / name), case["first_non_finite"]
        found = [{"step": each.step, "op": each.op, "node": each.node} for each in run.findings]
        assert (found, run.damaged) == ([first] if first else [], {}), name


def test_ascend_tensors_equal_the_plain_arrays(top):
    run = open_folder(top / "binary-synthetic")
    found = {f"{Path(each.file).name}.{each.key}.npy": run.load(each) for each in run.dumps()}
    plain = {path.name: np.load(path) for path in (top / "binary-synthetic-plain").iterdir()}
    assert found.keys() == plain.keys()
    for name, array in plain.items():
        assert np.array_equal(found[name].astype(array.dtype), array), name


def test_msprobe_tensors_fit_their_statistics(top):
    run = open_folder(top / "generated/tensor/golden/step1")
    highest = {(row["name"], row["call"]): row["max"] for row in run.table("stats").to_pylist()}
    assert {(each.name, each.call): run.load(each).max() for each in run.dumps()} == highest
