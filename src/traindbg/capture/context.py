"""The parts that every hook works with."""

from __future__ import annotations

from dataclasses import dataclass, field

from traindbg.capture.clock import Clock
from traindbg.capture.faults.rescue import Rescue
from traindbg.capture.listeners import ModuleListeners
from traindbg.capture.models import Models
from traindbg.capture.optimizer_names import OptimizerNames
from traindbg.capture.ranks.crew import Crew
from traindbg.capture.scope import Scope
from traindbg.capture.sheet import Sheet
from traindbg.capture.tape import Tape
from traindbg.capture.weights import Weights
from traindbg.records import Options
from traindbg.store.writer import RunWriter

# The names under which a failure turns something off, and the report tells of it.
MODULE_STATISTICS = "module statistics"
TAPE = "the tape for replays"
GATE = "the check of gradients and weights"
PROBES = "the evidence for diagnoses"
RANKS = "the comparison and halting of ranks"
SAMPLES = "sample indices"


@dataclass(frozen=True)
class Context:
    options: Options
    writer: RunWriter
    scope: Scope
    sheet: Sheet
    clock: Clock
    models: Models
    tape: Tape
    rescue: Rescue
    weights: Weights
    optimizer_names: OptimizerNames
    crew: Crew = field(default_factory=Crew)
    modules: ModuleListeners = field(default_factory=ModuleListeners)
