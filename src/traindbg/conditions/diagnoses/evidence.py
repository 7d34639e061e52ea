"""The typed facts that probes record about models and their gradients. Unless noted, `name` is a module's path."""

import json
from dataclasses import dataclass, field, fields
from typing import ClassVar, TypeVar

from traindbg.core.records import Fact, Source
from traindbg.store import fact_keys
from traindbg.store.documents import from_document, to_document

Kind = TypeVar("Kind", bound="Evidence")


@dataclass
class Evidence:
    """A fact with a class of its own. The fields that a subclass adds are stored as JSON, in place of `text`.

    Keys and field names are stored data: add to them with a default, and never rename one.
    """

    key: ClassVar[str]
    model: str | None = None
    name: str | None = None
    value: float | None = None
    text: str | None = None
    call: int = 0

    def as_fact(self) -> Fact:
        details = {each.name: to_document(getattr(self, each.name)) for each in fields(self)[5:]}
        return Fact(
            self.key, self.model, self.name, self.value, json.dumps(details) if details else self.text, self.call
        )

    @classmethod
    def from_fact(cls: type[Kind], fact: Fact) -> Kind:
        if len(fields(cls)) == 5:
            return cls(*fact[1:])
        return from_document(cls, json.loads(fact.text or "{}") | fact._replace(text=None)._asdict())


class ModuleKind(Evidence):
    """Once for each module. `text` is its class in the framework."""

    key = "module"


class Activation(Evidence):
    """Once for each module that is an activation. `text` is its function."""

    key = fact_keys.ACTIVATION


@dataclass
class Unregistered(Evidence):
    """Another model, the `holder`, keeps this one at the path `name`, in a plain container that `source` made."""

    key = "unregistered"
    holder: str = ""
    source: Source | None = None


class OptimizerStarted(Evidence):
    """A new optimizer, of the class `text`, made its first step."""

    key = "optimizer"


class TrialMayBegin(Evidence):
    """If a trial begins in this step, what was recorded up to here is about the one before."""

    key = "trial_may_begin"


class TrialBegan(Evidence):
    """The job has left its models, and trains others from this step on. `value` is the new trial's number."""

    key = "trial"


class CompiledCode(Evidence):
    """Once for each model that runs compiled code."""

    key = "compiled_code"


class Inspected(Evidence):
    """The probes looked closely at this step."""

    key = "inspected"


@dataclass
class ParameterState(Evidence):
    """The parameter `name` has changed to this state. On inspected steps."""

    key = "parameter"
    rate: str | None = None  # The scalar that is its learning rate, if it is trainable and an optimizer holds it.
    stepped: bool = False
    gradient: bool = False  # Whether it has ever had one.
    eval: bool = False
    dtype: str = ""
    library: bool = False  # Whether a library's code decides to call it.
    stopped_at: int | None = None  # The first step without one, while it has had none since.


class Heads(Evidence):
    """`text` is a hex mask of the model's last layers that this layer feeds, where it has several. Upon a change."""

    key = "heads"


class LossOps(Evidence):
    """The graph behind a loss was read. `text` lists its ops that expect scores. On inspected steps."""

    key = "loss_ops"


class SilentUnits(Evidence):
    """`value` is the number of units, and `text` a hex mask of those never above 0. On inspected steps."""

    key = "silent_units"


class Saturation(Evidence):
    """`value` is the share of values at a limit of the function in `text`. On inspected steps."""

    key = "saturated"


class IdenticalUnits(Evidence):
    """All `value` rows of the weight `name` are equal. On inspected steps."""

    key = "identical_units"


@dataclass
class InputSize(Evidence):
    """What a model's first layer got. `value` is its root mean square. On inspected steps."""

    key = "input_scale"
    largest: float = 0.0
    feature: int = 0  # The largest.
    feature_rms: float = 0.0
    median_rms: float = 0.0
    source: Source | None = None


@dataclass
class Sighting(Evidence):
    """A mistake that a probe sees directly."""

    op: str | None = None
    source: Source | None = None
    parameters: list[str] = field(default_factory=list)


@dataclass
class StaleGradients(Sighting):
    """`value` gradients, `of` all, were applied, never cleared, and added to."""

    key = "stale_gradients"
    of: int = 0


@dataclass
class DiscardedGradients(Sighting):
    """`value` backward passes, `of` an update's, were cleared before anything had read their gradients."""

    key = "discarded_gradients"
    of: int = 0


@dataclass
class ActivationOnLogits(Sighting):
    """`op` expects logits, and got what the activation `maker` made."""

    key = "activation_on_logits"
    maker: str = ""


@dataclass
class SoftmaxAxis(Sighting):
    """A loss got log-probabilities of this `shape`, normalised over the dim `value`, which is not its classes'."""

    key = "softmax_axis"
    shape: list[int] = field(default_factory=list)


@dataclass
class MovedAxis(Sighting):
    """A reshape from `shape` `to` another seems to move an axis of the size `value`. Once for each form of graph."""

    key = "moved_axis"
    shape: list[int] = field(default_factory=list)
    to: list[int] = field(default_factory=list)


@dataclass
class ProbabilitiesInLoss(Sighting):
    """`op` expects scores, and got what the op `maker` made."""

    key = "probabilities_in_loss"
    maker: str = ""


@dataclass
class BroadcastInLoss(Sighting):
    """`op` broadcast operands of these `shapes` `to` a larger one."""

    key = "broadcast_in_loss"
    shapes: list[list[int]] = field(default_factory=list)
    to: list[int] = field(default_factory=list)


@dataclass
class ClippedWhileScaled(Sighting):
    """Gradients were clipped to `limit` while they carried the loss scale `value`."""

    key = "clipped_while_scaled"
    limit: float = 0.0


@dataclass
class TrainingMode(Evidence):
    """A model was trained in this mode. `name` is its first layer that depends on the mode. On inspected steps."""

    key = "training_mode"
    mode: str = ""  # train, eval, mixed, or none where no layer depends on it.
    layers: str = ""  # What the mode does to them, in words.
    source: Source | None = None


@dataclass
class Evaluation(TrainingMode):
    """A model's output under `no_grad` was scored. `value` is the mean loss, if it was one."""

    key = "evaluation"
    series: str = "eval_loss"  # The scalar that holds that loss.
    trainer_source: Source | None = None  # Where a trainer made the pass, if the user's code had no part in it.


@dataclass
class EvaluatingLine(Evidence):
    """From this `call` in the step `value` on, the model's calls under `no_grad` come from this line."""

    key = "evaluating_line"
    source: Source | None = None


@dataclass
class UnusedGraphs(Evidence):
    """A model built `value` graphs in eval mode, and no backward pass followed."""

    key = "unused_graphs"
    kept: int = 0  # The most outputs that the job held at once.
    source: Source | None = None


@dataclass
class TrainedBatch(Evidence):
    """`value` is a hash of its indices or its values, as `name` says, and `call` its delivery. In bursts."""

    key = "batch"
    size: int = 0
    available: int | None = None
    workers: int = 0
    source: Source | None = None


@dataclass
class UnusualSamples(Evidence):
    """A batch's loss, `value`, stood out. `indices` are those in the dataset of the few `rows` that account for it."""

    key = "samples"
    indices: list[int] = field(default_factory=list)
    rows: int = 0
    of: int = 0
    unusual: str | None = None  # "target", or an input's name, where theirs is far larger than the others'.
    size: float = 0.0
    usual_size: float = 0.0
    source: Source | None = None
