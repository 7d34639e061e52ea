"""Each export is read back by the library that it is for."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from watching import batches, log_first, train, watched

import traindbg


@pytest.fixture
def outcome(folder):
    def job():
        traindbg.log(note="a|b", **{"../odd name#": "x"})
        model = train(log_first(), batches(3))
        traindbg.log(accuracy=0.5)
        train(model, batches(2, bad_step=1), optimizer=torch.optim.Adam(model.parameters()))

    return watched(job, folder)


def losses(outcome):
    return [(row["step"], pytest.approx(row["value"], nan_ok=True)) for row in outcome.rows("loss", "scalars")]


def test_tensorboard(outcome, folder, command):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    logs = command("export", outcome.run.path, "--tensorboard", folder / "logs", "--json")["tensorboard"]
    events = EventAccumulator(logs).Reload()
    assert [(each.step, each.value) for each in events.Scalars("loss")] == losses(outcome)
    assert [(each.step, each.value) for each in events.Scalars("accuracy")] == [(3, 0.5)]
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (settings["learning_rate"].number_value, settings["user_defined/note"].string_value) == (0.01, "a|b")
    (text,) = events.Tensors("findings/1-non_finite")
    assert text.step == 4 and outcome.fault.message in text.tensor_proto.string_val[0].decode()
    assert "already holds" in command("export", outcome.run.path, "--tensorboard", folder / "logs", status=2)


def test_mlflow(outcome, folder, command, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (folder / "elsewhere").as_uri())
    command("runs", outcome.run.path, "--remark", "Diverged.")
    run_id = command("export", outcome.run.path, "--mlflow", folder / "mlruns", "--json")["mlflow"]["run_id"]
    assert not (folder / "elsewhere").exists()

    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = MlflowClient((folder / "mlruns").as_uri())
    run = client.get_run(run_id)
    assert (run.info.status, run.data.tags["mlflow.note.content"]) == ("FAILED", "Diverged.")
    assert (run.data.params["optimizer"], run.data.metrics["accuracy"]) == ("SGD", 0.5)
    assert not math.isfinite(run.data.metrics["loss"])
    assert [(each.step, each.value) for each in client.get_metric_history(run_id, "loss")] == losses(outcome)
    findings = json.loads(Path(client.download_artifacts(run_id, "findings.json", str(folder))).read_text())
    assert findings["findings"][0]["op"] == "log"


def test_refusals(tmp_path, make_run, command, monkeypatch):
    run = make_run("a").parent
    assert "Say where" in command("export", run, status=2)
    assert "not an address" in command("export", run, "--mlflow", "sqlite:///x.db", status=2)
    assert "Cannot write" in command("export", run, "--tensorboard", run / "run.json", status=2)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert "pip install mlflow-skinny" in command("export", run, "--mlflow", tmp_path / "mlruns", status=2)
