"""Names the sample that a loader is reading or has failed on, in the job itself or in a worker."""

import json
import os
import re
import signal
import sys
import time
from collections import Counter, UserDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from numbers import Integral, Number
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, get_worker_info

from traindbg.adapters.torch import internals
from traindbg.core import words
from traindbg.core.patching import Patch, Patches, after
from traindbg.core.records import Finding, Stack
from traindbg.findings.endings import died_of
from traindbg.runtime.forking import CAN_FORK, run_in_fork
from traindbg.runtime.frames import variables_of
from traindbg.runtime.health import native_dumps
from traindbg.runtime.health.endings import crash_of, write_ending
from traindbg.runtime.health.stacks import Visit, stack_of, visits_in, visits_of
from traindbg.runtime.health.workers import answer_for_this_worker
from traindbg.store.documents import from_document, to_document
from traindbg.store.stack_dumps import read_ending
from traindbg.store.vitals import Ending, process_file

WORKERS = "the account of loader workers"
_ACCOUNT = "traindbg_finding"  # An attribute of the wrapper in which a worker sends its exception to the job.
_TORCHS_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE)
_WORKER_DIED = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")
_MOST_FIELDS = 256
REREAD_SECONDS = 20.0


def _fetch_among(visits: list[Visit]) -> int | None:
    return next((number for number, each in enumerate(visits) if each.is_in(internals.FETCHER_FILE, "fetch")), None)


def sample_being_read(visits: list[Visit]) -> list[int]:
    """Its index as the sampler gave it, if the thread is within the dataset."""
    if (position := _fetch_among(visits)) is None:
        return []
    dataset, indices, loaded = internals.fetch_in_progress(variables_of(visits[position].frame))
    if not indices or not all(isinstance(each, Integral) for each in indices):
        return []
    if len(indices) == 1:
        return [int(indices[0])]
    for visit in visits[position + 1 :] if loaded is None else ():
        code = visit.site.code
        if code.co_name == "<listcomp>" and "torch/utils/data/" in code.co_filename:
            index = variables_of(visit.frame).get("idx")
            if not isinstance(dataset, Subset) or not isinstance(dataset.dataset, Subset):
                return [int(index)] if index is not None and index in indices else []
        elif code.co_name == "__getitem__" and code.co_argcount > 1:  # From Python 3.12 a comprehension has no frame.
            index = variables_of(visit.frame).get(code.co_varnames[1])
            wholes = whole_indices(dataset, indices)
            return [int(indices[wholes.index(index)])] if isinstance(index, Integral) and index in wholes else []
    return []


def whole_indices(dataset: Any, indices: list[Any]) -> list[Any]:
    while isinstance(dataset, Subset):
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    return indices


def subset_notes(dataset: Any, samples: list[int]) -> list[str]:
    if not (samples and isinstance(dataset, Subset)):
        return []
    return [
        f"The loader reads a Subset. In the whole dataset, that is {words.listed(whole_indices(dataset, samples), 12)}."
    ]


def _explain_fetch(finding: Finding, visits: list[Visit]) -> tuple[Finding, list[int]] | None:
    """For an error of the dataset or of the collate function, in the process that ran them. Also its indices."""
    if (position := _fetch_among(visits)) is None:
        return None
    _, asked, loaded = internals.fetch_in_progress(variables_of(visits[position].frame))
    indices = [int(each) for each in asked] if asked and all(isinstance(each, Integral) for each in asked) else []
    finding = replace(finding, phase="input", samples=sample_being_read(visits))
    if not finding.samples and type(loaded) is list and (odd := odd_ones_out(loaded)) is not None:
        rows, difference = odd
        samples = sorted({indices[row] for row in rows}) if len(indices) == len(loaded) else []
        who = f"sample {words.listed(samples, 4)}" if samples else f"row {words.listed(rows, 4)} of the batch"
        advice = "Give the samples one form in the dataset, or in a collate function."
        finding = replace(finding, samples=samples, notes=[f"In {who}, {difference}."], advice=advice)
    return finding, indices


def odd_ones_out(samples: list[Any]) -> tuple[list[int], str] | None:
    """The few rows that differ from the rest in the coarsest way, and how."""
    forms = [dict(fields_of(sample)) for sample in samples]
    paths = list(dict.fromkeys(path for form in forms for path in form))
    for detail in range(3):
        for path in paths:
            seen = [form.get(path, ("missing", "", ""))[: detail + 1] for form in forms]
            usual, count = Counter(seen).most_common(1)[0]
            if len(seen) > count > len(seen) / 2 and len(seen) - count <= max(1, len(seen) // 4):
                rows = [row for row, each in enumerate(seen) if each != usual]
                ours, theirs = (
                    " ".join(filter(None, forms[row].get(path, ["missing"]))) for row in (rows[0], seen.index(usual))
                )
                return (
                    rows,
                    f"{f'sample{path}' if path else 'the sample'} is {ours}, where the other {count} have {theirs}",
                )
    return None


def fields_of(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, tuple[str, str, str]]]:
    """Each field with its type, its shape and its dtype."""
    value = vars(value).get("data") if isinstance(value, UserDict) else value
    kind = type(value)
    if isinstance(value, Tensor | np.ndarray):
        yield (
            path,
            (
                "a tensor" if isinstance(value, Tensor) else "an array",
                f"of shape {list(value.shape)}",
                f"({value.dtype})".replace("torch.", ""),
            ),
        )
    elif isinstance(value, Number):
        yield path, ("a number", "", "")
    elif isinstance(value, dict) and depth < 4:
        yield path, ("a dict", "", "")
        for key, each in list(dict.items(value))[:_MOST_FIELDS]:
            yield from fields_of(each, f"{path}[{key!r}]", depth + 1)
    elif isinstance(value, list | tuple):
        yield path, (f"a {kind.__name__}", f"of length {len(value)}", "")
        for number, each in enumerate(value[:8] if depth < 4 and (not depth or kind is not list) else ()):
            yield from fields_of(each, f"{path}[{number}]", depth + 1)
    else:
        yield path, ("None" if value is None else f"a {kind.__name__}", "", "")


def iterator_among(visits: list[Visit]) -> Any:
    """The loader's iterator that the thread is taking a batch from, or None."""
    frames = (each.frame for each in visits if each.is_in(internals.LOADER_FILE, "__next__"))
    return next((variables_of(frame).get("self") for frame in frames), None)


def explain_loading(finding: Finding, visits: list[Visit], run: Path) -> Finding | None:
    """For an error of a loader, or of its workers. The job is over."""
    iterator = iterator_among(visits)
    found = _explain_fetch(finding, visits) or _account_of_worker(finding, visits)
    if found is None:
        return _death_of_worker(finding, iterator, run)
    finding, indices = found
    dataset, collate, *_ = internals.loader_of(iterator) if iterator is not None else (None, None)
    if indices and not finding.samples and collate is not None and dataset is not None:

        def fails(index: int) -> bool:
            try:
                collate(dataset.__getitems__([index]) if hasattr(dataset, "__getitems__") else [dataset[index]])
            except Exception as error:
                return type(error).__name__ in (each.type for each in finding.traceback)
            return False

        guilty = sorted(index for index, failed in read_again(indices, fails).items() if failed)
        notes = [f"The batch was to be made from samples {words.listed(indices, 64)}."]
        finding = (
            replace(finding, samples=guilty) if 0 < len(guilty) < len(set(indices)) else replace(finding, notes=notes)
        )
    advice = finding.advice or "Mend or leave out that sample." * bool(finding.samples)
    return replace(finding, advice=advice, notes=finding.notes + subset_notes(dataset, finding.samples))


def read_again(indices: list[int], measure: Callable[[int], int]) -> dict[int, int]:
    """Measures each sample by its index, in a forked child. Empty if that fails."""

    def in_child() -> Iterator[bytes]:
        torch.set_num_threads(1)  # OpenMP's other threads were not forked, and it would wait for them.
        with suppress(Exception):
            yield json.dumps([(index, int(measure(index))) for index in indices]).encode()

    answer = run_in_fork(in_child, REREAD_SECONDS)[0] if CAN_FORK else None
    return dict(json.loads(answer)) if answer else {}


def _account_of_worker(finding: Finding, visits: list[Visit]) -> tuple[Finding, list[int]] | None:
    is_passed_on = bool(visits) and visits[-1].is_in("torch/_utils.py", "reraise")
    if not is_passed_on or not (account := getattr(variables_of(visits[-1].frame).get("self"), _ACCOUNT, None)):
        return None
    theirs, indices = json.loads(account)
    return _adopt(from_document(Finding, theirs), finding), indices


def _death_of_worker(finding: Finding, iterator: Any, run: Path) -> Finding | None:
    """The job may first notice it as a broken connection."""
    named = _WORKER_DIED.search(finding.message)
    for pid in [int(named[1])] if named else internals.worker_pids(iterator):
        if (ending := read_ending(process_file(run, "ended", os.uname().nodename, pid))) is not None:
            return _adopt(died_of(ending, "A loader worker"), finding)
    if named and any("signal: Killed" in each.message for each in finding.traceback):
        advice = "The system kills a worker when memory runs out, and each worker has its own copy of the dataset."
        return replace(finding, phase="input", message="A loader worker was killed by SIGKILL.", advice=advice)
    return replace(finding, phase="input") if named else None


def _adopt(theirs: Finding, own: Finding) -> Finding:
    """A worker knows neither its rank nor the step."""
    stacks = [replace(each, ranks=[own.rank], step=own.step) for each in theirs.stacks]
    place: dict[str, Any] = {"step": own.step, "rank": own.rank, "source": theirs.source or own.source}
    return replace(theirs, **place, phase="input", traceback=theirs.traceback + own.traceback, stacks=stacks)


def worker_patches(run: Path) -> list[Patch]:
    """They act only within a worker, and put no frame into what it raises."""

    def describe(visits: list[Visit]) -> Stack:
        worker = info.id if (info := get_worker_info()) else 0
        return replace(stack_of(visits, 0, 0), worker=worker, phase="input", samples=sample_being_read(visits))

    def begin(*_: object) -> None:
        pid = os.getpid()

        def describe_death(number: int) -> None:
            with suppress(BaseException):
                write_ending(run, Ending("died", time.time(), describe(visits_of(sys._getframe())), signal=number), pid)

        with suppress(Exception):
            answer_for_this_worker(describe)
        with suppress(Exception):
            if native_dumps.IS_SUPPORTED:
                native_dumps.native_dumps().catch_signals(run, describe_death, over=_TORCHS_SIGNALS)

    def add_account(_: object, wrapper: object, *__: object, **___: object) -> None:
        with suppress(Exception):
            if get_worker_info() is not None and (error := sys.exc_info()[1]) is not None:
                finding = crash_of(error, describe(visits := visits_in(error)))
                setattr(wrapper, _ACCOUNT, json.dumps(to_document(_explain_fetch(finding, visits) or (finding, []))))

    return [
        Patch(internals.WORKER_START, after(begin), WORKERS),
        Patch(internals.WORKER_ERROR, after(add_account), WORKERS),
    ]


def patch_this_worker(run: Path) -> None:
    """For a worker in a new interpreter, which has no watched job."""
    Patches(worker_patches(run), ExitStack(), lambda _: None).apply()
