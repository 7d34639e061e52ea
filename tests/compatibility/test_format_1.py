"""The stored runs of format 1 open in every command and route. tests/browser/ has them in every page."""

import json
import math
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
from compatibility.stored_runs import NAMES, unpack
from server.route_types import routes
from server.serving import serve  # noqa: F401 (a fixture)

import traindbg
from traindbg.cli.main import COMMANDS, main

WATCH = "tensor_too_large max_gt=0.1"


@pytest.fixture
def runs(tmp_path):
    return unpack(tmp_path)


@pytest.fixture
def ask(capsys):
    def ask(*words):
        assert main([*map(str, words), "--json"]) in (0, 1)
        printed = capsys.readouterr()
        assert printed.err == ""
        return json.loads(printed.out)

    return ask


@pytest.mark.parametrize(
    ("name", "state", "steps", "ranks", "rows"),
    [
        ("halted", "halted", 5, 1, [102, 23, 84, 14]),
        ("killed", "killed", 12, 1, [204, 47, 60, 0]),
        ("ranks", "finished", 12, 2, [408, 96, 131, 0]),
    ],
)
def test_each_opens_whole(runs, ask, name, state, steps, ranks, rows):
    report = ask("report", runs / name)
    assert ([report["run"][key] for key in ("state", "steps", "ranks")], report["gaps"]) == ([state, steps, ranks], [])
    counts = ", ".join(f"(select count(*) from {table})" for table in ("stats", "scalars", "facts", "ops"))
    assert list(ask("sql", runs / name, f"select {counts}")["rows"][0].values()) == rows


def test_the_fault_and_its_op(runs, ask):
    fault = ask("report", runs / "halted")["findings"][0]
    named = [fault[key] for key in ("kind", "step", "phase", "module", "op", "line", "samples")]
    assert named == ["non_finite", 5, "forward", "", "log", 18, [21]]
    assert ask("replay", runs / "halted")["reproduced"]
    run = traindbg.open_run(runs / "halted")
    assert run.tensor("batch/batch.0").numpy()[1, 2] == run.tensor("op/input0").numpy()[1, 2] == -1
    assert run.tensor("weights/fc1.weight").shape == (8, 4)
    assert run.tensor("recent-step5/step0.batch.0").shape == (4, 4)


def test_dumps_agree_with_their_rows(runs):
    tensors = traindbg.open_run(runs / "halted").tensors(dumped=True)
    assert len(tensors) == 40
    for tensor in tensors:
        assert (tensor.numpy().shape, tensor.numpy().max()) == (tensor.shape, tensor.stats.max)
        assert math.isclose(np.abs(tensor.numpy()).mean(), tensor.stats.abs_mean, rel_tol=1e-5)


def test_the_graph_and_measurements(runs):
    run = traindbg.open_run(runs / "halted")
    (activation,) = run.nodes("act")
    assert (activation.kind, activation.inputs[0].name, activation.outputs[0].name) == ("Tanh", "fc1", "fc2")
    assert run.check("weight_change_too_large abs_mean_update_ratio_gt=0.05").hits[0].step == 1


def test_lineage_labels_and_diff(runs, ask):
    listed = {run["path"]: run for run in ask("runs", runs)["runs"]}
    assert (listed["halted"]["tags"], listed["halted"]["remark"]) == (["baseline"], "A negative input.")
    assert (listed["killed"]["hyperparameters"]["learning_rate"], listed["killed"]["metrics"]["accuracy"]) == (
        0.02,
        0.5,
    )
    assert {run["dataset_mark"] for run in listed.values()} == {"3754078166"}
    assert "class Net(nn.Module)" in json.dumps(ask("runs", runs / "ranks"))
    first = ask("diff", runs / "halted", runs / "killed")["first_difference"]
    assert (first["step"], first["phase"]) == (0, "optimizer")


@pytest.mark.parametrize("name", NAMES)
def test_every_command(runs, name, tmp_path, capsys):
    run, other = runs / name, runs / NAMES[NAMES.index(name) - 1]
    is_halted = name == "halted"
    cases = [
        (["report", run], 0, name),
        (["report", run, "--html", tmp_path / "page.html"], 0, ""),
        (["sql", run, "select distinct name from stats"], 0, "fc1.weight"),
        (["check", run, "--watch", WATCH], 0, "fc1"),
        (["tensor", run], 0, "fc1:output" if is_halted else "Nothing was dumped"),
        (["tensor", run, "fc1:output", "--change"], *((0, "float32") if is_halted else (2, "Nothing was dumped"))),
        (["replay", run, "--float64"], *((0, "log") if is_halted else (2, "no NaN or Inf fault"))),
        (["diff", run, other], 1, "step"),
        (["runs", runs, "--columns", "all", "--csv"], 0, name),
        (["runs", run], 0, "SGD"),
        (["export", run, "--tensorboard", tmp_path / "logs"], 0, name),
        (["ctl", run, "status"], 0, "finished" if name == "ranks" else name),
        (["attach", run], 2, "takes no orders"),
    ]
    for words, status, text in cases:
        assert (main(list(map(str, words))), text in "".join(printed := capsys.readouterr())) == (status, True), printed
    read_no_run = {"run", "audit", "conditions", "config", "explain"}
    assert {words[0] for words, _, _ in cases} == set(COMMANDS) - read_no_run - {"ui"}


@pytest.mark.parametrize("name", NAMES)
def test_every_route(runs, name, serve):  # noqa: F811
    site, last_rank = serve(runs), int(name == "ranks")
    query = {"run": name, "rank": last_rank, "a": name, "b": NAMES[NAMES.index(name) - 1], "metric": "loss"}
    query |= {"name": "fc1:output", "model": "Net", "step": 2, "compare": True, "slice": "0", "watch": WATCH}
    query |= {"batch": "rank0-try0-7a5d75/batch.safetensors", "row": 1}
    address, headers = f"http://{urlsplit(site.url).netloc}/api", {"Authorization": f"Bearer {site.token}"}
    with httpx.Client(base_url=address, headers=headers, params=query, trust_env=False, timeout=60) as api:
        answers = {
            path: api.request(method, path, json={"add": ["new"]} if method == "POST" else None)
            for method, path in map(str.split, routes())
            if not path.startswith("live/")
        }
        live = {api.get(route[4:]).status_code for route in routes() if route.startswith("GET live/")}
    assert live <= {200, 400}  # The job has ended, which most of them answer with a refusal.
    # These findings are older than `batch_rows`, so no page asks for a sample. Only the halted run has dumps.
    lacking = ["sample"] if name == "halted" else ["sample", "tensor", "tensor.npy"]
    refused = {path: answer.status_code for path, answer in answers.items() if answer.is_error}
    assert refused == dict.fromkeys(lacking, 400)
    got = {path: answer.json() for path, answer in answers.items() if path != "tensor.npy"}
    assert [path for path, document in got.items() if isinstance(document, dict) and document.get("skipped")] == []
    assert got["run"]["gaps"] == got["lineage"]["problems"] == []
    assert all(got[path]["steps"] for path in ("heat-map", "scalars", "history"))
    assert all(
        [got["graph"]["nodes"], got["tensors"]["tensors"], got["check"]["hits"], got["diff"]["first_difference"]]
    )


def test_a_newer_format_is_refused(runs, capsys):
    header = runs / "halted" / "run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format": 2}))
    assert main(["report", str(header.parent)]) == 2
    assert "format 2" in capsys.readouterr().err
