"""A run's values over its steps."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from traindbg.errors import TraindbgError
from traindbg.report.series.charts import Charts, Measure
from traindbg.server.exchange import OpenRun, answer

router = APIRouter()
_READING_SECONDS = 0.35
Step = Annotated[int | None, Query(ge=0, le=1 << 53)]


def _charts(run: OpenRun, rank: int = 0, start: Step = None, stop: Step = None) -> Charts:
    if start is None and stop is None:
        return Charts(run, rank, None, _READING_SECONDS)
    if start is None or stop is None or start >= stop:
        raise TraindbgError("A range of steps needs a start, and a stop above it.")
    return Charts(run, rank, range(start, stop), _READING_SECONDS)


ChosenCharts = Annotated[Charts, Depends(_charts)]


@router.get("/heat-map")
def heat_map(charts: ChosenCharts, measure: Measure = "activation") -> Response:
    return answer(charts.heat_map(measure))


@router.get("/scalars")
def scalars(charts: ChosenCharts) -> Response:
    return answer(charts.scalars())


@router.get("/history")
def history(charts: ChosenCharts, name: str, model: str | None = None) -> Response:
    return answer(charts.history(model, name))
