"""What a job prints about itself on stderr."""

from __future__ import annotations

import sys

from traindbg.records import Finding, RunState
from traindbg.store.writer import RunWriter


def print_job_end(writer: RunWriter, state: RunState) -> None:
    for finding in writer.findings:
        print_alert(finding)
    for gap in writer.gaps:
        print(gap, file=sys.__stderr__)
    print(f"traindbg: {state} after {writer.steps} steps.\n  {writer.folder}", file=sys.__stderr__)


def print_alert(finding: Finding) -> None:
    print(f"traindbg: {finding.severity}: {finding.message}", file=sys.__stderr__)
