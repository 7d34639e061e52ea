"""Writes Ascend dumps. Each layout is filled element by element, which shares nothing with the reader."""

import struct

import numpy as np
from formats.mindspore_writers import encode, varint

TYPES = {"float32": 1, "float16": 2, "int32": 7}
NCHW, NHWC, ND, NC1HWC0, FRACTAL_Z, HWCN, FRACTAL_ZZ, FRACTAL_NZ, NCDHW, NDC1HWC0 = 0, 1, 2, 3, 4, 16, 28, 29, 30, 32
FRACTAL_Z_3D = 33
START = 1704110400000000


def tensor(stored, layout=ND, original=None, original_layout=None, **changes):
    return {
        "type": TYPES.get(stored.dtype.name),
        "layout": layout,
        "shape": stored.shape,
        "original": original,
        "original_layout": original_layout,
        "payload": stored.tobytes(),
    } | changes


def raw(kind, shape, payload):
    return tensor(np.zeros(0), type=kind, shape=shape, payload=payload)


def _described(each, is_output, is_bare):
    data, size, original = (5, 6, 7) if is_output else (4, 5, 6)
    message = {1: each["type"], 2: each["layout"], 3: {1: b"".join(map(varint, each["shape"]))}}
    message |= {data: each["payload"]} if is_bare else {size: each.get("size", len(each["payload"]))}
    if each["original"] is not None:
        message[original] = {1: list(each["original"])}  # Not packed.
    if is_output and each["original_layout"] is not None:
        message[4] = {1: "original", 4: each["original_layout"]}
    return {number: value for number, value in message.items() if value != 0}


def op_file(name, inputs, outputs, *, is_bare=False):
    header = {1: "2.0", 3: [_described(each, True, is_bare) for each in outputs], 6: name, 99: "unknown"}
    header[4] = [_described(each, False, is_bare) for each in inputs]
    if is_bare:
        return encode(header)
    content = encode(header | {5: {3: 3}, 8: {3: 2}})
    payloads = b"".join(each["payload"] for each in (*inputs, *outputs))
    return struct.pack("<Q", len(content)) + content + payloads + b"buf" + b"sp"


def write(top, kind, name, inputs, outputs, task=1, *, time=None, at="20240101120000/0/net/1/0", **options):
    path = top / at / f"{kind}.{name.replace('/', '_')}.{task}.7.{START + (time or task)}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(op_file(name, inputs, outputs, **options))
    return path


def old_record(task, unit=2, status=1):
    words = [0] * 256
    words[16 * unit : 16 * unit + 3] = 1, 7, task
    words[[64, 96, 130][unit]] = status
    return raw(0, [], struct.pack("<256Q", *words))


def new_record(task, unit=0, status=(1,), is_valid=1):
    fields = [1, 7, task, *[9] * {0: 7, 1: 7, 2: 4, 3: 6}[unit], *status]
    head = struct.pack("<6I", 0x5A5A5A5A, len(status) > 1, is_valid, unit, 0, 8 * len(fields))
    return raw(0, [], head + struct.pack(f"<{len(fields)}Q", *fields) + bytes(64))


def blocked(plain, layout, block=4):
    """`plain` is NCHW or NCDHW, or ends in rows and columns. Padding is NaN."""

    def place(index):
        if layout in (FRACTAL_NZ, FRACTAL_ZZ):
            *batch, m, n = index
            tile = (n // block, m // 2) if layout == FRACTAL_NZ else (m // 2, n // block)
            return (*batch, *tile, m % 2, n % block)
        n, c, *depth, h, w = index
        if layout in (FRACTAL_Z, FRACTAL_Z_3D):
            outer = sum(depth) * -(-plain.shape[1] // block) + c // block
            return ((outer * plain.shape[-2] + h) * plain.shape[-1] + w, n // 2, n % 2, c % block)
        return (n, *depth, c // block, h, w, c % block)

    shape = [size + 1 for size in place([size - 1 for size in plain.shape])]
    shape[-2:] = (shape[-2] if layout in (NC1HWC0, NDC1HWC0) else 2), block
    stored = np.full(shape, np.nan, plain.dtype)
    for index in np.ndindex(plain.shape):
        stored[place(index)] = plain[index]
    return stored
