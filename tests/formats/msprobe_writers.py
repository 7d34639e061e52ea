"""Writes msprobe's files."""

import json

import numpy as np


def summary(*values, dtype="torch.float32", **changes):
    array = np.float32(values[0] if len(values) == 1 else values)
    with np.errstate(all="ignore"):
        stats = {"Max": array.max(), "Min": array.min(), "Mean": array.mean(), "Norm": np.linalg.norm(array)}
    described = {"type": "torch.Tensor", "dtype": dtype, "shape": array.shape}
    return described | {key: float(value) for key, value in stats.items()} | changes


def forward(inputs, outputs, keywords=None, **rest):
    return {"input_args": inputs, "input_kwargs": keywords or {}, "output": outputs} | rest


def backward(incoming, outgoing):
    return {"input": incoming, "output": outgoing}


def frame(file, line):
    return f"File {file}, line {line}, in forward, \n y = f(x, 1)"


def write(folder, entries, parents=None, stacks=None):
    folder.mkdir(parents=True, exist_ok=True)
    dump = {"task": "statistics", "level": "mix", "dump_data_dir": "/gone/dump_tensor_data", "data": entries}
    for name, content in (("dump", dump), ("construct", parents or {}), ("stack", stacks or {})):
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1))
    return folder
