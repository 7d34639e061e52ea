"""The runs under the root."""

from __future__ import annotations

from contextlib import suppress

from fastapi import APIRouter, Response

from traindbg.errors import TraindbgError
from traindbg.formats.opening import is_run
from traindbg.server.exchange import ServedRoot, answer

router = APIRouter()


@router.get("/runs")
def runs(root: ServedRoot) -> Response:
    listed = []
    for folder in [root.path] if is_run(root.path) else filter(is_run, sorted(root.path.iterdir())):
        with suppress(TraindbgError):
            name = str(folder.relative_to(root.path))
            listed.append({"path": name, "state": root.open(name).state})
    return answer({"runs": listed})
