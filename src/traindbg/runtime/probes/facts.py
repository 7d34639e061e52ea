"""Makes evidence of what a probe has read, whatever the framework."""

from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from traindbg.conditions.diagnoses.data_evidence import BatchTargets
from traindbg.conditions.diagnoses.evidence import InputSize, TrainingMode
from traindbg.runtime.frames import Place, Site, source_of
from traindbg.runtime.models import ModuleInfo

TANH_LIMIT, SIGMOID_LIMIT = 0.99, 0.495  # From the middle of its range, half a percent of that from a limit.
ROUNDING = 1e-4  # Rows that are computed alike may still be rounded differently.
Kind = TypeVar("Kind", bound=TrainingMode)


def input_size(member: ModuleInfo, site: Site | None, values: Any) -> InputSize | None:
    """`values` are each feature's root mean square, and then the largest size of all."""
    if not np.isfinite(values).all():
        return None
    sizes = values[:-1].astype(np.float64)
    return InputSize(
        member.model.name,
        member.path,
        float(np.sqrt(np.mean(sizes**2))),
        largest=float(values[-1]),
        feature=int(sizes.argmax()),
        feature_rms=float(sizes.max()),
        median_rms=float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0,
        source=source_of(site),
    )


def sample_targets(fact: BatchTargets, targets: Any) -> BatchTargets | None:
    if not np.isfinite(targets).all():
        return None
    is_sorted = bool((targets[1:] >= targets[:-1]).all() or (targets[1:] <= targets[:-1]).all())
    return replace(fact, value=len(targets), low=float(targets.min()), high=float(targets.max()), is_sorted=is_sorted)


class Mode(NamedTuple):
    """A model's mode, and which kinds of layer it affects."""

    model: str
    layer: str | None  # The first that depends on the mode.
    mode: str
    has_dropout: bool
    has_batch_norm: bool

    def evidence(self, kind: type[Kind], place: Place) -> Kind:
        effects = {
            "eval": ("dropout is off", "batch norm keeps its old statistics"),
            "train": ("dropout is on", "batch norm learns from the evaluation's data"),
        }.get(self.mode, ())
        layers = [effect for effect, has in zip(effects, (self.has_dropout, self.has_batch_norm), strict=False) if has]
        source = source_of(place.site)
        return kind(self.model, self.layer, mode=self.mode, layers=" and ".join(layers), source=source)

    @staticmethod
    def of(model: str, is_training: bool, layers: list[tuple[str, bool, bool]]) -> "Mode":
        """`layers` depend on the mode: each one's path, whether it trains, and whether it is a batch norm.

        It is `mixed` where a model and its layers disagree, which takes a deliberate act; `none` without such layers.
        """
        flags, norms = {is_training, *(flag for _, flag, _ in layers)}, [is_norm for _, _, is_norm in layers]
        mode = "none" if not layers else "mixed" if len(flags) > 1 else "train" if is_training else "eval"
        return Mode(model, layers[0][0] if layers else None, mode, not all(norms), any(norms))
