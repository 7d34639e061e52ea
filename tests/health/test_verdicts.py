"""Which rank a reader names, from what each process recorded."""

import json
import signal
import sys
import time
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import pytest

from traindbg.core.records import Finding, Frame, Raised, Source, Stack
from traindbg.findings.run import Run
from traindbg.findings.stragglers import straggler_of
from traindbg.runtime.health.endings import classify
from traindbg.runtime.health.pace import slow_input_of, slowdown_of, window_of
from traindbg.runtime.health.stacks import stack_of, visits_of
from traindbg.runtime.health.watchdog import Watchdog
from traindbg.runtime.recorder import Recorder
from traindbg.store.documents import to_document
from traindbg.store.files import write_json
from traindbg.store.folder import create_run
from traindbg.store.stack_dumps import HEADER, read_ending
from traindbg.store.vitals import VITALS_FILE, Ending, MemoryState, Pace, Stall, Vitals, Window

LOST = [Raised("RuntimeError", "Connection closed by peer", [])]


def at(line, collective=None, step=7, **more):
    frames = [Frame("train.py", 50, "<module>", is_users=True), Frame("train.py", line, "train", is_users=True)]
    return Stack(frames, [], step, collective=collective, source=Source("train.py", line, "train"), **more)


BACKWARD = at(20, "all_reduce", phase="backward", is_routine=True)


def rank(state="running", stalled=None, how=None, stack=BACKWARD, crash=None, late=1, **more):
    return {"state": state, "stalled": stalled, "how": how, "stack": stack, "crash": crash, "late": late, **more}


def verdict(folder, *ranks):
    """A rank in the state "vanished" is gone without a word."""
    create_run(folder, [])
    now, writers = time.time(), []
    for number, each in enumerate(ranks):
        writers.append(writer := Recorder(folder, number))
        stall = each["stalled"] and Stall(now, 60.0, [replace(each["stalled"], ranks=[number])])
        ending = each["how"] and Ending(each["how"], now + each["late"], replace(each["stack"], ranks=[number]), LOST)
        vitals = Vitals(len(ranks), stall, each.get("ended", []), ending, each.get("memory"))
        write_json(writer.part / VITALS_FILE, to_document(vitals))
        writer.set_findings([Finding("crash", "crash", "error", 7, each["crash"])] if each["crash"] else [])
        if each["state"] == "vanished":
            writer._files.lock.release()
        elif each["state"] != "running":
            writer.close(each["state"])
    findings = Run(folder).findings
    for writer, each in zip(writers, ranks, strict=True):
        if each["state"] == "running":
            writer.close("finished")
    return findings


def summary(findings):
    return [(each.kind, each.severity, each.rank, each.source and each.source.line) for each in findings]


@pytest.mark.parametrize(
    ("stacks", "guilty", "line"),
    [
        ([BACKWARD, BACKWARD, at(31), BACKWARD], 2, 31),
        ([at(31), at(31), BACKWARD], 0, 31),
        ([BACKWARD, at(40, "barrier")], 1, 40),
        ([at(40, "barrier"), at(40, "barrier"), BACKWARD], 2, 20),
        ([at(40, "barrier"), at(33, "broadcast", phase="forward")], 1, 33),
        ([at(25, "all_reduce", is_routine=True), at(40, "barrier")], 1, 40),
    ],
    ids=["waits for nobody", "though the majority", "left the step", "minority", "evaluates alone", "left the loop"],
)
def test_the_odd_rank_of_a_hang(tmp_path, stacks, guilty, line):
    (hang,) = verdict(tmp_path, *(rank(stalled=each) for each in stacks))
    assert summary([hang]) == [("hang", "error", guilty, line)]
    assert sorted(each for stack in hang.stacks for each in stack.ranks) == list(range(len(stacks)))
    assert len(hang.stacks) == 2 and f"it is at line {line}" in " ".join(hang.notes)


def test_ranks_that_wait_for_one_that_works_or_is_paused_are_not_hung(tmp_path):
    assert verdict(tmp_path / "a", rank(), rank(stalled=BACKWARD)) == []
    assert verdict(tmp_path / "b", rank("killed", how="terminated"), rank("killed", BACKWARD, "terminated")) == []
    assert verdict(tmp_path / "c", rank("killed", how="paused"), rank("failed", BACKWARD, "timed_out")) == []


def test_a_timeout_names_the_rank_that_was_still_working(tmp_path):
    (hang,) = verdict(tmp_path, rank("killed", how="terminated", stack=at(33)), rank("failed", how="timed_out"))
    assert summary([hang]) == [("hang", "error", 0, 33)] and "still working" in hang.message


def test_a_stall_that_ended_is_a_remark(tmp_path):
    ranks = (
        rank("finished", how="finished", ended=[Stall(5.0, 60.0, [replace(each, ranks=[n])])])
        for n, each in enumerate([BACKWARD, at(31)])
    )
    assert summary(verdict(tmp_path, *ranks)) == [("hang", "info", 1, 31)]


def test_the_rank_that_failed_first_is_named_once(tmp_path):
    ranks = [rank("failed", how="followed", late=0), rank("killed", BACKWARD, "terminated")]
    ranks += [rank("failed", how="raised", crash="KeyError", late=late) for late in (3, 2)]
    (crash,) = verdict(tmp_path, *ranks)
    assert crash.rank == 3
    assert crash.notes == ["Rank 2 failed in the same way.", "It began on rank 3, and ranks 0-1 only followed."]


@pytest.mark.parametrize(
    "other", [rank("failed", how="followed"), rank("killed", how="terminated"), rank(stalled=BACKWARD)]
)
def test_a_rank_that_was_killed_while_others_lived(tmp_path, other):
    (crash,) = verdict(tmp_path, other, rank("vanished"))
    assert (crash.kind, crash.rank, crash.step) == ("crash", 1, 7)


@pytest.mark.parametrize(
    "ranks",
    [
        [rank("vanished"), rank("vanished")],
        [rank("killed", how="terminated"), rank("killed", how="terminated")],
        [rank("killed", how="terminated", late=-30), rank("vanished")],
        [rank("failed", how="interrupted"), rank("failed", how="followed")],
        [rank("finished", how="finished"), rank("vanished")],
    ],
    ids=["SIGKILL", "SIGTERM", "SIGTERM and then SIGKILL", "Ctrl-C", "os._exit at the end"],
)
def test_an_end_of_the_whole_job_is_no_crash(tmp_path, ranks):
    assert verdict(tmp_path, *ranks) == []


def test_a_rank_that_left_early(tmp_path):
    (crash,) = verdict(tmp_path, rank("failed", how="followed"), rank("finished", how="finished", late=0))
    assert (crash.rank, crash.severity) == (1, "error") and "ended after 7 steps" in crash.message


@pytest.mark.parametrize(
    ("available", "rate", "kinds"), [(1, 0, ["out_of_memory"]), (20, 10, ["out_of_memory"]), (20, 0, [])]
)
def test_a_kill_is_put_down_to_memory_if_it_was_running_out(tmp_path, available, rate, kinds):
    findings = verdict(tmp_path, rank("vanished", memory=MemoryState(70 << 30, available << 30, 100 << 30, rate << 30)))
    assert [each.kind for each in findings] == kinds


def test_a_damaged_record_is_a_gap(tmp_path):
    verdict(tmp_path, rank("finished"))
    next(tmp_path.glob(f"*/{VITALS_FILE}")).write_text(json.dumps({"stall": 3}))
    assert (run := Run(tmp_path)).findings == [] and "damaged" in run.gaps[0].reason


def test_faulthandlers_text_stands_in_where_python_could_not_run(tmp_path):
    text = """Thread 0x0000000000000011 (most recent call first):
  File "/usr/lib/python3.11/threading.py", line 3 in wait

Thread 0x00000000000000ff (most recent call first):
  File "/env/site-packages/cv2/io.py", line 9 in read
  File "/home/z\\xfc/train.py", line 31 in main
  File "/env/site-packages/traindbg/launch/runner.py", line 44 in _execute
  File "/env/bin/traindbg", line 8 in <module>
"""
    (tmp_path / "ended.txt").write_bytes(HEADER.pack(signal.SIGBUS, 12, 3, 255) + text.encode())
    ending = read_ending(tmp_path / "ended")
    assert (ending.signal, ending.stack.step, ending.stack.ranks) == (signal.SIGBUS, 12, [3])
    assert [each.function for each in ending.stack.frames] == ["main", "read"]
    assert ending.stack.source == Source("/home/zü/train.py", 31, "main")


def during(error, earlier):
    error.__context__ = earlier
    return error


PEER = "[../gloo/transport/tcp/pair.cc:547] Connection closed by peer"


@pytest.mark.parametrize(
    ("error", "how", "counts"),
    [
        (RuntimeError(PEER), "followed", RuntimeError),
        (RuntimeError("[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting"), "timed_out", RuntimeError),
        (during(RuntimeError(PEER), KeyError()), "raised", KeyError),
        (during(ValueError(), RuntimeError(PEER)), "followed", ValueError),
        (during(SystemExit(1), KeyboardInterrupt()), "interrupted", SystemExit),
        (ConnectionResetError("Connection reset by peer"), "raised", ConnectionResetError),
    ],
)
def test_an_exception_tells_whose_failure_it_is(error, how, counts):
    found, guilty = classify(error)
    assert (found, type(guilty)) == (how, counts)


def windows(seconds, steps=60):
    """`seconds` gives a step's data, forward, wait, other and preempted time."""

    def row(step):
        data, forward, wait, other, preempted = seconds(step)
        return [data, forward, 0.0, 0.0, wait, other, preempted]

    return [window_of(first, list(map(row, range(first, first + 10)))) for first in range(1, steps - 9, 10)]


def straggler(delay, preempted=0.0, steps=60):
    """`delay` gives the extra time for data and for the rest of a rank in a step. All wait for the slowest."""

    def pace(own):
        def seconds(step):
            (data, other), slowest = delay(own, step), max(sum(delay(each, step)) for each in range(3))
            return data, 0.02, slowest - data - other, other, preempted * bool(data + other)

        return Pace(steps, [], windows(seconds, steps))

    found = straggler_of({own: pace(own) for own in range(3)})
    return found and (found.rank, found.phase)


def test_a_straggler_is_named_with_its_phase():
    assert straggler(lambda rank, step: (0.05 * (rank == 2), 0)) == (2, "input")
    assert straggler(lambda rank, step: (0, 0.015 * (rank == 1))) == (1, None)
    assert straggler(lambda rank, step: (0.2 * (rank == 1 and step % 4 == 0), 0)) == (1, "input")  # Workers' bursts.
    assert straggler(lambda rank, step: (0.05 * (rank == 2 and step > 150), 0), steps=200) == (2, "input")


def test_a_straggler_whose_slow_phase_varies_is_named_with_the_costliest():
    usual = [0.01, 0.01, 0.01, 0.01, 0.0, 0.01]
    slow = [[extra if place == phase else 0.009 for place in range(6)] for phase, extra in enumerate((0.1, 0.4, 0.1))]
    windows = [Window(10 * number + 1, phases, sum(phases), 0.0) for number, phases in enumerate(slow)]
    waits = [Window(each.step, usual, sum(usual), each.own - sum(usual)) for each in windows]
    found = straggler_of({0: Pace(30, [], waits), 1: Pace(30, [], windows)})
    assert (found.rank, found.phase) == (1, "forward")


def test_what_only_looks_like_a_straggler():
    assert straggler(lambda rank, step: (0.08 * (step % 3 == rank), 0)) is None  # They take turns.
    assert straggler(lambda rank, step: (0, 2.0 * (rank == 0 and step % 5 == 0))) is None  # Checkpoints.
    assert straggler(lambda rank, step: (0, 0.05 * (rank == 1)), preempted=0.05) is None  # A busy machine.
    assert straggler(lambda rank, step: (0.05 * (rank == 1 and step < 12), 0)) is None  # A cold cache.


def test_slow_input_and_slowing_steps():
    assert slow_input_of(windows(lambda step: (0.08, 0.02, 0, 0, 0))) == pytest.approx((1, 0.08, 0.1))
    assert slow_input_of(windows(lambda step: (5.0 * (step % 20 == 0), 0.02, 0, 0, 0))) is None  # An epoch's start.
    assert "time/other" in slowdown_of(windows(lambda step: (0, 0.02, 0, step / 2000, 0), 200)).message
    assert slowdown_of(windows(lambda step: (0, 0.02 if step < 90 else 0.06, 0, 0, 0), 200)) is None  # Unfreezing.


def test_a_thread_that_stays_at_its_line_in_a_notebook_has_not_moved(monkeypatch):
    monkeypatch.setattr("traindbg.core.cells.cell_number", lambda file: 3)
    visits = visits_of(sys._getframe())
    watchdog = SimpleNamespace(_lines=deque(maxlen=6), _stall=Stall(0.0, 5.0, [stack_of(visits, 0, 7)]))
    assert not any(Watchdog._has_moved(watchdog, visits) for _ in range(8))
    elsewhere = visits_of(sys._getframe())
    assert any(Watchdog._has_moved(watchdog, elsewhere) for _ in range(8))
