"""The typed facts about what a job learns from: its targets, its inputs and the terms of its loss."""

from dataclasses import dataclass, field

from traindbg.conditions.diagnoses.evidence import Evidence
from traindbg.core.records import Source


@dataclass
class Fit(Evidence):
    """`value` is one loss term's mean, and `mismatched` what it is against other rows' targets. On inspected steps.

    The two are equal for predictions that tell nothing about their targets, however the loss is scaled.
    """

    key = "fit"
    mismatched: float = 0.0
    is_whole: bool = False  # The loss has no other term.
    classes: int = 0  # For a cross-entropy.


class LooseTargets(Evidence):
    """A regression's targets may move. `text` is `model` if one made them, else `mixed`: it is one of several terms."""

    key = "loose_targets"


@dataclass
class BatchTargets(Evidence):
    """A batch of `value` samples has one target each. On inspected steps."""

    key = "batch_targets"
    low: float = 0.0
    high: float = 0.0
    is_sorted: bool = False  # Either way, or all are equal.
    source: Source | None = None  # Where the loader's batch, or the targets, were first used.


@dataclass
class ClassCounts(Evidence):
    """How often each class is a target of one batch, and how often it is predicted. On some inspected steps."""

    key = "class_counts"
    targets: list[int] = field(default_factory=list)
    predicted: list[int] = field(default_factory=list)
    source: Source | None = None


@dataclass
class ShuffledEpoch(Evidence):
    """A sampler of the class `name` has begun `value` epochs in a row with the same samples. In its first `epochs`."""

    key = "shuffled_epoch"
    epochs: int = 0
    since: int = 0  # The step of the first of those.
    has_set_epoch: bool = False
    source: Source | None = None


@dataclass
class TokenTargets(Evidence):
    """How the `value` targets that one loss term counts line up with a model's token ids. On inspected steps."""

    key = "token_targets"
    matches: list[float] = field(default_factory=list)  # The share that equal the id 0, 1 and 2 places ahead.
    distinct: int = 0
    is_causal: bool = False  # Each position sees only itself and earlier ones, and the model shifts nothing.
    is_only_term: bool = True  # No other term has token targets.
    pad: int | None = None
    padding: int = 0  # Targets at padded positions.
    end: int | None = None
    ends_skipped: int = 0  # End tokens that follow a target, and are none.
    ends_counted: int = 0
    is_inside: bool = False  # The model computes the loss.
    source: Source | None = None


@dataclass
class MicroBatch(Evidence):
    """One backward pass counted `value` targets, which have this `weight` together. On inspected steps."""

    key = "micro_batch"
    weight: float = 0.0
    source: Source | None = None


@dataclass
class LossTerms(Evidence):
    """The summands of a loss were read. `value` is that of one without a gradient, if any. On inspected steps."""

    key = "loss_terms"
    cut: str | None = None  # What parted it from the parameters: an op, `no_grad`, `grad`, or `item`.
    source: Source | None = None  # Where it was cut, or else added.
    added_at: int | None = None  # The line.


@dataclass
class InputRange(Evidence):
    """The module `name` got an `argument` from `low` to `high`. On inspected steps, and in some evaluations."""

    key = "input_range"
    argument: str = ""
    low: float = 0.0
    high: float = 0.0
    is_evaluation: bool = False
    is_per_sample: bool = False  # One number for each sample, or for the batch.
    is_only_input: bool = False
    is_float: bool = False
    table: int = 0  # The rows of the embedding that it indexes.
    source: Source | None = None


@dataclass
class InputSpread(Evidence):
    """The first float input of `value` samples. On some inspected steps, and in some evaluations."""

    key = "input_spread"
    centre: float = 0.0
    spread: float = 0.0  # A typical sample's mean distance from the centre.
    negative: float = 0.0  # The share of values below zero.
    channels: list[float] = field(default_factory=list)  # Each one's mean, for images with three.
    is_evaluation: bool = False
    is_loaded: bool = False  # A loader delivered it.
    is_in_eval_mode: bool = False
    source: Source | None = None


@dataclass
class EvaluatedRows(Evidence):
    """Of `value` rows of one evaluation, `trained` are among those kept of training."""

    key = "evaluated_rows"
    trained: int = 0
    coverage: float = 0.0  # The share of training's latest rows that were among those kept.
    share_of_training: float = 0.0  # The share of those kept that this evaluation holds.
    batches_hit: int = 0
    batches_mixed: int = 0  # They hold both trained rows and new ones.
    twins: int = 0  # Rows that equal another of the same evaluation.
    twins_by_chance: float = 0.0  # How many there would be, if chance alone made rows equal.
    variety: float = 0.0  # How many different values a row has.
    is_continuous: bool = False
    is_loaded: bool = False
    is_training_set: bool = False  # Its loader has training's own dataset.
    is_routine: bool = False  # Most steps have such a pass, as in reinforcement learning.
    is_in_eval_mode: bool = False
    samples: list[int] = field(default_factory=list)  # Some of the trained ones, by their index in its dataset.
    source: Source | None = None
    seen_before: int = 0  # Of its first samples, those that an earlier evaluation had too.
    changed: int = 0  # Those of them that had other values then.
    content: int = 0  # A hash of all its rows.


@dataclass
class EvaluatedClasses(Evidence):
    """Of `value` samples of one evaluation, so many were predicted `right`. In some evaluations."""

    key = "evaluated_classes"
    classes: int = 0
    right: int = 0
    right_if_renumbered: int = 0
    renumbering: list[list[int]] = field(default_factory=list)  # Some labels, each with the class it is taken for.
    source: Source | None = None


@dataclass
class ExpertLoads(Evidence):
    """The rows that each of the experts `name` got from the `router`. On inspected steps."""

    key = "expert_loads"
    loads: list[float] = field(default_factory=list)
    chosen: int = 1  # For each row.
    router: str = ""
    source: Source | None = None
