"""One run: its state and findings."""

from __future__ import annotations

from fastapi import APIRouter, Response

from traindbg.report.overview import overview_document
from traindbg.server.exchange import OpenRun, answer

router = APIRouter()


@router.get("/run")
def overview(run: OpenRun) -> Response:
    return answer(overview_document(run))
