"""The plain typed data that all parts share. Importing it loads neither NumPy nor torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

RunState = Literal["running", "finished", "halted", "failed", "killed"]
Severity = Literal["error", "warning", "info"]
Phase = Literal["input", "forward", "backward", "optimizer"]
Role = Literal["input", "output", "output_grad", "weight", "weight_grad"]
OnFault = Literal["halt", "continue"]


class Stats(NamedTuple):
    """One tensor's statistics. The last five cover its finite values, and are NaN when it has none."""

    size: float  # The column `count`; a tuple has a method of that name.
    nan: float
    pos_inf: float
    neg_inf: float
    zeros: float
    min: float
    max: float
    mean: float
    abs_mean: float
    rms: float


# The columns of an array of statistics, in the order of `Stats`.
COUNT, NAN, POS_INF, NEG_INF, ZEROS, MIN, MAX, MEAN, ABS_MEAN, RMS = range(len(Stats._fields))


class TensorName(NamedTuple):
    """Which tensor a row describes."""

    model: str | None  # None for a parameter that belongs to no model.
    name: str  # `fc1:output`, `fc1:output_grad.1`, `fc1.weight`, `fc1.weight:grad`.
    module: str | None  # `fc1` for all of those; "" is the model itself.
    role: Role

    @property
    def shown(self) -> str:
        return shown_name(self.model, self.name)


def shown_name(model: str | None, name: str) -> str:
    """A tensor's name for people: the model's own `:output` reads `Net:output`."""
    return f"{model}{name}" if model and name.startswith(":") else name


# A row's tensor, its call within the step, its dtype (whose `str` may start with "torch.") and its shape.
# A bare tuple, because the job's thread makes one for every row.
RowLabel = tuple[TensorName, int, object, tuple[int, ...]]


class Fact(NamedTuple):
    """Something that a condition needs beyond statistics, such as a module's mode or the share of a range."""

    key: str
    model: str | None = None
    name: str | None = None  # The tensor or module that it is about.
    value: float | None = None
    text: str | None = None
    call: int = 0


@dataclass(slots=True)  # Not frozen, which would make it several times slower to build.
class Rows:
    """What was measured in one step, or in a part of a long one, in execution order."""

    step: int
    labels: list[RowLabel]
    values: NDArray[np.float64]  # One row for each label, with the columns of `Stats`.
    scalars: list[tuple[str, float]]  # `loss`, `learning_rate`, `grad_norm`; a name may come more than once.
    ends_step: bool
    facts: Sequence[Fact] = ()


@dataclass(frozen=True)
class Source:
    """A line of code with its neighbours, kept so that a report needs neither the file nor this version of it."""

    file: str
    line: int
    function: str = ""
    first_line: int = 0  # The number of `text[0]`.
    text: list[str] = field(default_factory=list)
    columns: tuple[int, int] | None = None  # The expression within `line`, in characters from 0, end excluded.


@dataclass(frozen=True)
class Hop:
    """One stop on the way from a fault's origin to the loss or a gradient."""

    op: str
    module: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Operand:
    """A tensor that the guilty op got or gave."""

    label: str  # "input 0", "result", "incoming gradient".
    dtype: str
    shape: tuple[int, ...]
    stats: Stats


@dataclass(frozen=True)
class Finding:
    """Something that went wrong, and where. A later finding with the same `key` replaces an earlier one."""

    key: str
    kind: str
    severity: Severity
    step: int
    message: str  # One plain sentence: "log got 0.0 in 2 of 320 elements and returned -inf."
    advice: str = ""
    rank: int = 0
    last_step: int | None = None  # Where it was last seen, when it came more than once.
    occurrences: int = 1
    phase: Phase | None = None
    model: str | None = None
    module: str | None = None
    op: str | None = None
    source: Source | None = None  # The innermost frame of the user's own code.
    library_source: Source | None = None  # The frame inside a library, where that is further in.
    samples: list[int] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    operands: list[Operand] = field(default_factory=list)
    path: list[Hop] = field(default_factory=list)
    path_end: str | None = None  # "the loss", "the gradient of fc1.weight".
    notes: list[str] = field(default_factory=list)  # Whole sentences: the consequence, and caveats.
    trend: list[str] = field(default_factory=list)  # Tensors of `model` whose history is worth showing.
    saved: dict[str, str] = field(default_factory=dict)  # What was saved, to its path inside the run folder.
    doubt: int = 0  # Above 0, the fault may have come from another rank. Of several ranks' findings, the least is kept.


@dataclass(frozen=True)
class Gap:
    """Something that traindbg failed to record or judge."""

    part: str  # "module statistics", "replay", "run folder".
    step: int
    reason: str


@dataclass(frozen=True)
class Options:
    """How a job is watched."""

    on_fault: OnFault = "halt"
    pdb: bool = False
    record_every: int = 1  # Other steps are checked for non-finite values, and keep only their scalars.
    watches: tuple[str, ...] = ()  # Plain text, so that they can travel to child processes.
    ignore: tuple[str, ...] = ()  # Kinds of diagnosis to keep quiet about.
