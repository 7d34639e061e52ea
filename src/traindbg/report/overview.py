"""What a run's page opens on."""

from __future__ import annotations

import shlex
from typing import Any

from traindbg.conditions.all_kinds import explain_command
from traindbg.conditions.audit_kinds import AUDIT_KINDS
from traindbg.core.records import Source
from traindbg.findings.run import Run
from traindbg.lineage.trials import trial_choices
from traindbg.report.audit_text import is_audited
from traindbg.report.checks import checks_of_run
from traindbg.report.finding_text import whereabouts
from traindbg.report.run_text import alike_across_ranks
from traindbg.store.documents import finding_document, to_document
from traindbg.store.graph import read_graph


def graph_document(run: Run, rank: int) -> dict[str, Any]:
    nodes = read_graph(run, rank)
    position = {(node.model, node.name): index for index, node in enumerate(nodes)}
    sources: dict[object, tuple[int, Source]] = {}

    def number(source: Source) -> int:
        return sources.setdefault((source.file, source.line, source.columns), (len(sources), source))[0]

    return {
        "nodes": [
            (
                node.model,
                node.name,
                node.kind,
                node.op,
                None if node.parent is None else position.get((node.model, node.parent)),
                [position[node.model, name] for name in node.inputs if (node.model, name) in position],
                list(map(number, node.stack)),
            )
            for node in nodes
        ],
        "sources": [to_document(source) for _, source in sources.values()],
        "tied": [(node.model, name, first) for node in nodes for name, first in node.tied.items()],
        "skipped": list(run.damaged.values()),
    }


def overview_document(run: Run, rank: int | None = None) -> dict[str, Any]:
    """A finding that several ranks share comes once, with the values of `rank`: by default the one at fault."""
    groups, findings = alike_across_ranks(run.findings), []
    if rank is None:
        rank = groups[0][0].rank if groups else min(run.ranks, default=0)
    for group in groups:
        ranks = [finding.rank for finding in group]
        own = next((finding for finding in group if finding.rank == rank), group[0])
        place = whereabouts(own, ranks if run.ranks != [0] else [])
        about = {"id": f"{ranks[0]}:{own.key}", "ranks": ranks, "whereabouts": place}
        findings.append(finding_document(own) | about | {"explain": explain_command(own.kind)})
    return {
        "name": run.path.absolute().name,
        "state": run.state,
        "steps": run.steps,
        "ranks": run.ranks,
        "command": shlex.join(run.command),
        "findings": findings,
        "checks": checks_of_run(run),
        "experiments": list(AUDIT_KINDS) if is_audited(run) else [],
        "cost": run.cost_of(rank),
        "gaps": run.gaps,
        "trials": trial_choices(run),
    }
