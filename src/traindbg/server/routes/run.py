"""One run: its state, findings and graph."""

from __future__ import annotations

from fastapi import APIRouter, Response

from traindbg.report.graph_view import graph_document
from traindbg.report.overview import overview_document
from traindbg.server.exchange import OpenRun, answer, plain_answer

router = APIRouter()


@router.get("/run")
def overview(run: OpenRun) -> Response:
    return answer(overview_document(run))


@router.get("/graph")
def graph(run: OpenRun, rank: int = 0) -> Response:
    return plain_answer(graph_document(run, rank))
