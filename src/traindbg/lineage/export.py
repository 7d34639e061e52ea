"""A run's scalars, parameters and findings, for TensorBoard and MLflow. Each is written by its own library."""

from __future__ import annotations

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from traindbg.core.errors import TraindbgError
from traindbg.core.records import SHARD_NORM, Finding
from traindbg.findings.run import Run
from traindbg.lineage.entries import entry_of
from traindbg.lineage.fields import is_setting, row_of
from traindbg.lineage.labels import Labels, read_labels
from traindbg.store.documents import finding_document
from traindbg.store.files import refusing_unwritable
from traindbg.store.lineage import METRIC_PREFIX

_MLFLOW_STATES = {"finished": "FINISHED", "running": "RUNNING", "killed": "KILLED"}
_MLFLOW_LONGEST_NAME, _MLFLOW_LONGEST_VALUE = 240, 6000


@dataclass(frozen=True)
class Contents:
    name: str
    state: str
    started: float
    updated: float
    parameters: dict[str, Any]
    curves: dict[str, list[tuple[int, float]]]
    findings: list[Finding]
    labels: Labels


def _whole_norms(run: Run, name: str) -> dict[int, float]:
    """For the steps that every rank has recorded."""
    shares: defaultdict[int, dict[int, float]] = defaultdict(dict)
    for row in run.table("scalars", names=[name], columns=["step", "rank", "value"]).to_pylist():
        shares[row["step"]][row["rank"]] = math.nan if row["value"] is None else row["value"]
    return {step: math.hypot(*each.values()) for step, each in shares.items() if len(each) == len(run.ranks)}


def contents_of(run: Run) -> Contents:
    """The first rank's scalars. Of a step that has several values, the last."""
    entry, labels = entry_of(run), read_labels(run.path)
    row = row_of(entry | {"path": ".", "parents": []} | vars(labels))
    parts = [part for part in run.parts if part.status.rank == run.ranks[0]]
    points: defaultdict[str, dict[int, float]] = defaultdict(dict)
    table = run.table("scalars", parts=parts[-1:], columns=["name", "step", "value"])
    for name, step, value in zip(*(table[column].to_pylist() for column in ("name", "step", "value")), strict=True):
        points[name][step] = math.nan if value is None else value
    for name in [name for name in points if name.startswith(SHARD_NORM)]:
        points[name.replace(SHARD_NORM, "grad_norm")] = _whole_norms(run, name)
        del points[name]
    for name, value in entry["metrics"].items():
        if name != "loss" or name not in points:
            points.setdefault(name if name == "loss" else METRIC_PREFIX + name, {run.steps: value})
    curves = {}
    for name, curve in points.items():
        short = name.removeprefix(METRIC_PREFIX)
        curves[name if short in points else short] = sorted(curve.items())
    parameters = {name: value for name, value in row.items() if is_setting(name) and value is not None}
    started, updated = entry["started"] or 0.0, entry["updated"] or 0.0
    return Contents(run.path.resolve().name, run.state, started, updated, parameters, curves, run.findings, labels)


def to_tensorboard(contents: Contents, logs: Path) -> Path:
    """Returns the new folder, which is named after the run."""
    with _library("tensorboard"):
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from tensorboard.plugins.text.summary_v2 import text_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

    folder = logs.absolute() / contents.name  # Absolute, so that it can't be read as an address.
    if any(folder.glob("events.out.tfevents.*")):
        raise TraindbgError(f"{folder} already holds an export, whose curves would mix with these. Choose another.")
    with refusing_unwritable(folder):
        folder.mkdir(parents=True, exist_ok=True)
        writer = EventFileWriter(str(folder), max_queue_size=4096)

        def write(summary: Any, step: int) -> None:
            writer.add_event(Event(wall_time=contents.updated, step=step, summary=summary))

        try:
            settings = {_utf8(name): _simple(value) for name, value in contents.parameters.items()}
            write(hparams_pb(settings, trial_id=_utf8(contents.name), start_time_secs=contents.started), 0)
            steps: defaultdict[int, list[Any]] = defaultdict(list)
            for name, curve in contents.curves.items():
                for step, value in curve:
                    steps[step].append(Summary.Value(tag=_utf8(name), simple_value=value))
            for step in sorted(steps):
                write(Summary(value=steps[step]), step)
            for number, finding in enumerate(contents.findings, 1):
                write(text_pb(_utf8(f"findings/{number}-{finding.kind}"), _as_code_block(finding)), finding.step)
        finally:
            writer.close()
    return folder


def to_mlflow(contents: Contents, store: Path, experiment: str) -> str:
    """Into a folder on this machine, whatever `MLFLOW_TRACKING_URI` says. Returns MLflow's id of the run."""
    with _environment(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true"):
        with _library("mlflow-skinny"):
            from mlflow import MlflowClient
            from mlflow.entities import Metric, Param
            from mlflow.exceptions import MlflowException

        address, updated = store.absolute().as_uri(), int(contents.updated * 1000)
        try:
            with refusing_unwritable(store):
                client = MlflowClient(address, registry_uri=address)
                known = client.get_experiment_by_name(experiment)
                if known is not None and not known.artifact_location.startswith(("file:", "/")):
                    raise TraindbgError(f"The experiment {experiment!r} keeps its files elsewhere. Choose another.")
                experiment_id = client.create_experiment(experiment) if known is None else known.experiment_id
                made = client.create_run(
                    experiment_id, int(contents.started * 1000), _tags(contents), _utf8(contents.name)
                )
                run_id: str = made.info.run_id
                parameters = [
                    Param(name, _utf8(str(_simple(value)))[:_MLFLOW_LONGEST_VALUE])
                    for name, value in _with_mlflow_names(contents.parameters).items()
                ]
                curves = _with_mlflow_names(contents.curves).items()
                metrics = [Metric(name, value, updated, step) for name, curve in curves for step, value in curve]
                client.log_batch(run_id, metrics, parameters, synchronous=True)
                client.log_dict(run_id, {"findings": list(map(finding_document, contents.findings))}, "findings.json")
                client.set_terminated(run_id, _MLFLOW_STATES.get(contents.state, "FAILED"), updated)
        except MlflowException as error:
            raise TraindbgError(f"MLflow refused the export to {store}: {error.message}") from error
    return run_id


def _tags(contents: Contents) -> dict[str, str]:
    tags = {"traindbg.state": contents.state, "traindbg.tags": ", ".join(contents.labels.tags)}
    tags["traindbg.findings"] = ", ".join(dict.fromkeys(finding.kind for finding in contents.findings))
    tags["mlflow.note.content"] = contents.labels.remark
    return {name: _utf8(value) for name, value in tags.items() if value}


def _with_mlflow_names(named: dict[str, Any]) -> dict[str, Any]:
    """A name becomes a file's there, so it has no slash, and differs from the others in more than letter case."""
    renamed: dict[str, Any] = {}
    taken: set[str] = set()
    for name, value in named.items():
        base = re.sub(r"[^\w .-]|^\.|^$", "_", name.replace("/", "."), flags=re.ASCII)[:_MLFLOW_LONGEST_NAME]
        names = (base if number == 1 else f"{base}_{number}" for number in range(1, len(taken) + 2))
        taken.add((free := next(each for each in names if each.lower() not in taken)).lower())
        renamed[free] = value
    return renamed


def _simple(value: Any) -> Any:
    if type(value) in (bool, float) or (type(value) is int and abs(value) < 2**53):
        return value
    return _utf8(value if isinstance(value, str) else json.dumps(value))


def _utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _as_code_block(finding: Finding) -> str:
    """TensorBoard reads text as Markdown."""
    place = f"{finding.source.file}:{finding.source.line}" if finding.source else ""
    text = "\n".join(filter(None, [f"{finding.severity}: {finding.message}", finding.module, place, finding.advice]))
    return _utf8("".join(f"    {line}\n" for line in text.splitlines()))


@contextmanager
def _library(package: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise TraindbgError(f"This export needs {error.name}: pip install {package}.") from error


@contextmanager
def _environment(**settings: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})
