"""A dataset graph's mark, which depends on its content alone."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

from traindbg.store.lineage import PATH_PARAMETER, DatasetGraph

NO_GRAPH = "1"
# They say how a machine reads the data, and not which data.
_OF_THE_MACHINE = frozenset(
    "num_workers pin_memory rank process_index shard_id num_parallel_workers connector_queue_size".split()
)


def dataset_mark(graph: DatasetGraph | None) -> str:
    """A number, as text."""
    if not graph:
        return NO_GRAPH
    digest = hashlib.sha256(json.dumps(_portable("", graph), sort_keys=True).encode()).digest()
    return str(10**9 + int.from_bytes(digest[:8], "big") % (9 * 10**9))


def _portable(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _portable(key, item) for key, item in value.items() if key not in _OF_THE_MACHINE}
    if isinstance(value, list):
        return [_portable(name, item) for item in value]
    if isinstance(value, str) and (value.startswith(("/", "~/")) or re.search(PATH_PARAMETER, name)):
        return value.rstrip("/").rpartition("/")[2]
    return value
