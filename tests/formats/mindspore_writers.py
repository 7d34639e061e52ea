"""Writes MindSpore's files, with an encoder that shares nothing with the readers."""

import struct
from dataclasses import dataclass

import numpy as np


class Float(float):
    """Of 32 bits. A plain float is a double."""


def varint(number):
    number, out = number % 2**64, bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def encode(message):
    """A dict is a message by field number, and a list is a repeated field."""
    out = bytearray()
    for number, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, float):
                wire, body = (
                    (5, struct.pack("<f", value)) if isinstance(value, Float) else (1, struct.pack("<d", value))
                )
            elif isinstance(value, int):
                wire, body = 0, varint(value)
            else:
                body = encode(value) if isinstance(value, dict) else value.encode() if isinstance(value, str) else value
                wire, body = 2, varint(len(body)) + body
            out += varint(number << 3 | wire) + body
    return bytes(out)


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRCS = list(map(_crc_of_byte, range(256)))


def _crc(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CRCS[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(event, length=None):
    content = event if isinstance(event, bytes) else encode(event)
    head = struct.pack("<Q", length or len(content))
    return head + _crc(head) + content + _crc(content)


def write_events(folder, kind, events, time=100, device=0):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"events.out.events.summary.{time}.{device}.host_{kind}"
    path.write_bytes(b"".join(map(record, events)))
    return path


@dataclass
class Op:
    name: str
    inputs: list  # Names of ops and parameters, and constants.
    compute: object
    line: int = 1

    @property
    def kind(self):
        return self.name.rpartition("/")[2].partition("-")[0]


def graph(ops, data, weights, result):
    nodes, ids = [], {}

    def add(kind, name, inputs, source=""):
        nodes.append({1: [{1: each} for each in inputs], 2: str(len(nodes) + 1), 3: kind, 8: name, 9: source})
        return str(len(nodes))

    loads = {name: add("Load", f"Default/Load-op{900 + n}", [name, "cst1"]) for n, name in enumerate(weights)}
    for op in ops:
        links = ids if "optimizer" in op.name else ids | loads
        inputs = [links.get(each, each) if isinstance(each, str) else "cst2" for each in op.inputs]
        source = (
            "  # In file /env/mindspore/ops/function/math_func.py:9, 4~8/    op(x)/\n"
            f"  # In file /home/mindspore/train.py:{op.line}, 8~12/    y = f(x)/\n"
            "  # In file /home/mindspore/train.py:1~99, 0~9/def construct(self, x):/\n"
        )
        made = add(op.kind, op.name, inputs, source)
        ids[op.name] = add("Depend", f"Default/Depend-op{900 + len(nodes)}", [made, "cst1"])
    return {1: nodes, 3: [{1: name} for name in (*data, *weights)], 4: [{1: ids[result]}]}


def write_dump(top, ops, batches, weights, *, rank=0, number=0, old=False, keep=lambda *_: True, **options):
    """Runs the ops on each batch. As in MindSpore, inputs are dumped after their op, and parameters last.

    `keep(step, name, side)` chooses what is dumped. The options are `graphs`, `statistic` and `result`.
    """
    folder, weights, clock = top / f"rank_{rank}", dict(weights), iter(range(10**15 + number * 10**6, 10**16))
    result = options.get("result") or [op.name for op in ops if op.name.startswith("Default/network")][-1]
    if options.get("graphs", True):
        (folder / "graphs").mkdir(parents=True, exist_ok=True)
        model = encode({1: 1, 4: graph(ops, batches[0], weights, result)})
        (folder / f"graphs/ms_output_trace_code_graph_{number}.pb").write_bytes(model)
        (folder / "execution_order").mkdir(exist_ok=True)
        order = "\n".join(["NodeExecutionOrder-FullNameWithScope", *(op.name for op in ops)])
        (folder / f"execution_order/ms_execution_order_graph_{number}.csv").write_text(order)
    for step, batch in enumerate(batches):
        values, dumped = dict(batch), []
        for op in ops:

            def inputs(op=op, values=values):
                return [(values | weights)[each] if isinstance(each, str) else np.float32(each) for each in op.inputs]

            with np.errstate(all="ignore"):
                values[op.name] = np.asarray(op.compute(*inputs()))
            if op.kind.startswith(("Apply", "Adam")):
                weights[op.inputs[0]] = values[op.name]
            dumped += [(op.kind, op.name, "input", slot, each) for slot, each in enumerate(inputs())]
            dumped.append((op.kind, op.name, "output", 0, values[op.name]))
        dumped += [("Parameter", name, "output", 0, value) for name, value in (weights | batch).items()]
        kept = [
            (kind, _spelt(name, old), next(clock), side, slot, np.asarray(value))
            for kind, name, side, slot, value in dumped
            if keep(step, name, side)
        ]
        if kept:
            (directory := folder / "Net" / str(number) / str(step)).mkdir(parents=True)
            (_write_statistics if options.get("statistic") else _write_tensors)(directory, kept, old)
    return top


def _spelt(name, old):
    return name.rpartition("/")[2] if old else name.replace("/", "_").replace(".", "_")


def _write_tensors(directory, kept, old):
    for kind, name, time, side, slot, array in kept:
        dtype = "" if old else f".{array.dtype.name.title()}"
        np.save(directory / f"{kind}.{name}.0.0.{time}.{side}.{slot}.DefaultFormat{dtype}.npy", array)


def _write_statistics(directory, kept, old):
    counted = (
        "Avg Value,Count,Negative Zero Count,Positive Zero Count,NaN Count,Negative Inf Count,Positive Inf Count,"
        "Zero Count"
    )
    lines = [
        "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,Max Value,Min Value,"
        + (counted if old else "L2Norm Value")
    ]
    for kind, name, time, side, slot, array in kept:
        if old:
            finite = array[np.isfinite(array)] if np.isfinite(array).any() else np.zeros(1)
            masks = array < 0, array > 0, np.isnan(array), np.isneginf(array), np.isposinf(array), array == 0
            values = [finite.max(), finite.min(), finite.mean(), array.size, *(mask.sum() for mask in masks)]
        else:
            values = [array.max(), array.min(), np.linalg.norm(array.astype(float).ravel())]
        shape = ",".join(map(str, array.shape))
        cells = [kind, name, 0, 0, time, side, slot, array.nbytes, array.dtype, f'"({shape})"', *values]
        lines.append("".join(f"{cell}," for cell in cells))
    (directory / "statistic.csv").write_text("\n".join(lines) + "\n")


NET, GRADIENTS = "Default/network-Net/", "Gradients/Default/network-Net/"
FC, LOSS, UPDATE = f"{NET}fc-Dense/MatMul-op0", f"{NET}loss-Loss/ReduceMean-op8", "Default/optimizer-SGD/ApplySGD-op10"


def training(top, middle, batches, *, derivative=np.positive, update=lambda w, g: w - g / 100, **options):
    """A dense layer, then the ops in `middle`, a mean as the loss, a derivative and an update."""
    last = middle[-1].name if middle else FC
    slope, gradient = f"{GRADIENTS}Grad_Sqrt/SqrtGrad-op7", f"{GRADIENTS}fc-Dense/Grad_MatMul/MatMul-op9"
    ops = [
        Op(FC, ["inputs0", "fc.weight"], np.matmul, 10),
        *middle,
        Op(LOSS, [last], np.mean, 30),
        Op(slope, [last], derivative, 20),
        Op(gradient, ["inputs0", slope], lambda x, each: x.T @ each, 10),
        Op(options.pop("updater", UPDATE), ["fc.weight", gradient], update),
    ]
    batches = [{name: np.array(value, np.float32) for name, value in batch.items()} for batch in batches]
    return write_dump(top, ops, batches, {"fc.weight": np.eye(2, dtype=np.float32)}, **options)


GOOD, NEGATIVE = {"inputs0": [[2, 3], [4, 5]]}, {"inputs0": [[2, 3], [-4, 5]]}
LOG = Op(f"{NET}Log-op1", [FC], np.log, 11)


def faulty(top, **options):
    """`Log` gets a negative number in step 2 of 4."""
    return training(top, [LOG], [GOOD, GOOD, NEGATIVE, GOOD], **options)
