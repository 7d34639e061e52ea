"""Ranks, restarts, other tools' rows and odd folders, from rows that are written directly."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from traindbg.compare.causes import in_each
from traindbg.compare.diff import diff_runs
from traindbg.compare.tolerance import EXACT
from traindbg.core.errors import TraindbgError
from traindbg.core.records import Fact, Rows, TensorName
from traindbg.findings.run import Run
from traindbg.formats.measuring import measure
from traindbg.report.diff_text import diff_lines
from traindbg.report.styled import Screen
from traindbg.store import segments
from traindbg.store.documents import to_document
from traindbg.store.fact_keys import HOLDS
from traindbg.store.files import write_json
from traindbg.store.fingerprints import DATA_PARALLEL, SHARD
from traindbg.store.folder import create_run
from traindbg.store.lineage import Checkpoint, Code, Lineage, write_code, write_lineage
from traindbg.store.part import STATUS_FILE, PartStatus, create_part
from traindbg.store.tables import PartTables

NAMES = [
    TensorName("Net", "fc.weight", "fc", "weight"),
    TensorName("Net", ":input", "", "input"),
    TensorName("Net", "fc:output", "fc", "output"),
    TensorName("Net", "fc:output_grad", "fc", "output_grad"),
    TensorName("Net", "fc.weight:grad", "fc", "weight_grad"),
]
WEIGHT, INPUT, OUTPUT, OUTPUT_GRAD, WEIGHT_GRAD = range(5)


def tensors(step):
    return list(np.random.default_rng(step).normal(size=(len(NAMES), 8)))


def changed(at, row):
    return lambda step: [each * (2 if (step, number) == (at, row) else 1) for number, each in enumerate(tensors(step))]


def write(folder, steps=range(6), make=tensors, *, rank=0, names=NAMES, facts=(), state="finished", stats=measure):
    if not folder.exists():
        create_run(folder, ["train.py"])
    part, attempt = create_part(folder, rank)
    tables = PartTables(part, rank, attempt)
    for step in steps:
        values = make(step)
        labels = [(name, 0, "float32", each.shape) for name, each in zip(names, values, strict=False)]
        rows = np.array([stats(each) for each in values], float)
        tables.append([Rows(step, labels, rows, [], True, facts if step == steps[0] else ())])
    tables.close()
    done = steps[-1] + 1 if steps else 0
    status = PartStatus(rank, attempt, state, done, "", 0, attempt, attempt, None, tables=tables.segments)
    write_json(part / STATUS_FILE, to_document(status))
    return Run(folder)


def where(a, b):
    first = diff_runs(a, b).first_difference
    return first and (first.place.step, first.place.rank, first.place.phase)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 19), st.integers(0, 4), st.integers(3000, 20000), st.integers(3000, 20000))
def test_files_may_end_anywhere(tmp_path_factory, step, row, bytes_a, bytes_b):
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "SEGMENT_BYTES", bytes_a)
        a = write(folder / "a", range(20))
        patch.setattr(segments, "SEGMENT_BYTES", bytes_b)
        b = write(folder / "b", range(25), changed(step, row))
    phase = ["optimizer", "input", "forward", "backward", "backward"][row]
    assert where(a, b) == (step - (row == WEIGHT), 0, phase)


def test_a_weight_keeps_its_capital_in_the_message(tmp_path):
    def spoilt(step):
        return [each * (math.nan if (step, row) == (3, WEIGHT) else 1) for row, each in enumerate(tensors(step))]

    names = [TensorName("Net", "A_log", "", "weight"), *NAMES[1:]]
    a, b = write(tmp_path / "a", names=names), write(tmp_path / "b", make=spoilt, names=names)
    assert diff_runs(a, b).first_difference.message == "After the update, A_log has no NaN in A and 8 in B."


def test_the_earliest_rank_is_named(tmp_path):
    for rank, make in enumerate([changed(3, WEIGHT_GRAD), changed(3, OUTPUT), changed(4, INPUT)]):
        a, b = write(tmp_path / "a", rank=rank), write(tmp_path / "b", make=make, rank=rank)
    assert where(a, b) == (3, 1, "forward")


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(("make", "expected"), [(tensors, None), (changed(4, WEIGHT), (3, 0, "optimizer"))])
def test_other_numbers_of_ranks_are_compared_by_their_weights(tmp_path, is_sharded, make, expected):
    for rank in range(2):

        def share(step, half=slice(4 * rank, 4 * rank + 4)):
            keeps_whole = () if is_sharded else (WEIGHT, WEIGHT_GRAD)
            return [each if row in keeps_whole else each[half] for row, each in enumerate(make(step))]

        facts = [
            Fact(DATA_PARALLEL, "Net", text="all"),
            *[Fact(SHARD, "Net", "fc.weight", text=str(rank))] * is_sharded,
        ]
        b = write(tmp_path / "b", make=share, rank=rank, facts=facts)
    assert where(write(tmp_path / "a"), b) == expected


@pytest.mark.parametrize("resumed", [0, 2, 4])
def test_a_restart_is_followed_from_its_checkpoint(tmp_path, resumed):
    a = write(tmp_path / "a", range(9))
    for folder, make, expected in (("b", tensors, None), ("c", changed(7, OUTPUT), (7, 0, "forward"))):
        write(tmp_path / folder, range(4), state="failed")
        b = write(tmp_path / folder, range(9 - resumed), lambda step, make=make: make(step + resumed))
        assert where(a, b) == expected


def test_a_restart_from_unknown_weights_is_left_out(tmp_path):
    write(tmp_path / "b", range(4), state="failed")
    diff = diff_runs(write(tmp_path / "a"), write(tmp_path / "b", make=lambda step: tensors(step + 100)))
    assert (diff.first_difference, diff.steps_compared) == (None, 4)
    assert "restart of B is left out" in diff.notes[0]


def test_a_last_step_may_break_off(tmp_path):
    b = write(tmp_path / "b", range(4), lambda step: tensors(step)[: 3 if step == 3 else None], state="running")
    assert where(write(tmp_path / "a"), b) is None


def test_a_mean_near_zero_is_held_against_the_whole_tensor(tmp_path):
    def centred(noise):
        return lambda step: [each - each.mean() + noise for each in tensors(step)]

    diff = diff_runs(write(tmp_path / "a", make=centred(1e-8)), write(tmp_path / "b", make=centred(-3e-8)))
    assert diff.first_difference is None
    assert diff.first_inexact.step == 0


def test_noise_that_grows_is_called_drift(tmp_path):
    def drifting(step):
        return [each * (1 + 1e-7 * 1.4 ** (5 * step + row)) for row, each in enumerate(tensors(step))]

    diff = diff_runs(write(tmp_path / "a", range(9)), write(tmp_path / "b", range(9), drifting))
    assert (diff.first_difference.kind, diff.first_inexact.step) == ("drift", 0)


def summary(values):
    return measure(values)._replace(zeros=math.nan, abs_mean=math.nan)


def test_an_unknown_model_and_unknown_statistics(tmp_path):
    names = [
        TensorName(None, f"module.{name}".replace(".:", ":"), f"module.{module}".rstrip("."), role)
        for _, name, module, role in NAMES
    ]
    a = write(tmp_path / "a")
    assert diff_runs(a, write(tmp_path / "b", names=names, stats=summary), EXACT).first_difference is None
    diff = diff_runs(a, write(tmp_path / "c", make=changed(2, OUTPUT), names=names, stats=summary))
    assert diff.first_difference.place.tensor == "fc:output"
    assert diff.document()["differing"]["tensors"][0]["b"]["stats"]["zeros"] is None


def test_nans_that_were_not_counted_still_differ(tmp_path):
    def unknown(values):
        return [8, *[math.nan] * 9]

    a, facts = write(tmp_path / "a"), [Fact(HOLDS["nan"], "Net", "fc:output", 1.0)]
    assert where(a, write(tmp_path / "b", stats=unknown)) is None
    first = diff_runs(a, write(tmp_path / "c", stats=unknown, facts=facts)).first_difference
    assert first.message == "fc:output has no NaN in A and some in B."


def test_modules_of_one_run_are_named(tmp_path):
    names = [*NAMES, TensorName("Net", "extra:output", "extra", "output")]
    diff = diff_runs(
        write(tmp_path / "a"), write(tmp_path / "b", make=lambda step: [*tensors(step), np.ones(2)], names=names)
    )
    assert (diff.first_difference, diff.only_in_a, diff.only_in_b) == (None, [], ["Net/extra"])


def test_nothing_in_common_is_an_error(tmp_path):
    a = write(tmp_path / "a")
    layers = [TensorName("Other", f"{layer}:output", layer, "output") for layer in "wxyz"]
    for b, words in (
        (write(tmp_path / "b", names=[NAMES[INPUT]._replace(model="Other"), *layers]), "same name"),
        (write(tmp_path / "c", range(10, 12)), "same step"),
        (write(tmp_path / "d", range(0)), "recorded nothing"),
    ):
        with pytest.raises(TraindbgError, match=words):
            diff_runs(a, b)


def test_a_damaged_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 6000)
    a, b = write(tmp_path / "a", range(20)), write(tmp_path / "b", range(20))
    damaged = sorted(b.path.glob("*/stats-*.parquet"))[1]
    damaged.write_bytes(b"")
    diff = diff_runs(a, b)
    assert diff.steps_compared < 20
    assert any(damaged.name in note for note in diff.notes)


def test_changes_stand_above_and_decide_nothing(tmp_path):
    a, b = write(tmp_path / "a"), write(tmp_path / "b")
    data = {"op_type": "Tensors", "children": []}
    batch = {"op_type": "Batch", "batch_size": 8, "children": [data]}
    ours = Lineage(
        {"epoch": 1, "network": "Net"}, sources={"a.py": "1"}, packages={"torch": "2.8"}, dataset_graph=batch
    )
    theirs = replace(
        ours,
        hyperparameters={"epoch": 2, "network": "Net"},
        sources={"copy.py": "2"},
        packages={"torch": "2.9"},
        dataset_graph=batch | {"children": [{"op_type": "Subset", "children": [data]}]},
    )
    for run, lineage, code in (
        (a, ours, {"a.py": "x = 1\ny = 2\n"}),
        (b, theirs, {"copy.py": "x = 1\r\ny = 3\x1b\r\n"}),
    ):
        write_lineage(run.parts[0].path, lineage)
        write_code(run.parts[0].path, Code(code))
    diff = diff_runs(a, b)
    assert diff.first_difference is None
    assert [(change.group, change.name) for change in diff.changes] == [
        ("settings", "epoch"),
        ("code", "a.py"),
        ("packages", "torch"),
        ("dataset", "train stages"),
    ]
    assert "    -y = 2\n    +y = 3\\x1b\n" in Screen().render(diff_lines(diff, Screen()))


def settings_changed(tmp_path, commands=(["train.py"],) * 2, checkpoints=([], [])):
    runs = []
    for name, command, files in zip("ab", commands, checkpoints, strict=True):
        runs.append(run := write(create_run(tmp_path / name, command), range(1)))
        write_lineage(run.parts[0].path, Lineage(checkpoints=files))
    return {each.name: (each.a, each.b) for each in diff_runs(*runs).changes}


@pytest.mark.parametrize(
    ("ours", "theirs", "shown"),
    [
        ("--dropout=0.1", "--dropout=0.2", ("... --dropout=0.1 ...", "... --dropout=0.2 ...")),
        ("--size 8 8", "--size 8 9", ("... --size 8 8 ...", "... --size 8 9 ...")),
        ("", "--resume", ("... ...", "... --resume ...")),
    ],
)
def test_long_commands_show_what_differs(tmp_path, ours, theirs, shown):
    before, after = [f"--first{n}=1" for n in range(6)], [f"--last{n}=1" for n in range(6)]
    commands = [["train.py", *before, *words.split(), *after] for words in (ours, theirs)]
    assert settings_changed(tmp_path, commands) == {"command": shown}


def test_a_checkpoint_of_the_runs_own_is_no_setting(tmp_path):
    tested = [Checkpoint("loaded", "/best.pt", 9), Checkpoint("saved", "/best.pt", 6)]
    resumed = [Checkpoint("loaded", "/last.pt", 0), Checkpoint("saved", "/last.pt", 6)]
    assert settings_changed(tmp_path, checkpoints=(tested, resumed)) == {"checkpoints loaded": (None, ["/last.pt"])}


def resumed(tmp_path, saved_at, make=tensors):
    a = write(tmp_path / "a", range(9))
    b = write(tmp_path / "b", range(5), lambda step: make(step + saved_at))
    write_lineage(a.parts[0].path, Lineage(checkpoints=[Checkpoint("saved", "/last.pt", saved_at, 9, "f00")]))
    write_lineage(b.parts[0].path, Lineage(checkpoints=[Checkpoint("loaded", "/copy.pt", 0, 9, "f00")]))
    return a, b


def test_a_resumed_run_is_lined_up_with_its_parent(tmp_path):
    a, b = resumed(tmp_path, 4)
    diff = diff_runs(a, b)
    assert (diff.first_difference, diff.steps_compared, diff.starts) == (None, 5, (0, 4))
    assert diff.notes[0].startswith("B starts from a checkpoint that A saved at step 4")
    assert diff_runs(b, a).starts == (4, 0) and not diff_runs(b, b).notes


def test_a_resumed_runs_difference_has_its_parents_step(tmp_path):
    a, b = resumed(tmp_path, 4, changed(7, OUTPUT))
    assert where(a, b) == where(b, a) == (7, 0, "forward")


def test_a_run_that_resumes_at_its_parents_end_goes_on_from_there(tmp_path):
    a, b = resumed(tmp_path, 9)
    diff = diff_runs(a, b)
    assert (diff.first_difference, diff.steps_compared, diff.starts) == (None, 0, (0, 9))
    assert diff_runs(b, a).starts == (9, 0) and diff.notes[1] == "B goes on where A ended."


@given(st.floats(-10, 10), st.floats(1e-12, 1e-2))
@example(-0.12501, 2e-5)
@settings(derandomize=True, deadline=None)
def test_two_numbers_never_read_the_same(a, gap):
    ours, _, _, _, theirs, _, _ = in_each(a, a + gap).split()
    assert ours != theirs
