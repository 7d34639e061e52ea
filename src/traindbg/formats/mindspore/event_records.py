"""The framing of a summary file: each record has its length before it, and a CRC after each of the two."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO

import google_crc32c

from traindbg.formats.folder import Malformed

MAX_RECORD_BYTES = 1 << 30
_HEAD = struct.Struct("<QI")


def masked_crc(content: bytes) -> int:
    crc = int(google_crc32c.value(content))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_records(file: BinaryIO, note: Callable[[str], object]) -> Iterator[tuple[int, bytes]]:
    """Each record from the file's position on, with its offset. One whose content is damaged loses only itself."""
    size = os.fstat(file.fileno()).st_size
    while (offset := file.tell()) < size:
        head = file.read(_HEAD.size)
        if len(head) < _HEAD.size:
            raise Malformed(f"is cut short in its last record, at byte {offset:,}")
        length, crc = _HEAD.unpack(head)
        if crc != masked_crc(head[:8]):
            raise Malformed(f"is damaged from byte {offset:,} on")
        if offset + _HEAD.size + length + 4 > size:
            raise Malformed(f"is cut short in its last record, at byte {offset:,}")
        if length > MAX_RECORD_BYTES:
            raise Malformed(f"has a record of over {MAX_RECORD_BYTES >> 30} GiB at byte {offset:,}")
        content = file.read(length)
        if int.from_bytes(file.read(4), "little") == masked_crc(content):
            yield offset, content
        else:
            note(f"has a damaged record at byte {offset:,}")
