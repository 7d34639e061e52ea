"""The records that an Ascend chip writes when an op overflows."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from traindbg.formats.ascend.file import OpFile
from traindbg.formats.folder import Malformed

_OLD_BYTES = 2048
_OLD_UNITS = ((0, 512), (128, 768), (256, 1040))  # Where the ids and the status of each are: DHA, L2 and AI Core.
_MAGIC = b"\x5a" * 4
_NEW_HEAD = struct.Struct("<6I")
_CORES = (0, 1)
_FIELDS_BEFORE_CORE_STATUS = 10


class Task(NamedTuple):
    stream: int | None
    task: int


def flagged_tasks(file: OpFile) -> list[Task]:
    records = [file.payload(slot, min(slot.size, _OLD_BYTES)).tobytes() for slot in file.slots if slot.side == "output"]
    if not any(records):
        raise Malformed("holds no overflow record")
    found = (task for each in filter(None, records) for task in (_new if each.startswith(_MAGIC) else _old)(each))
    return list(dict.fromkeys(found))


def _old(record: bytes) -> Iterator[Task]:
    if len(record) < _OLD_BYTES:
        raise Malformed(f"has an overflow record of {len(record):,} bytes instead of {_OLD_BYTES:,}")
    for ids, status in _OLD_UNITS:
        if any(record[status : status + 8]):
            yield Task(*struct.unpack_from("<2Q", record, ids + 8))


def _new(record: bytes) -> Iterator[Task]:
    if len(record) < _NEW_HEAD.size:
        raise Malformed("has an overflow record that is cut short")
    _, _, is_valid, unit, _, length = _NEW_HEAD.unpack_from(record)
    if not is_valid:
        return
    if not 32 <= length <= len(record) - _NEW_HEAD.size:
        raise Malformed(f"has an overflow record that lies about its length of {length:,} bytes")
    fields = struct.unpack_from(f"<{length // 8}Q", record, _NEW_HEAD.size)
    # A core's status has grown from one word to four.
    if fields[-1] or (unit in _CORES and any(fields[_FIELDS_BEFORE_CORE_STATUS:])):
        yield Task(fields[1], fields[2])
