"""A part's dumps: the index that lists them, and their tensors as memory maps. NumPy is loaded only for a tensor."""

from __future__ import annotations

import json
import math
import mmap
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from traindbg.errors import TraindbgError
from traindbg.records import Dumped
from traindbg.store.files import reason_of, regular_file, whole_file
from traindbg.store.part import PART_NAME

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

INDEX_FILE = "dumps.jsonl"
DUMPS_FOLDER = "dumps"
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

# A tensor of any other dtype is stored as its bytes, and the index gives its dtype and shape.
SAFETENSORS_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "int16": "I16",
    "uint32": "U32",
    "int32": "I32",
    "uint64": "U64",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_DTYPES = {code: name for name, code in SAFETENSORS_CODES.items()} | {
    "C64": "complex64",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_KNOWN_DTYPES = {*_DTYPES.values(), "complex128"}


def append_to_index(part: Path, entries: Iterable[Dumped]) -> None:
    """List tensors whose files are complete, in execution order. `file` is relative to the run folder, or absolute."""
    with open(part / INDEX_FILE, "ab") as index:
        index.write(_lines(entries))


def replace_index(part: Path, entries: Iterable[Dumped]) -> None:
    with whole_file(part / INDEX_FILE) as temporary:
        temporary.write_bytes(_lines(entries))


def _lines(entries: Iterable[Dumped]) -> bytes:
    # The step comes first, so that a reader can pass over a line without parsing it.
    lines = (
        json.dumps([step, file, [[each.model, each.name, each.call, each.dtype, each.shape, each.key] for each in run]])
        for (step, file), run in groupby(entries, attrgetter("step", "file"))
    )
    return "".join(f"{line}\n" for line in lines).encode()


def read_index(
    part: Path, rank: int, steps: range | None, note_damage: Callable[[Path, Exception], None]
) -> list[Dumped]:
    """A part's entries as they were appended. A last line that is unfinished is still being written, or was killed."""
    path = part / INDEX_FILE
    try:
        regular_file(path)
        lines = path.read_bytes().split(b"\n")[:-1]
    except (OSError, ValueError) as error:
        if not isinstance(error, FileNotFoundError):
            note_damage(path, error)
        return []
    entries: list[Dumped] = []
    for line in lines:
        try:
            step = int(line[1 : line.index(b",")])
            if steps is None or step in steps:
                _, file, tensors = json.loads(line)
                entries += [_entry(step, rank, file, *fields) for fields in tensors]
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            note_damage(path, error)
    return entries


def _entry(
    step: int, rank: int, file: Any, model: Any, name: Any, call: Any, dtype: Any, shape: Any, key: Any
) -> Dumped:
    model = None if model is None else str(model)
    return Dumped(step, rank, model, str(name), int(call), str(dtype), tuple(map(int, shape)), str(file), str(key))


def load_dumped(folder: Path, dumped: Dumped) -> NDArray[Any]:
    """A tensor of the run in `folder`, checked against what the index says of it."""
    path = _locate(folder, dumped.file)
    array = map_tensor(path, dumped.key)
    if dumped.dtype not in _KNOWN_DTYPES:
        raise TraindbgError(f"NumPy has no type for {dumped.name}, a {dumped.dtype} tensor. Its bytes are in {path}.")
    dtype = _numpy_dtype(dumped.dtype)
    if dumped.dtype not in SAFETENSORS_CODES and array.nbytes == math.prod(dumped.shape) * dtype.itemsize:
        array = array.reshape(-1).view(dtype).reshape([abs(size) for size in dumped.shape])
    if (array.dtype, array.shape) != (dtype, dumped.shape):
        raise TraindbgError(f"{path} is damaged: its {dumped.name} is not of the dtype and shape that were dumped.")
    return array


def _locate(folder: Path, file: str) -> Path:
    """A run may name only its own files: those inside it, and those in a folder named after one of its parts."""
    try:
        path = (folder / file).resolve()
        if path.is_relative_to(folder.resolve()):
            return path
        part = folder / path.parent.name
        if PART_NAME.fullmatch(part.name) and part.is_dir():
            brought_along = part / DUMPS_FOLDER / path.name
            return brought_along if not path.exists() and brought_along.exists() else path
    except (OSError, ValueError, RuntimeError):  # A null byte, or a loop of links.
        pass
    raise TraindbgError(f"{folder} lists the dump {file!r}, which is not one of its own files.")


def map_tensor(path: Path, key: str) -> NDArray[Any]:
    """One tensor of any safetensors file, read-only. Only the pages that are used are read."""
    import numpy as np

    try:
        status = regular_file(path)
        data, header, start = _open(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns))
        if key not in header:
            raise TraindbgError(f"{path} holds no tensor {key!r}.")
        code, shape, (begin, end) = (header[key][field] for field in ("dtype", "shape", "data_offsets"))
        if code not in _DTYPES:
            raise TraindbgError(f"NumPy has no type for {key!r} in {path}, which is of the dtype {code!r}.")
        dtype, count = _numpy_dtype(_DTYPES[code]), math.prod(map(int, shape))
        if min([begin, *shape]) < 0 or end - begin != count * dtype.itemsize:
            raise ValueError("The offsets do not fit the shape.")
        return np.frombuffer(data, dtype, count, start + begin).reshape(shape)
    except OSError as error:
        raise TraindbgError(f"Cannot read {path}: {reason_of(error)}.") from error
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise TraindbgError(f"{path} is cut short or damaged.") from error


@lru_cache(maxsize=8)  # A file can hold thousands of tensors, which then share one descriptor and one parse.
def _open(path: Path, version: object) -> tuple[mmap.mmap, Any, int]:
    with open(path, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    length = int.from_bytes(data[:8], "little")
    if length > min(MAX_HEADER_BYTES, len(data) - 8):
        raise ValueError("The header is too long.")
    return data, json.loads(data[8 : 8 + length]), 8 + length


def _numpy_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        if not hasattr(ml_dtypes, name):
            raise TraindbgError(f"Reading a {name} tensor needs a newer ml_dtypes.")
    return np.dtype(name)  # Importing ml_dtypes has made its names known.
