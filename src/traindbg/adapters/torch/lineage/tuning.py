"""The settings of optimizers and schedulers, as they were made: both change their own as they go."""

import weakref
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from traindbg.adapters.torch import internals
from traindbg.runtime.clock import rate_name
from traindbg.runtime.lineage.values import Values, attributes_of, is_a, name_of

MAX_GROUPS = 8
# These schedulers override the rates that the optimizer was given, and keep their own under this key of each group.
_OWN_RATES = {"OneCycleLR": "max_lr", "CyclicLR": "initial_lr"}
# These choose how an update is computed, or are state.
_NO_SETTINGS = frozenset(
    "params param_names initial_lr foreach fused capturable differentiable optimizer last_epoch base_lrs verbose best "
    "num_bad_epochs cooldown_counter mode_worse T_cur T_i base_momentums max_momentums max_lrs min_lrs".split()
)


class Tuning:
    """Keeps each optimizer's and scheduler's settings from when it was made."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._settings: weakref.WeakKeyDictionary[Optimizer, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._schedules: weakref.WeakKeyDictionary[Optimizer, dict[str, Any]] = weakref.WeakKeyDictionary()

    def optimizer_made(self, optimizer: Optimizer) -> None:
        settings = self._settings[optimizer] = {"optimizer": name_of(optimizer)}
        for number, group in enumerate(attributes_of(optimizer).get("param_groups", ())[:MAX_GROUPS]):
            given = {**group, "lr": group.get("initial_lr", group.get("lr"))}
            for key, value in self._plain(given.items()).items():
                name = "learning_rate" if key == "lr" else key
                if not number or value != settings.get(name):
                    settings[f"{name}.{number}" if number else name] = value

    def scheduler_made(self, scheduler: object) -> None:
        given = attributes_of(scheduler)
        if isinstance(optimizer := given.get("optimizer"), Optimizer):
            settings = {f"lr_schedule.{name}": value for name, value in self._plain(given.items()).items()}
            if parts := given.get("_schedulers"):
                settings["lr_schedule.schedulers"] = list(map(name_of, parts))
            if key := _OWN_RATES.get(name_of(scheduler)):
                groups = enumerate(optimizer.param_groups[:MAX_GROUPS])
                settings |= self._plain((rate_name("", number), group[key]) for number, group in groups)
            self._schedules[optimizer] = {"lr_schedule": name_of(scheduler), **settings}

    def of(self, optimizer: Optimizer) -> dict[str, Any]:
        if optimizer not in self._settings:
            self.optimizer_made(optimizer)
        return self._settings[optimizer] | self._schedules.get(optimizer, {})

    def _plain(self, named: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        found = {}
        for name, value in named:
            if type(name) is str and name[:1] != "_" and name not in _NO_SETTINGS:
                if type(value) is Tensor:
                    with internals.hidden():
                        value = value.item() if value.is_cpu and value.numel() == 1 else None
                if name == "milestones" and is_a(value, Collection):  # torch keeps them in a `Counter`.
                    value = list(value)
                found[name] = self._values.plain(name, value)
        return found
