"""The JSON that the routes give, as far as the pages use it.

The pages' TypeScript types are generated from these, and the tests hold every answer to them. In a `TypedDict`, `float`
is a finite number. In a record such as `Finding`, it is a `Float`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from typing_extensions import NotRequired

from traindbg.compare import results
from traindbg.conditions.condition import Target
from traindbg.core import records
from traindbg.core.records import Check, Cost, Gap, Role, RunState, Severity, Source, Stack
from traindbg.endpoints.registry import EndpointState
from traindbg.report.series.measures import Measure
from traindbg.session.states import Metadata, State
from traindbg.store.lineage import Checkpoint, Git

Float = float | Literal["nan", "inf", "-inf"]  # JSON has no number for these.


# One run.


@dataclass(frozen=True, kw_only=True)
class Finding(records.Finding):
    id: str  # The same for each of `ranks`, and while a running job finds more.
    ranks: list[int]  # All that found it. The values are those of `rank`.
    whereabouts: str  # Such as "step 12, forward pass, in head of Net".
    explain: str | None  # The command that shows its kind's entry in the reference.


class TrialOutline(TypedDict):
    trial: int
    label: str | None  # What the sweeping library calls it.
    state: RunState | Literal["pruned"]
    first_step: int
    steps: int
    findings: list[str]  # The kinds of its warnings and errors.


class TrialChoice(TrialOutline):
    settings: dict[str, Any]  # A few that set it apart.


class Overview(TypedDict):
    trials: list[TrialChoice]  # Empty unless the job trained several models in turn.
    name: str
    state: RunState
    steps: int
    ranks: list[int]
    command: str
    findings: list[Finding]  # The likeliest root cause is first.
    checks: list[Check]
    experiments: list[str]  # In an audit, the kinds that only it checks.
    cost: Cost | None  # Of the rank. A short run has none.
    gaps: list[Gap]


class RankPace(TypedDict):
    rank: int
    seconds: list[float]  # Of its mean step, for each phase.


class WindowPace(TypedDict):
    step: int
    seconds: list[float]  # Of a typical step among the ten from there on.


class PaceDocument(TypedDict):
    phases: list[str]
    ranks: list[RankPace]
    total: int  # Of the ranks, shown or not.
    windows: list[WindowPace]


class GraphDocument(TypedDict):
    """A node is its model, name, kind, op, parent, inputs and stack. Numbers are positions in the lists."""

    nodes: list[tuple[str | None, str, str, str | None, int | None, list[int], list[int]]]
    sources: list[Source]
    tied: list[tuple[str | None, str, str]]  # A model, a weight, and the name that its rows have.
    skipped: list[str]


class GridDocument(TypedDict):
    """Rows by columns of steps. Each cell has the least and the greatest of its values, so spikes survive."""

    start: int
    stop: int
    width: int  # Steps in a column.
    unread: float  # The share of the run that there was no time to read. Asking again reads on.
    skipped: list[str]
    labels: list[tuple[str | None, str]]  # Each row's model and name.
    steps: list[int]  # Where each column starts. Those in which nothing was recorded are left out.
    dtype: Literal["float32", "float64"]
    low: str  # An array in base64, like the next two.
    high: str
    marks: str


class HeatMapDocument(GridDocument):
    measure: Measure
    is_bound: bool
    flags: list[str | None]  # For each row, what a finding says of it.


class ScalarsDocument(GridDocument):
    last: dict[str, Float]


# Tensors.


class Statistics(TypedDict):
    """Another tool's dump may lack any of them. Those from `min` to `rms` cover the finite values."""

    count: float | None
    nan: float | None
    pos_inf: float | None
    neg_inf: float | None
    zeros: float | None
    min: Float | None
    max: Float | None
    mean: Float | None
    abs_mean: Float | None
    rms: Float | None
    holds: NotRequired[str]  # Such as "nan", where a dump tells of non-finite values without counting them.


class Bins(TypedDict):
    edges: list[float]
    counts: list[float]


class Listed(Statistics):
    model: str | None
    name: str
    call: int
    module: str | None
    role: Role | None
    dtype: str | None
    shape: list[int] | None
    is_dumped: bool
    histogram: NotRequired[Bins]  # Where a summary file recorded one.


class StepDocument(TypedDict):
    step: int
    tensors: list[Listed]  # In execution order.
    recorded: tuple[int, int] | None  # The first and the last step that has any.
    nearest: int | None  # The step with statistics that is nearest to this one.
    dumped_steps: list[int]


class KeptAxis(TypedDict):
    axis: int
    start: int
    step: int


class Spot(TypedDict):
    index: list[int]
    value: float | str  # A complex number is text too.


class NonFinite(TypedDict):
    count: int
    first: list[Spot]


class TensorChange(TypedDict):
    threshold: Float
    changed: int
    largest: Float
    largest_at: list[int] | None
    values: Any
    previous_values: Any


class TensorDocument(TypedDict):
    """All but `dtype` and `shape` describes the slice."""

    dtype: str
    shape: list[int]
    slice: str | None
    sliced_shape: list[int]
    axes: list[KeptAxis]
    statistics: Statistics
    histogram: Bins
    non_finite: NonFinite | None
    values: Any  # Nested lists, or null for more than `max_values`.
    max_values: int
    previous_step: int | None
    other_steps: NotRequired[list[int]]  # All that a dump can be compared with.
    change: TensorChange | None
    notes: NotRequired[list[str]]  # A paused job's remarks on it.


class Picture(TypedDict):
    width: int
    pixels: str  # RGBA in base64. They are clear where a value is not finite.


class SamplePart(TypedDict):
    """One sample's row of a saved tensor."""

    model: str
    name: str
    dtype: str
    shape: list[int]
    slice: str  # Of the saved tensor: the row, cut to two axes.
    statistics: Statistics
    first: int  # The position of `values` in the flattened row.
    values: list[float | bool | str]
    picture: Picture | None


class SampleDocument(TypedDict):
    parts: list[SamplePart]
    total: int


# Watches.


class Parameter(TypedDict):
    name: str
    default: float | bool | None  # A bool makes it a switch.
    valid: str  # The values that it takes, in words.
    is_check: bool  # Whether it is a limit. Any other only feeds a statistic.
    required: list[str]


class Condition(TypedDict):
    id: str
    target: Target
    summary: str
    needs_chip: bool
    parameters: list[Parameter]


class Recommendation(TypedDict):
    condition: str
    values: dict[str, float]
    activation: str | None


class Catalogue(TypedDict):
    conditions: list[Condition]
    recommended: list[Recommendation]
    problems: list[str]  # Why a package's condition could not be loaded.


class Score(TypedDict):
    hits: int
    first_step: int | None
    last_step: int | None


class Hit(TypedDict):
    condition: str
    watch: str
    step: int
    model: str | None
    tensor: str
    call: int
    values: dict[str, Float | None]  # By limit, the statistic that it was held against.
    limits: NotRequired[dict[str, Float]]  # As they were at the hit.
    crossed: list[str]


class HitPage(TypedDict):
    hits: list[Hit]
    total: int
    notes: NotRequired[list[str]]
    not_kept: NotRequired[int]  # How many a live job had no room for.


class CheckPage(HitPage):
    score: Score


# A live job.


class TextScore(Score):
    text: str


class JobWatch(Score):
    id: int
    text: str
    globs: list[str]
    by_text: NotRequired[list[TextScore]]  # An edited watch has had several. A job of an older version does not tell.


class WatchesReply(TypedDict):
    conditions: list[Condition]  # Those that the script has registered.
    unmatched: NotRequired[dict[str, str]]  # By a watch's text, which of its globs match nothing so far.


class OrderReply(TypedDict):
    ticket: NotRequired[str]  # While the job has yet to carry it out or refuse it.
    notes: NotRequired[list[str]]


class StacksReply(TypedDict):
    stacks: list[Stack]
    silent: list[int]  # The ranks that gave none.


class Module(TypedDict):
    model: str
    name: str
    is_leaf: bool


class ModulesReply(TypedDict):
    modules: list[Module]


class HeldTensor(TypedDict):
    model: str | None
    name: str
    step: int
    calls: int
    dtype: str
    shape: list[int]


class TensorsReply(TypedDict):
    tensors: list[HeldTensor]


class _Event(TypedDict):
    pos: int
    time: float


class StateEvent(_Event):
    kind: Literal["state"]
    state: State
    step: int
    place: str | None


class HitEvent(_Event):
    kind: Literal["hit"]
    id: int
    count: int
    first: Hit


class BriefFinding(TypedDict):
    kind: str
    severity: Severity
    step: int
    message: str


class FindingEvent(_Event):
    kind: Literal["finding"]
    finding: BriefFinding


class WatchesEvent(_Event):
    kind: Literal["watches"]
    watches: list[JobWatch]


class DumpSettings(TypedDict):
    enabled: bool


class DumpEvent(_Event):
    kind: Literal["dump"]
    dump: DumpSettings


class NoticeEvent(_Event):
    kind: Literal["notice"]
    message: str


JobEvent = StateEvent | HitEvent | FindingEvent | WatchesEvent | DumpEvent | NoticeEvent


class JobStatus(TypedDict):
    """With the events since the last message."""

    metadata: Metadata
    endpoints: list[EndpointState]
    watches: list[JobWatch]
    events: list[JobEvent]
    pos: int
    missed: int


class Refusal(TypedDict):
    error: str


# The runs.


class Parent(TypedDict):
    path: str
    checkpoint: str
    step: int | None


class Entry(TypedDict):
    path: str
    state: RunState | Literal["damaged"]
    problems: list[str]
    started: float | None
    updated: float | None
    command: list[str]
    hyperparameters: dict[str, Any]
    metrics: dict[str, Any]
    user_defined: dict[str, Any]
    arguments: dict[str, Any]
    seed: int | None
    git: Git | None
    checkpoints: list[Checkpoint]
    parents: list[Parent]
    dataset_graph: dict[str, Any] | None
    eval_dataset_graph: dict[str, Any] | None
    dataset_mark: str
    trials: list[TrialOutline]  # Each also has its own settings and metrics.
    tags: list[str]
    remark: str


class RunFields(TypedDict):
    """A run or a trial. It also has its other fields, by the names that filters use."""

    path: str
    trial: NotRequired[int]


class Listing(TypedDict):
    runs: list[Entry]  # One page.
    rows: list[RunFields]  # A sweep has one for each of its trials.
    count: int  # Of the rows that pass the filters.
    paths: list[str]  # Of those, on all pages.
    total: int  # Of runs.
    trials: int  # Of all runs.
    trials_passed: int
    updated: float  # When any run last wrote.
    columns: list[str]
    differing: list[str]


class Plot(TypedDict):
    settings: list[str]
    results: list[str]
    rows: list[RunFields]
    brushed: list[RunFields]


class Effect(TypedDict):
    name: str
    importance: float | None
    correlation: float | None
    chance: float | None
    reason: str | None
    same_as: list[str]


class Importance(TypedDict):
    runs: int
    parameters: list[Effect]
    notes: list[str]


class Lineage(Entry):
    is_foreign: bool
    packages: dict[str, str]
    hardware: dict[str, Any]
    sources: dict[str, str]
    source_texts: dict[str, str]
    diff: str | None


# Two runs.


@dataclass(frozen=True, kw_only=True)
class Difference(results.Place):
    kind: results.Kind
    message: str
    causes: list[str]
    source: Source | None


class PairSide(TypedDict):
    stats: Statistics


@dataclass(frozen=True, kw_only=True)
class Pair(results.Place):
    a: PairSide
    b: PairSide
    error: float
    tolerance: float
    is_origin: bool
    verdict: results.Verdict
    reasons: list[str]
    metrics: results.Metrics | None


class Pairs(TypedDict):
    step: int
    total: int
    tensors: list[Pair]


class Diff(TypedDict):
    steps_compared: int
    first_difference: Difference | None
    first_inexact: results.Place | None
    differing: Pairs | None
    dumped: Pairs | None
    only_in_a: list[str]
    only_in_b: list[str]
    notes: list[str]
    starts: tuple[int, int]  # The number here of each run's own step 0.
