"""Compares the rows of evaluations with training's. Any adapter's probe can call it, with NumPy arrays."""

import zlib
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from traindbg.conditions.diagnoses.data_evidence import EvaluatedRows, InputSpread

MAX_TRAINED_ROWS = 50_000
_LATEST_ROWS = 512
_MAX_NAMED_SAMPLES, _MAX_COMPARED = 32, 1024
_FEWEST_FEATURES = 4  # Grids of coordinates share points by design.


@dataclass
class EvaluationBatches:
    """The hashes of one evaluation's rows, and a sample of their values."""

    hashes: list[list[int]] = field(default_factory=list)
    indices: list[list[Any] | None] = field(default_factory=list)  # In its dataset.
    samples: list[NDArray[Any]] = field(default_factory=list)
    total: int = 0  # Its rows, also those that were not hashed.


def compare_with_earlier(evaluation: EvaluationBatches, earlier: dict[object, int], fact: EvaluatedRows) -> None:
    """Counts the samples whose values have changed, and keeps their hashes in `earlier` for the next time."""
    for batch, indices, sample in zip(evaluation.hashes, evaluation.indices, evaluation.samples, strict=False):
        if indices is None or len(indices) != len(batch) or sample.dtype.kind != "f":
            continue
        for index, content in zip(indices, batch, strict=True):
            key = repr(index), sample.shape[1]  # A row's padding depends on its batch.
            if key in earlier:
                fact.seen_before, fact.changed = fact.seen_before + 1, fact.changed + (earlier[key] != content)
            elif len(earlier) < _MAX_COMPARED:
                earlier[key] = content


class TrainedRows:
    """The hashes of the first rows that a model was trained on, and how much of its data they seem to be."""

    def __init__(self) -> None:
        self._hashes: set[int] = set()
        self._latest: deque[bool] = deque(maxlen=_LATEST_ROWS)  # Whether each was known already.

    def add(self, hashes: list[int]) -> None:
        self._latest.extend(map(self._hashes.__contains__, hashes))
        if len(self._hashes) < MAX_TRAINED_ROWS:
            self._hashes.update(hashes[:MAX_TRAINED_ROWS])

    def compare(self, evaluation: EvaluationBatches, fact: EvaluatedRows) -> EvaluatedRows:
        """Fills in the fact's counts."""
        known, rows = self._hashes, [each for batch in evaluation.hashes for each in batch]
        distinct = set(rows)
        # A job that has just begun its second epoch knows all rows, though the ones before were new.
        latest = list(self._latest)
        fact.coverage = max(float(np.mean(latest[-count:] or [False])) for count in (_LATEST_ROWS // 8, _LATEST_ROWS))
        fact.value, fact.content = len(rows), zlib.crc32(repr(sorted(distinct)).encode())
        for batch, indices in zip(evaluation.hashes, evaluation.indices, strict=True):
            hits = [position for position, each in enumerate(batch) if each in known]
            fact.trained += len(hits)
            fact.batches_hit += bool(hits)
            fact.batches_mixed += 0 < len(hits) < len(batch)
            if indices is not None and len(indices) == len(batch) and len(fact.samples) < _MAX_NAMED_SAMPLES:
                named = [int(indices[hit]) for hit in hits if isinstance(indices[hit], int | np.integer)]
                fact.samples = [*fact.samples, *named][:_MAX_NAMED_SAMPLES]
        shared = len(distinct & known)
        fact.share_of_training = shared * max(evaluation.total / len(rows), 1) / max(len(known), 1)
        fact.twins = len(rows) - len(distinct)
        fact.twins_by_chance = fact.trained * len(rows) / (2 * max(len(known), 1))
        sample = np.sort(evaluation.samples[0], axis=1)
        fact.variety = float(np.mean((sample[:, 1:] != sample[:, :-1]).sum(axis=1) + 1))
        is_varied = len(np.unique(sample)) > min(sample.size / 8, 200) and fact.variety >= _FEWEST_FEATURES
        fact.is_continuous = bool(sample.dtype.kind == "f" and is_varied)
        return fact


def spread_of(samples: list[NDArray[Any]], channels: NDArray[Any] | None, fact: InputSpread) -> InputSpread | None:
    """Fills in the fact. Medians over the rows keep one wild sample from counting. `channels` is each column's."""
    rows = np.concatenate([each for each in samples if each.shape[1] == samples[0].shape[1]]).astype(np.float64)
    if not np.isfinite(rows).all():
        return None
    fact.value, fact.centre = len(rows), _middle(rows.mean(axis=1))
    fact.spread = _middle(np.abs(rows - fact.centre).mean(axis=1))
    fact.negative = np.count_nonzero(rows < 0) / rows.size
    if channels is not None:
        fact.channels = [float(rows[:, channels == each].mean()) for each in range(3)]
    return fact


def _middle(values: NDArray[Any]) -> float:
    return float(np.sort(values)[len(values) // 2])
