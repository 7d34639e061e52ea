"""Two runs side by side."""

from __future__ import annotations

from fastapi import APIRouter, Response

from traindbg.server.exchange import ServedRoot, answer

router = APIRouter()


@router.get("/diff")
def diff(root: ServedRoot, a: str, b: str, exact: bool = False) -> Response:
    from traindbg.compare.diff import diff_runs
    from traindbg.compare.tolerance import EXACT, Tolerance

    found = diff_runs(root.open(a), root.open(b), EXACT if exact else Tolerance())
    return answer(found.document())


@router.get("/changes")
def changes(root: ServedRoot, a: str, b: str) -> Response:
    """Also of runs that have no tensor in common."""
    from traindbg.compare.changes import changes_between

    return answer(changes_between(root.open(a), root.open(b)))
