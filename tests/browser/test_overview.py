"""What the overview shows of audits, crashes, hangs, time, memory and budgets, both served and saved."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from browser.pages import assert_fits, press, region
from playwright.sync_api import expect
from store.recording import finding, new_writer, record_batch, step_rows

from traindbg.cli.main import main
from traindbg.core.records import BatchRows, Check, Cost, Dependence, Frame, Raised, Stack
from traindbg.store.documents import to_document
from traindbg.store.part import COST_FILE
from traindbg.store.vitals import PACE_FILE, VITALS_FILE, Pace, Stall, Vitals, Window

MARKUP = "<img src=x onerror=console.error(1)>"
OWN = Frame("/home/me/project/train.py", 31, "main", "loss.backward()", is_users=True)
LIBRARY = [Frame(f"/env/site-packages/torch/{name}.py", 5, name) for name in ("outer", "middle", "inner")]
RECORDED = [0, 1, 2, 3, 512, 1536]


def record_audit(folder):
    writer = new_writer(folder)
    writer.add_rows(step_rows(0))
    axes = "prediction at position", "input at position"
    leak = Dependence(*axes, [0, 4, 8], [0, 4, 8], ["930", "590", "559"], ["011", "001", "000"])
    writer.set_findings(
        [
            finding(key="crash", kind="crash", traceback=[Raised("KeyError", MARKUP + "\nmore" * 5, [OWN, *LIBRARY])]),
            finding(key="leak", kind="future_leak", severity="warning", message="It sees ahead.", dependence=leak),
        ]
    )
    writer.set_check(Check("batch_leak", "passed", "Other samples move no prediction."))
    writer.set_check(Check("dead_units", "not_applicable", "The model has no activation."))
    writer.close("failed")


def record_hang(folder):
    """Rank 1 spends most of its steps on data, and the others wait for it."""
    for rank in range(4):
        writer = new_writer(folder, rank)
        for step in range(30):
            scalars = [("loss", 1.0), ("memory/host", (100 + rank + step) * 2.0**20), ("time/data", 0.5)]
            writer.add_rows(replace(step_rows(step), scalars=scalars + [("eval_loss", step / 8)] * (step % 10 == 9)))
        writer.close("killed")
        own = Stack([OWN, *LIBRARY], [rank], 30, collective="all_reduce of [8]")
        if rank == 1:
            own = Stack([replace(OWN, line=20, text="next(batches)")], [rank], 30)
        stall = Stall(0.0, 60.0, [own, Stack(LIBRARY, [rank], 30, thread="logger")])
        (writer.part / VITALS_FILE).write_text(json.dumps(to_document(Vitals(4, stall))))
        phases = [0.07, 0.01, 0.01, 0.01, 0.0, 0.0] if rank == 1 else [0.0, 0.01, 0.01, 0.01, 0.07, 0.0]
        windows = [Window(step, [times * each for each in phases], 0.1, 0.0) for step, times in ((1, 1), (11, 3))]
        pace = Pace(30, [30 * each for each in phases], windows)
        (writer.part / PACE_FILE).write_text(json.dumps(to_document(pace)))


def record_budget(folder):
    writer = new_writer(folder)
    for step in range(2000):
        rows = step_rows(step)
        writer.add_rows(rows if step in RECORDED else replace(rows, labels=[], values=rows.values[:0]))
    writer.close("finished")
    (writer.part / COST_FILE).write_text(json.dumps(to_document(Cost(0.01, len(RECORDED), has_budget=True))))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    record_audit(root / "audit")
    record_hang(root / "hang")
    record_budget(root / "budget")
    images = np.zeros((4, 3, 8, 8), np.float32)
    images[1, 0] = images[3, 2] = 1
    found = BatchRows([1, 3], [70, 12], {"batch.0": 0, "batch.1": 0})
    record_batch(root / "images", {"batch.0": images, "batch.1": np.arange(100, 104)}, found)
    return root


@pytest.fixture(params=["served", "saved"])
def visit(request, page, serve, root, tmp_path):
    def open_run(run):
        if request.param == "served":
            return page.goto(f"{serve(root).url}#/run/overview?run={run}")
        assert main(["report", str(root / run), "--html", str(tmp_path / "report.html")]) == 0
        return page.goto((tmp_path / "report.html").as_uri())

    return open_run


def colour_at(canvas, x, y=0.5):
    """At these shares of its width and height."""
    read = "(it, [x, y]) => [...it.getContext('2d').getImageData(x * it.width, y * it.height, 1, 1).data]"
    return canvas.evaluate(read, [x, y])


def test_a_traceback_a_checklist_and_a_leak(page, visit):
    visit("audit")
    expect(region(page, "Findings")).to_contain_text("More: traindbg explain crash")
    traceback = region(page, "Traceback of KeyError")
    expect(traceback).to_contain_text(f"KeyError: {MARKUP}5 more lines")
    expect(traceback.get_by_text("project/train.py:31 in main")).to_be_visible()
    expect(traceback.get_by_text("torch/inner.py:5")).to_be_visible()
    expect(traceback.get_by_text("torch/outer.py:5")).to_be_hidden()
    traceback.get_by_text("2 frames in libraries").click()
    expect(traceback.get_by_text("torch/outer.py:5")).to_be_visible()

    expect(region(page, "Checks").locator(".check").first).to_have_text("foundcrashBad.")
    expect(region(page, "Checks")).to_contain_text("does not applydead_unitsThe model has no activation.")
    expect(region(page, "Experiments")).to_contain_text("passedbatch_leakOther samples move no prediction.")
    region(page, "Experiments").get_by_role("link", name="future_leak").click()
    picture = page.get_by_role("img", name="The prediction at position by the input at position: 1 leak")
    picture.locator(".dependence-leak").hover(force=True)
    expect(page.get_by_text("position 0 moved, and may not, with the input at position 4.")).to_be_visible()
    assert [picture.locator(f".dependence-{kind}").count() for kind in ("moved", "forbidden")] == [6, 2]
    assert_fits(page)


def test_a_hangs_stacks_and_each_ranks_time_memory_and_evaluations(page, visit):
    visit("hang")
    expect(region(page, "Stack of rank 1")).to_contain_text("train.py:20 in mainnext(batches)")
    expect(region(page, "Stack of ranks 0, 2-3")).to_contain_text("step 30, waiting in all_reduce of [8]")
    press(page, "Show 1 more stack")
    expect(region(page, "Stack of ranks 0-3, thread logger")).to_be_visible()

    time = region(page, "Time of a step")
    expect(time.get_by_role("table")).to_contain_text("The mean step of rank 1: 100 msdata70 ms70%")
    time.get_by_role("img", name="The mean step of rank 2").hover()
    expect(time.get_by_role("row", name="waiting for ranks")).to_contain_text("70 ms70%")
    time.get_by_role("img", name="near step 11").hover()
    expect(time.get_by_role("table")).to_contain_text("300 msdata210 ms70%")
    expect(region(page, "Memory, in MiB")).to_contain_text("host 130 MiB")

    expect(page.get_by_role("group", name="Scalar").get_by_role("button")).to_have_text(["loss1", "eval_loss3.63"])
    chart = page.get_by_role("img", name="loss and eval_loss over the steps").locator(".u-over")
    chart.hover(position={"x": chart.bounding_box()["width"] * 19.5 / 30, "y": 20})
    expect(page.locator(".tooltip")).to_have_text("step 19loss 1eval_loss 2.38")
    assert_fits(page)


def test_each_guilty_sample_is_its_own_row_and_image(page, visit):
    visit("images")
    sample = region(page, "Guilty sample")
    for name, row, colour in (("Sample 70", 1, [255, 0, 0, 255]), ("Sample 12", 3, [0, 0, 255, 255])):
        press(sample, name)
        expect(sample).to_contain_text(re.compile(rf"row {row} of the saved batch.*int64\[\]{100 + row}$"))
        assert colour_at(sample.get_by_role("img", name="batch.0 as an image"), 0.5) == colour
    assert_fits(page)


def test_the_heat_map_leaves_empty_the_steps_that_a_budget_left_out(page, visit):
    visit("budget")
    expect(page.get_by_text("statistics in about 6 of 2,000 steps")).to_be_visible()
    heat = page.get_by_role("application")
    assert [colour_at(heat.locator("canvas"), step / 2000)[3] for step in (514, 540, 1500, 1538)] == [255, 0, 0, 255]
    heat.hover(position={"x": heat.bounding_box()["width"] * 0.7, "y": 5})
    expect(heat).to_contain_text("at step 1,536")


def test_a_history_draws_no_line_across_left_out_steps_and_leads_to_a_recorded_one(page, serve, root):
    page.goto(f"{serve(root).url}#/run/tensors?run=budget&name=fc1:output&step=700")
    chart = page.get_by_role("img", name="Size over the steps").locator("canvas")
    has_line = """(it, [from, to]) => it.getContext('2d').getImageData(from * it.width, 0, (to - from) * it.width,
        it.height).data.some((blue, at, all) => at % 4 == 2 && blue - all[at - 2] > 100)"""
    assert [chart.evaluate(has_line, span) for span in ([0.2, 0.35], [0.4, 0.7])] == [True, False]
    expect(page.get_by_text("The budget left step 700 without statistics.")).to_be_visible()
    page.get_by_role("link", name="Go to step 512").click()
    expect(page.get_by_role("heading", name="At step 512")).to_be_visible()
