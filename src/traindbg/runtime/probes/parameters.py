"""Follows whether each parameter is held, stepped and given gradients, whatever the framework."""

from collections.abc import Callable, Iterable, Iterator

from traindbg.conditions.diagnoses.evidence import ParameterState
from traindbg.core.records import TensorName, dtype_name
from traindbg.runtime.clock import Optimizer, rate_name
from traindbg.runtime.frames import is_users
from traindbg.runtime.framework import Tensor
from traindbg.runtime.job import WatchedJob
from traindbg.runtime.models import Model, Weight, weights_of


class ParameterChanges:
    """Remembers each parameter's latest state, so that only a change is recorded."""

    def __init__(
        self, job: WatchedJob, framework: str, groups_of: Callable[[Optimizer], Iterable[Iterable[Tensor]]]
    ) -> None:
        """`framework` is the name of its package."""
        self.stopped: dict[TensorName, int] = {}  # The step from which each has had no gradient.
        self._job, self._framework, self._groups_of = job, framework, groups_of
        self._recorded: dict[TensorName, ParameterState] = {}

    def since_last(self, has_gradient: Callable[[Tensor, bool], bool]) -> Iterator[ParameterState]:
        """`has_gradient` is also told whether an optimizer holds the parameter."""
        rates, stepped = dict[int, str](), set[int]()
        for optimizer, suffix in self._job.clock.optimizers_with_suffixes():
            for number, group in enumerate(self._groups_of(optimizer)):
                held = dict.fromkeys(map(id, group), rate_name(suffix or "", number))
                rates |= held
                stepped.update(held if suffix is not None else ())
        for model in self._job.models:
            root, named = model.root(), weights_of(model)
            is_known = all(weight.name in self._recorded for weight, _ in named)
            classes = {} if is_known else _classes_by_path(model, self._framework)
            for weight, tensor in named:
                known, is_held = self._recorded.get(weight.name), tensor.requires_grad and id(tensor) in rates
                if (has_one := has_gradient(tensor, is_held)) and self.stopped:
                    self.stopped.pop(weight.name, None)
                state = ParameterState(
                    model.name,
                    weight.name.name,
                    rate=rates[id(tensor)] if is_held else None,
                    stepped=is_held and id(tensor) in stepped,
                    gradient=tensor.requires_grad and (has_one or bool(known and known.gradient)),
                    eval=root is not None and not root.training,
                    dtype=dtype_name(tensor.dtype),
                    library=known.library if known else _is_librarys(classes, weight),
                    stopped_at=self.stopped.get(weight.name) if is_held else None,
                )
                if state != known:
                    self._recorded[weight.name] = state
                    yield state


def _classes_by_path(model: Model, framework: str) -> dict[str, type]:
    """Of the modules that are not the framework's."""
    classes = ((member.path, type(member.module())) for member in model.members.values())
    return {path: kind for path, kind in classes if not kind.__module__.startswith(f"{framework}.")}


def _is_librarys(classes: dict[str, type], weight: Weight) -> bool:
    """Whether the code that decides to call it is a library's: the nearest of `classes` around it."""
    parts = (weight.name.module or "").split(".")
    kinds = [classes[path] for end in range(len(parts) + 1) if (path := ".".join(parts[:end])) in classes]
    return bool(kinds) and not is_users(kinds[-1])
