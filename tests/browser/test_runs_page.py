import gc
import re

import pytest
import torch
from playwright.sync_api import expect
from store.recording import record
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import traindbg
from traindbg.lineage.labels import Labels, read_labels

RATES = (0.001, 0.01, 0.1)
MARKUP = "<img src=x onerror=alert(1)>"


def train(folder, rate):
    gc.collect()
    torch.manual_seed(0)
    features = torch.randn(32, 4)
    with traindbg.watch(folder):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        for batch, targets in DataLoader(TensorDataset(features, features[:, :1]), batch_size=4):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch), targets).backward()
            optimizer.step()


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    for rate in RATES:
        train(root / f"rate-{rate}", rate)
    (root / "broken").mkdir()
    (root / "broken/run.json").write_text("{")
    return root


def listed(page):
    return page.locator(".run-table").get_by_role("link")


def test_runs_are_filtered_sorted_and_labelled(page, serve, sweep, console_errors):
    page.goto(serve(sweep).url)
    expect(page.get_by_role("row", name="broken")).to_contain_text("cut short or damaged")
    expect(page.get_by_role("columnheader", name="learning_rate")).to_be_visible()
    expect(page.get_by_role("columnheader", name="batch_size")).to_have_count(0)

    field = page.get_by_label("Add a filter")
    field.fill("learnig_rate<0.05")
    field.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("learning_rate")
    assert "400" in console_errors.pop()
    field.fill("learning_rate<0.05")
    field.press("Enter")
    expect(listed(page)).to_have_text(["rate-0.01", "rate-0.001"])
    page.get_by_role("button", name="learning_rate", exact=True).click()
    expect(listed(page)).to_have_text(["rate-0.001", "rate-0.01"])

    page.get_by_role("button", name="Edit the labels of rate-0.01").press("Enter")
    page.get_by_label("Remark").fill(MARKUP)
    page.get_by_label("Tags").fill("best, <b>bold</b>")
    page.get_by_label("Tags").press("Enter")
    page.get_by_role("button", name="<b>bold</b>").click()
    page.reload()
    expect(listed(page)).to_have_text(["rate-0.01"])
    expect(page.get_by_text(MARKUP)).to_be_visible()
    assert read_labels(sweep / "rate-0.01") == Labels(["best", "<b>bold</b>"], MARKUP)


def test_a_brush_narrows_the_table_and_dims_the_other_lines(page, serve, sweep):
    page.goto(serve(sweep).url)
    expect(page.get_by_role("region", name="What matters for")).to_contain_text("Too few runs")
    axis = page.get_by_label("Axis learning_rate").bounding_box()
    page.mouse.move(axis["x"] + 10, axis["y"] + 2)
    page.mouse.down()
    page.mouse.move(axis["x"] + 10, axis["y"] + 0.6 * axis["height"])
    page.mouse.up()
    expect(listed(page)).to_have_text(["rate-0.1", "rate-0.01"])
    page.reload()
    expect(page.locator(".plot-dimmed")).to_have_text(re.compile("rate-0.001"))
    page.get_by_role("button", name="Remove the filter learning_rate in 0.01, 0.1").click()
    expect(listed(page)).to_have_count(4)


def test_two_runs_are_compared(page, serve, sweep):
    page.goto(serve(sweep).url)
    for rate in RATES:  # The last two count.
        page.get_by_label(f"Compare rate-{rate}", exact=True).check()
    page.get_by_role("button", name="Compare").click()
    first = page.get_by_role("region", name="First difference")
    expect(first).to_contain_text("learning_rate is 0.01 in A and 0.1 in B")
    expect(page.get_by_role("row", name="learning_rate 0.01 0.1")).to_be_visible()
    expect(page.get_by_role("img", name="loss of both runs")).to_be_visible()
    page.get_by_role("button", name="Swap the runs").click()
    expect(first).to_contain_text("learning_rate is 0.1 in A and 0.01 in B")
    first.get_by_role("link", name="in B").click()
    expect(page.get_by_role("region", name="At step 1")).to_be_visible()

    page.get_by_role("link", name="Lineage").click()
    stages = page.get_by_role("region", name="Training data").locator(".dataset-stage > b")
    expect(stages).to_have_text(["TensorDataset", "DataLoader"])


def test_a_record_is_checked_page_by_page(page, serve, tmp_path):
    record(tmp_path / "run", steps=110)  # The maximum is 2 ** (step % 50).
    page.goto(f"{serve(tmp_path).url}#/run/watches?run=run")
    page.get_by_label("max_gt").fill("1000")
    page.get_by_label("max_gt").press("Enter")
    expect(page.get_by_role("region", name="Watchpoints")).to_contain_text("80 hitssteps 10 to 99")
    page.get_by_role("button", name="Next page").click()
    page.reload()
    steps = page.locator(".watch-hits td:first-child")
    expect(steps).to_have_text([str(step) for step in range(70, 100)])
    page.get_by_label("Only this step").fill("11")
    expect(page.locator(".watch-hits tbody tr")).to_have_text([re.compile("max_gt 2048")])
    page.get_by_role("link", name="fc1:output").click()
    expect(page.get_by_role("region", name="At step 11")).to_be_visible()


def test_an_empty_folder_says_how_to_record_a_run(page, serve, tmp_path):
    page.goto(serve(tmp_path).url)
    expect(page.get_by_text("No runs here yet")).to_be_visible()
