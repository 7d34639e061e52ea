import struct

import ml_dtypes
import numpy as np
import pytest
from formats import ascend_writers as a
from formats.ascend_writers import blocked, new_record, old_record, raw, tensor, write
from formats.fuzzing import fuzz

from traindbg.formats.opening import open_folder

ONES = tensor(np.ones(3, np.float32))


def counted(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def arrays(top):
    run = open_folder(top)
    assert not run.damaged
    return [run.load(dumped) for dumped in run.dumps()]


def rows(top, *columns):
    return [tuple(row[each] for each in columns) for row in open_folder(top).table("stats").to_pylist()]


@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize(
    ("layout", "shape", "original_layout", "order"),
    [
        (a.NC1HWC0, (2, 6, 3, 5), a.NCHW, (0, 1, 2, 3)),
        (a.NC1HWC0, (2, 6, 3, 5), a.NHWC, (0, 2, 3, 1)),
        (a.NC1HWC0, (2, 3, 3, 3), a.NHWC, (0, 2, 3, 1)),
        (a.FRACTAL_Z, (5, 6, 3, 2), a.NCHW, (0, 1, 2, 3)),
        (a.FRACTAL_Z, (5, 6, 3, 2), a.HWCN, (2, 3, 1, 0)),
        (a.FRACTAL_Z_3D, (5, 6, 2, 3, 2), a.NCDHW, (0, 1, 2, 3, 4)),
        (a.NDC1HWC0, (2, 6, 2, 3, 5), a.NCDHW, (0, 1, 2, 3, 4)),
        (a.FRACTAL_NZ, (5, 9), a.ND, (0, 1)),
        (a.FRACTAL_NZ, (2, 3, 5, 9), a.ND, (0, 1, 2, 3)),
        (a.FRACTAL_ZZ, (3, 5, 9), a.ND, (0, 1, 2)),
    ],
)
def test_a_device_layout_becomes_the_original_one(tmp_path, layout, shape, original_layout, order, is_bare):
    plain = counted(*shape).transpose(order)
    described = tensor(blocked(counted(*shape), layout), layout, plain.shape, original_layout)
    write(tmp_path, "Op", "op", [described], [described], is_bare=is_bare)
    assert [each.tolist() for each in arrays(tmp_path)] == [plain.tolist()] * 2
    assert rows(tmp_path, "count", "nan") == [(plain.size, 0)] * 2


def test_layouts_with_less_to_go_by(tmp_path):
    bias, image, kernel = counted(1, 6, 1, 1), counted(2, 8, 3, 5), blocked(counted(2, 4, 3, 3), a.FRACTAL_Z)
    inputs = [
        tensor(blocked(bias, a.NC1HWC0), a.NC1HWC0, [6]),
        tensor(blocked(counted(1, 6), a.FRACTAL_NZ), a.FRACTAL_NZ, [6]),
        tensor(blocked(image, a.NC1HWC0), a.NC1HWC0, [2, 3, 5, 8]),
        tensor(blocked(image, a.NC1HWC0), a.NC1HWC0),
        tensor(kernel, a.FRACTAL_Z),
    ]
    write(tmp_path, "Op", "op", inputs, [tensor(image.transpose(0, 2, 3, 1), a.NHWC, image.shape, a.NCHW)])
    expected = [counted(6), counted(6), image.transpose(0, 2, 3, 1), image, kernel, image]
    assert [each.tolist() for each in arrays(tmp_path)] == [each.tolist() for each in expected]


@pytest.mark.parametrize(
    ("kind", "payload", "dtype", "values"),
    [
        (0, b"\1\2\3", "uint8", [1, 2, 3]),
        (11, b"\0\2", "bool", [False, True]),
        (8, struct.pack("<2q", -1, 2**40) + b"padding", "int64", [-1, 2**40]),
        (16, struct.pack("<4f", 1, 2, 3, 4), "complex64", [1 + 2j, 3 + 4j]),
        (32, struct.pack("<4e", 1, 2, 3, 4), "complex64", [1 + 2j, 3 + 4j]),
        (18, b"\xff\1", "int8", [-1, 1]),
        (27, b"\x80\x3f\x00\xc0", "bfloat16", [1, -2]),
        (28, b"\x3f", "int4", [-1, 3]),
        (29, b"\2", "uint1", [0, 1]),
        (35, b"\x38\xc0", "float8_e4m3fn", [1, -2]),
        (39, b"\xc2", "float4_e2m1fn", [1, -2]),
    ],
)
def test_dtypes(tmp_path, kind, payload, dtype, values):
    if dtype.startswith("float4") and not hasattr(ml_dtypes, dtype):
        pytest.skip("This ml_dtypes is too old.")
    write(tmp_path, "Op", "op", [], [raw(kind, [2], payload)])
    [array] = arrays(tmp_path)
    assert (rows(tmp_path, "dtype"), array.astype(complex).tolist()) == ([(dtype,)], values)


def test_values_that_cannot_be_read_are_null(tmp_path):
    write(tmp_path, "Op", "op", [raw(0, [], b""), raw(1, [4], b"")], [raw(33, [2], b"ab")])
    assert rows(tmp_path, "name", "dtype", "count", "nan", "max") == [
        ("op:input.1", "float32", 4, None, None),
        ("op:output", "hifloat8", 2, None, None),
    ]


def test_devices_models_steps_and_names(tmp_path):
    for at in ("0/net/1/10", "0/net/1/9", "0/twin/2/9", "0/twin/3/9"):
        write(tmp_path, "Add", "block/add", [], [ONES], at=f"20240101120000/{at}")
    late = write(tmp_path, "Mul", "a/b/late", [], [ONES], 1, time=9, at="20240101120001/5/net/1/9")
    (late.parent / "mapping.csv").write_bytes(f"\ufeff12345 , {late.name}.1.2.3\r\n\r\n".encode())
    late.rename(late.with_name("12345"))
    write(tmp_path, "Mul", "early", [], [ONES], 2, at="20240101120001/5/net/1/9")
    assert sorted(rows(tmp_path, "rank", "step", "model", "module")) == [
        (0, 9, "net", "block"),
        (0, 9, "twin_2", "block"),
        (0, 9, "twin_3", "block"),
        (0, 10, "net", "block"),
        (5, 9, "net", ""),
        (5, 9, "net", "a.b"),
    ]
    assert rows(late.parent, "rank", "step", "name") == [(5, 9, "early:output"), (5, 9, "a/b/late:output")]


def test_report_tensor_and_diff(tmp_path, ask):
    for name, last in (("good", 1), ("bad", np.nan)):
        result = tensor(np.float32([1, 1, last]))
        write(tmp_path / name, "Relu", "relu", [ONES], [ONES], 1)
        write(tmp_path / name, "Sqrt", "head/sqrt", [ONES], [result], 2)
        write(tmp_path / name, "Mul", "mul", [result], [result], 3)
    assert ask("report", tmp_path / "good")["findings"] == []
    [finding] = ask("report", tmp_path / "bad")["findings"]
    first = ask("diff", tmp_path / "good", tmp_path / "bad")["first_difference"]
    assert [(each["op"], each["node"]) for each in (finding, first)] == [("sqrt", "head/sqrt")] * 2
    assert ask("tensor", tmp_path / "bad", "head/sqrt:output")["shape"] == [3]


@pytest.mark.parametrize(
    ("record", "flagged"),
    [
        *((old_record(2, unit), ["b:output"]) for unit in range(3)),
        *((new_record(2, unit), ["b:output"]) for unit in range(4)),
        (new_record(2, status=(0, 8, 0, 0)), ["b:output"]),
        (new_record(9), ["stream7_task9:output"]),
        (old_record(2, status=0), []),
        (new_record(2, status=(0,)), []),
        (new_record(2, is_valid=0), []),
    ],
)
def test_overflow_records(tmp_path, ask, record, flagged):
    write(tmp_path, "Add", "a", [ONES], [ONES], 1)
    write(tmp_path, "Add", "b", [ONES], [ONES], 2)
    write(tmp_path, "Opdebug", "Node_OpDebug", [], [record], 1, time=5)
    assert [hit["tensor"] for hit in ask("check", tmp_path, "--watch", "operator_overflow")["hits"]] == flagged
    assert [f"{each['node']}:output" for each in ask("report", tmp_path)["findings"]] == flagged


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is cut short"),
        (b"\x5a" * 40, '"nano" format'),
        (a.op_file("op", [], [ONES])[:20], "promises a header"),
        (a.op_file("op", [], [ONES])[:-1], "is cut short"),
        (a.op_file("op", [], [ONES]) + b"x", "is too long"),
        (b"\xff" * 8 + a.op_file("op", [], [ONES])[8:], "damaged"),
        (a.op_file("op", [], [ONES | {"size": 2**62}]), "is cut short"),
        (a.op_file("op", [], [ONES | {"shape": [2**20, 2**20]}]), "has 12 bytes for output 0"),
        (a.op_file("op", [], [ONES | {"shape": [2**63, 2]}]), "impossible shape"),
        (a.op_file("op", [], [tensor(counted(1, 1, 2, 4), a.FRACTAL_NZ, [10**6, 10**6])]), "promises the shape"),
        (struct.pack("<Q", 10**5) + b"\x7b" * 10**5, "nests too deeply"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named_and_the_rest_opens(tmp_path, content, problem):
    write(tmp_path, "Add", "good", [], [ONES], 1)
    bad = write(tmp_path, "Add", "bad", [], [ONES], 2)
    bad.write_bytes(content)
    [message] = open_folder(tmp_path).damaged.values()
    assert bad.name in message and problem in message
    assert rows(tmp_path, "name") == [("good:output",)]


def test_fuzz(tmp_path):
    plain, layouts = counted(3, 5, 2, 2), (a.NC1HWC0, a.FRACTAL_Z, a.FRACTAL_NZ)
    small = [
        tensor(np.nan_to_num(blocked(plain, each)).astype(np.int8), each, plain.shape, 0, type=3) for each in layouts
    ]
    files = [write(tmp_path, "Op", "a/op", [each], [each], n + 1, is_bare=n > 2) for n, each in enumerate(small * 2)]
    records = enumerate([old_record(1), new_record(2)])
    files += [write(tmp_path, "Opdebug", "Node_OpDebug", [], [record], n + 1) for n, record in records]
    fuzz(tmp_path, files, 25)
