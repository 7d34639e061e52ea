"""Knows which tensors the selection has met, and so can say why a dump is empty."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from traindbg.core.near_names import did_you_mean, near_names
from traindbg.core.records import DumpOptions, Finding, Gap, TensorName
from traindbg.core.words import counted, listed
from traindbg.report.terminal import print_notice
from traindbg.runtime.dumps.writer import Entry
from traindbg.runtime.job import WatchedJob
from traindbg.runtime.job_events import GATE, MODULE_STATISTICS
from traindbg.settings.dump_properties import ALL_MODELS, ANY_MODEL, DumpProperties
from traindbg.settings.second_names import second_name
from traindbg.settings.steps import steps_text

_KIND = "dump_unmatched"


class _Model(NamedTuple):
    second_name: str | None
    layers: list[str]
    has_compiled_code: bool


class DumpCoverage:
    """Remembers which tensors were met and saved, to explain at the end what the selection missed."""

    def __init__(self, job: WatchedJob) -> None:
        self._job, self._properties = job, job.dump_properties
        self._models: dict[str | None, _Model] = {}  # They may be gone by the time that the job ends.
        self._met: dict[TensorName, bool] = {}  # Whether each is chosen.
        self._steps: set[int] = set()  # In which something was saved.
        self._latest: Entry | None = None
        self._has_remarked = False

    def is_chosen(self, name: TensorName) -> bool:
        chosen = self._met.get(name)
        if chosen is None:
            if name.model is not None and name.model not in self._models:
                self._count_models()
            chosen = self._met[name] = self._matches(self._properties, name)
        return chosen

    def note_saved(self, entry: Entry) -> None:
        """An entry's step is known only later, so each is looked at when the next one comes."""
        self._note_step()
        self._latest = entry

    def note_fold(self) -> None:
        self._note_step()
        self._steps, self._latest = self._steps & {0}, None

    def selection_changed(self) -> None:
        self._met = {name: self._matches(self._properties, name) for name in self._met}
        self._has_remarked = False

    def count_models(self) -> None:
        """After a dumped step. The first that saved nothing says so at once, as the job may run for days."""
        self._count_models()
        if self._met and not self._has_remarked and not self._job.is_closed:
            self._has_remarked = True
            if not any(self._met.values()) and (reasons := " ".join(self._unmatched_layers())):
                print_notice(f"Nothing has been dumped so far. {reasons}")

    def explain(self) -> None:
        """As the job ends."""
        options, incidents = self._properties.options, self._job.incidents
        self._count_models()
        self._note_step()
        is_empty = not self._steps
        layers = list(self._unmatched_layers()) if self._met else []
        remarks = [] if is_empty and layers else [*self._unmatched_steps(options), *self._hidden_by_compiling()]
        if (is_empty or layers or remarks) and (gap := self._gap_in_the_way()) is not None:
            layers, remarks = [], [f"Dumps rely on {gap.part}, which traindbg turned off at step {gap.step}."]
        if is_empty or layers:
            reasons = " ".join(layers + remarks) or "No model was called in the chosen steps."
            message = f"{'Nothing was dumped.' if is_empty else 'A part of the dump is missing.'} {reasons}"
            incidents.record(Finding(_KIND, _KIND, "warning", 0, message))
        elif remarks:
            incidents.record(Finding(_KIND, _KIND, "info", 0, " ".join(remarks)))
            print_notice(" ".join(remarks))

    def _gap_in_the_way(self) -> Gap | None:
        gaps = (gap for gap in self._job.recorder.gaps if gap.part in (MODULE_STATISTICS, GATE))
        return next((gap for gap in gaps if gap.reason.startswith("Turned off")), None)

    def _note_step(self) -> None:
        if self._latest is not None and self._latest.is_wanted:
            self._steps.add(self._latest.step)

    def _count_models(self) -> None:
        for model in self._job.models:
            members = model.members.values()
            is_compiled = any(member.is_compiled for member in members)
            self._models[model.name] = _Model(second_name(model.root()), [each.path for each in members], is_compiled)

    def _matches(self, properties: DumpProperties, name: TensorName) -> bool:
        """By its module, its own name, or its parameter's."""
        second = self._models[name.model].second_name if name.model in self._models else None
        layers = {name.module, name.name, name.name.removesuffix(":grad")}
        return any(properties.wants_layer(name.model, second, layer) for layer in layers if layer is not None)

    def _unmatched_steps(self, options: DumpOptions) -> Iterator[str]:
        end = self._job.clock.step
        saved = sorted(self._steps)
        idle = [each for each in options.steps if bisect_left(saved, each[0]) == bisect_right(saved, each[1])]
        if late := tuple(each for each in idle if each[0] >= end):
            yield f"The job ended after {counted(end, 'step')}, counted from 0, and so before step {steps_text(late)}."
        if passed := tuple(each for each in idle if each[0] < end):
            yield f"No chosen module gave a tensor while step {steps_text(passed)} was being dumped."

    def _hidden_by_compiling(self) -> Iterator[str]:
        called = {(name.model, name.module) for name in self._met if not name.role.startswith("weight")}
        chosen = {(name.model, name.module) for name, is_chosen in self._met.items() if is_chosen}
        hidden = [path for model, path in chosen - called if path and self._is_compiled(model)]
        if hidden:
            yield f"Only the weights and their gradients were dumped of {listed(sorted(hidden), 3)}, in compiled code."

    def _is_compiled(self, model: str | None) -> bool:
        """A model that has never been seen to run is called by a compiled function."""
        is_seen = any(name.model == model and name.role == "output" for name in self._met)
        return model in self._models and (self._models[model].has_compiled_code or not is_seen)

    def _unmatched_layers(self) -> Iterator[str]:
        options = self._properties.options
        if not (options.layers or options.outside_ops):
            yield "No model is chosen."
        for key, layers in () if ALL_MODELS in options.layers else options.layers.items():
            whole = _only(options, key, ())
            models = [name for name, model in self._models.items() if whole.wants_layer(name, model.second_name, "")]
            if not models and key != ANY_MODEL:
                names = [each for name, model in self._models.items() for each in (name, model.second_name) if each]
                hint = did_you_mean(near_names(key, names)) or f" The job's models are {listed(names, 5) or 'none'}."
                yield f"No model is called {key!r}.{hint}"
                continue
            for layer in layers:
                alone = _only(options, key, (layer,))
                if not any(self._matches(alone, name) for name in self._met):
                    yield self._why_unmatched(key, layer, models)

    def _why_unmatched(self, key: str, layer: str, models: list[str | None]) -> str:
        def owners(glob: str) -> list[str | None]:
            alone = _only(self._properties.options, key, (glob,))
            known = ((name, *self._models[name]) for name in models)
            return [
                name for name, second, paths, _ in known if any(alone.wants_layer(name, second, each) for each in paths)
            ]

        wider = [glob for glob in (f"{layer}.*", f"*.{layer}") if owners(glob)][:1]
        if found := owners(layer):
            if any(map(self._is_compiled, found)):
                return f"{layer!r} runs inside compiled code, where modules can't be seen."
            return f"{layer!r} was not called in the dumped steps.{did_you_mean(wider)}"
        paths = [path for name in models for path in self._models[name].layers if path]
        hint = did_you_mean(wider or near_names(layer.replace("*", ""), paths))
        among = f" Among the modules are {listed(list(dict.fromkeys(paths)), 5)}." if paths else ""
        return f"No module{'' if key == ANY_MODEL else f' of {key}'} matches {layer!r}.{hint or among}"


def _only(options: DumpOptions, model: str, layers: tuple[str, ...]) -> DumpProperties:
    return DumpProperties(replace(options, layers={model: layers}))
