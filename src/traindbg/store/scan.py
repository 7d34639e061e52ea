"""Reads rows from the files of a table."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from traindbg.store import arrays
from traindbg.store.part import Segment
from traindbg.store.schemas import plain_schema


def read_segment(
    path: Path,
    segment: Segment,
    table: str,
    *,
    steps: range | None = None,
    names: Collection[str] | None = None,
    columns: list[str] | None = None,
) -> pa.Table:
    """The chosen rows of one file. Raises `OSError` or `ValueError` if it is damaged."""
    import pyarrow.compute as pc  # Slow to import, and `report` and `check` do without it.

    schema = _chosen_schema(table, columns)
    try:
        with _open_file(path, segment) as read:
            rows = read(list(dict.fromkeys([*schema.names, "step", "name"])))
        if steps is not None:
            start, stop = arrays.numbers(np.array([steps.start, steps.stop], np.int64))
            rows = rows.filter(pc.and_(pc.greater_equal(rows["step"], start), pc.less(rows["step"], stop)))
        if names is not None:
            rows = rows.filter(pc.is_in(rows["name"], arrays.strings(names)))
        return rows.select(schema.names).cast(schema)
    except (pa.ArrowException, KeyError) as error:
        raise ValueError(str(error)) from error


def read_few(
    path: Path, segment: Segment, *, steps: range, names: Collection[str], columns: list[str]
) -> list[tuple[Any, ...]]:
    """Like `read_segment`, as Python's own values."""
    with open_columns(path, segment) as column:
        step = arrays.read_numbers(column("step"), np.int64, 0)
        words, codes = arrays.read_codes(column("name"))
        chosen = np.array([word in names for word in words])[codes] & (step >= steps.start) & (step < steps.stop)
        return [tuple(column(name)[row].as_py() for name in columns) for row in np.flatnonzero(chosen).tolist()]


def concatenate(pieces: list[pa.Table], table: str, columns: list[str] | None = None) -> pa.Table:
    return pa.concat_tables(pieces) if pieces else pa.Table.from_batches([], _chosen_schema(table, columns))


def _chosen_schema(table: str, columns: list[str] | None) -> pa.Schema:
    schema = plain_schema(table)
    return schema if columns is None else pa.schema([schema.field(name) for name in columns])


@contextmanager
def open_columns(path: Path, segment: Segment) -> Iterator[Callable[[str], pa.Array]]:
    """Reads a file's columns one by one, with text still dictionary-encoded. Raises as `read_segment` does."""
    try:
        with _open_file(path, segment) as read:

            @cache
            def column(name: str) -> pa.Array:
                chunks = read([name]).column(0)
                return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()

            yield column
    except pa.ArrowException as error:
        raise ValueError(str(error)) from error


@contextmanager
def _open_file(path: Path, segment: Segment) -> Iterator[Callable[[list[str]], pa.Table]]:
    with pa.OSFile(os.fsencode(path)) as file:
        if file.size() < segment.size:
            raise ValueError("The file is shorter than it was written.")
        if path.suffix == ".parquet":
            parquet = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
            yield partial(parquet.read, use_threads=False)
            return
        committed = file.read_buffer(segment.size)
    stream = pa.ipc.open_stream(committed, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()

    def read(columns: list[str]) -> pa.Table:
        rows = stream.select(columns)
        rows.validate(full=True)  # A stream has no checksums, and a wrong offset would crash whoever follows it.
        return rows

    yield read
