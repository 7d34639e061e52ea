"""How often each tensor was non-finite, too large for a narrow float, or clean."""

from __future__ import annotations

from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from traindbg.analysis.catalogue import Catalogue
from traindbg.analysis.choices import Numbers

_KEYS = ["rank", "model", "name"]
_COLUMNS = [*_KEYS, "step", "nan", "pos_inf", "neg_inf", "min", "max"]


def summarise(catalogue: Catalogue, *, steps: Numbers, ranks: Numbers, limit: float) -> pa.Table:
    pieces = catalogue.rows("stats", steps=steps, ranks=ranks, columns=_COLUMNS, narrow=partial(_counts, limit))
    return _totals(pa.concat_tables(pieces))


def _counts(limit: float, rows: pa.Table) -> pa.Table:
    nan, inf = pc.greater(rows["nan"], 0), pc.greater(pc.add(rows["pos_inf"], rows["neg_inf"]), 0)
    beyond = pc.or_(pc.greater(rows["max"], limit), pc.less(rows["min"], -limit)).fill_null(False)
    flags = {
        "rows": pc.is_valid(rows["step"]),
        "nan": nan,
        "inf": inf,
        "out_of_range": beyond,
        "clean": pc.invert(pc.or_(pc.or_(nan, inf), beyond)),
    }
    counts = {name: flag.cast(pa.int64()) for name, flag in flags.items()}
    return _totals(pa.table({key: rows[key] for key in _KEYS} | counts))


def _totals(counts: pa.Table) -> pa.Table:
    names = counts.column_names[len(_KEYS) :]
    sums = counts.group_by(_KEYS, use_threads=False).aggregate([(name, "sum") for name in names])
    return sums.select([*_KEYS, *(f"{name}_sum" for name in names)]).rename_columns(counts.column_names)
