"""What MindSpore itself wrote."""

import json
import tarfile
from pathlib import Path

import pytest

from traindbg.formats.opening import open_folder
from traindbg.store.lineage import read_lineage

ARCHIVE = Path(__file__).parents[3] / "shared/data/mindspore.tar.gz"
pytestmark = pytest.mark.skipif(not ARCHIVE.exists(), reason="needs ../shared")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    with tarfile.open(ARCHIVE) as tar:
        tar.extractall(folder, filter="data")
    return folder / "mindspore", json.loads((folder / "mindspore/expected.json").read_bytes())


def test_dumps(real):
    top, expected = real
    for name, case in expected["dumps"].items():
        run, first = open_folder(top / name), case["first_non_finite"]
        found = [
            (each.step, each.op, each.node, each.source.line, each.operands[-1].stats.nan) for each in run.findings
        ]
        assert found == ([tuple(first[key] for key in ("step", "op", "node", "line", "nan"))] if first else [])
        assert len({each.file for each in run.dumps()}) == case["tensors"] - expected["details"][name]["constant_files"]
        assert not run.damaged


def test_summaries(real):
    top, expected = real
    for name, case in expected["runs"].items():
        run, details = open_folder(top / name), expected["details"][name]
        lineage = read_lineage(run)
        assert (lineage.dataset_graph, lineage.user_defined) == (case["dataset_graph"], details["user_defined"])
        assert case["hyperparameters"].items() <= lineage.hyperparameters.items()
        assert case["metrics"].items() <= lineage.metrics.items()
        assert run.table("scalars")["value"].to_pylist() == details["loss_by_step"]
        assert {f"{each}/auto" for each in run.table("stats")["name"].to_pylist()} == set(details["histogram_tags"])
