"""The checklist of an audit, as text."""

from traindbg.conditions.audit_kinds import AUDIT_KINDS, NEEDS_AUDIT, NO_TRAINING, NOT_FOR_MINDSPORE
from traindbg.core.records import Check, Finding
from traindbg.findings.run import Run
from traindbg.report.checks import checks_of_run
from traindbg.report.finding_text import SEVERITY_STYLES
from traindbg.report.styled import Line, Screen
from traindbg.report.summary import root_cause_first

_OUTCOMES = {
    "passed": ("passed", "green"),
    "not_applicable": ("does not apply", "dim"),
    "not_run": ("could not run", "magenta"),
}
_UNAUDITED = (NEEDS_AUDIT, NO_TRAINING, NOT_FOR_MINDSPORE)
_WIDTH = max(len(label) for label, _ in _OUTCOMES.values()) + 2


def is_audited(run: Run) -> bool:
    return any(each.kind in AUDIT_KINDS and each.reason not in _UNAUDITED for each in run.stored_checks())


def why_not_audited(run: Run) -> str:
    is_mindspores = any(each.reason == NOT_FOR_MINDSPORE for each in run.stored_checks())
    return f"{NOT_FOR_MINDSPORE} `traindbg run` watches and diagnoses them." if is_mindspores else NO_TRAINING


def checklist_lines(run: Run, screen: Screen) -> list[Line]:
    """A line for each experiment, and then the observed kinds by their outcomes. Nothing unless it was an audit."""
    if not is_audited(run):
        return []
    checks = checks_of_run(run)
    worst = {finding.kind: finding for finding in reversed(root_cause_first(run.findings))}
    own = [each for each in checks if each.kind in AUDIT_KINDS] + [
        each for each in checks if each.kind not in AUDIT_KINDS and each.kind in worst
    ]
    width = max(len(each.kind) for each in own) + 2
    lines: list[Line] = []
    for check in own:
        lines += _rows(check, worst.get(check.kind), width, screen)
    for outcome, heading in (("passed", "Also passed"), ("not_run", "Not settled in so few steps")):
        if kinds := [each.kind for each in checks if each not in own and each.outcome == outcome]:
            lines += [[("  " + row, "dim")] for row in screen.wrap(f"{heading}: {', '.join(kinds)}.", 2)]
    return [*lines, []]


def _rows(check: Check, finding: Finding | None, width: int, screen: Screen) -> list[Line]:
    if finding is None:
        (label, style), text = _OUTCOMES.get(check.outcome, ("found", "")), check.reason or ""
    else:
        label = "remark" if finding.severity == "info" else "found"
        style, text = SEVERITY_STYLES[finding.severity], finding.message
    return screen.hang([(f"  {label:{_WIDTH}}", style), (f"{check.kind:{width}}", "bold")], text)
