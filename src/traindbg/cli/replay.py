"""`traindbg replay`: a fault's op, run again on its saved inputs."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from traindbg.cli.arguments import add_json, add_run
from traindbg.cli.output import print_json, print_lines
from traindbg.core.errors import TraindbgError, require_torch

if TYPE_CHECKING:
    from traindbg.adapters.torch.replay.saved.retrial import Retrial
    from traindbg.core.records import Finding
    from traindbg.findings.run import Run


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "replay",
        help="run a fault's op again, without the job's code",
        description="Run the guilty op again on its saved inputs. It needs neither the job's code nor its machine.",
    )
    add_run(parser)
    parser.add_argument("--float64", action="store_true", help="tell a precision fault from a domain fault")
    parser.add_argument("--script", type=Path, metavar="FILE", help="write a stand-alone script, and its tensors")
    parser.add_argument("--step", type=int, metavar="N", help="choose among several faults; default: the root cause")
    parser.add_argument("--rank", type=int, metavar="N", help="likewise")
    add_json(parser)
    parser.set_defaults(handler=replay)


def replay(args: argparse.Namespace) -> int:
    from traindbg.formats.opening import open_folder

    run = open_folder(args.run)
    retrial = _retry(run, _chosen_fault(run, step=args.step, rank=args.rank), float64=args.float64, script=args.script)
    if args.json:
        print_json(retrial.document())
    else:
        print_lines(partial(retrial.lines, run.path))
    return 0


def _chosen_fault(run: Run, *, step: int | None, rank: int | None) -> Finding:
    from traindbg.report.summary import root_cause_first

    faults = root_cause_first(finding for finding in run.findings if finding.kind == "non_finite")
    if not faults:
        damage = "".join(f" {problem}." for problem in run.damaged.values())
        raise TraindbgError(f"{run.path} has no NaN or Inf fault, so there is no op to replay.{damage}")
    chosen = [fault for fault in faults if step in (None, fault.step) and rank in (None, fault.rank)]
    if not chosen:
        places = "; ".join(dict.fromkeys(f"step {fault.step}, rank {fault.rank}" for fault in faults[:6]))
        raise TraindbgError(f"No fault is at that step and rank. There are faults at {places}.")
    return chosen[0]


def _retry(run: Run, finding: Finding, *, float64: bool, script: Path | None) -> Retrial:
    if "op" in finding.saved:
        require_torch("Replaying an op")
        from traindbg.adapters.torch.replay.saved.saved_op import retry_saved_op

        retrial = retry_saved_op(run, finding, float64=float64, script=script)
    else:
        from traindbg.adapters.torch.replay.saved.retrial import Retrial

        retrial = Retrial(finding, explanation=[_why_nothing_was_saved(finding)], inputs=finding.operands)
    if script is not None and retrial.script is None:
        raise TraindbgError(f"There is no script to write. {retrial.explanation[0]}")
    return retrial


def _why_nothing_was_saved(finding: Finding) -> str:
    if finding.phase == "input":
        batch = " `traindbg tensor` shows where it sits in the saved batch." * ("batch" in finding.saved)
        return f"No op made this value: it was in the data already.{batch}"
    if finding.phase == "optimizer":
        return "The update made this value from finite gradients. It is no single op, and is not saved for a replay."
    if finding.node is not None:
        return "This dump comes from another tool, whose ops torch cannot run. `traindbg tensor` shows their tensors."
    if finding.op is None:
        return "The guilty op is unknown, so none was saved."
    return "No op was saved: a weight or a buffer may have held the value already, or the job is MindSpore's."
