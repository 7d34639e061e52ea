from browser.pages import settle
from compatibility.stored_runs import unpack
from playwright.sync_api import expect

from traindbg.cli.main import main

# Each tab, with something that it shows only once it has its answer.
TABS = {
    "overview?": ".heat-map",
    "graph?": ".node",
    "tensors?step=2&model=Net&name=fc1:output&": ".statistics",
    "watches?watch=tensor_too_large+max_gt=0.1&": "td:has-text('fc1')",
    "lineage?": "text=Hyperparameters",
    "live?": "main .stack",
}


def test_runs_of_format_1_open_in_every_page(page, serve, tmp_path):
    def shows(selector):
        expect(page.locator(selector).first).to_be_visible()
        settle(page)
        expect(page.get_by_role("alert")).to_have_count(0)

    runs = unpack(tmp_path)
    page.goto(serve(runs).url)
    shows("td:has-text('halted')")
    home = page.url.partition("#")[0]
    for tab, selector in TABS.items():
        page.goto(f"{home}#/run/{tab}run=halted")
        shows(selector)
    for name in ("killed", "ranks"):
        page.goto(f"{home}#/run/overview?run={name}")
        expect(page.get_by_role("banner")).to_contain_text("12 steps")
        shows(".heat-map")
    page.goto(f"{home}#/compare?a=halted&b=killed")
    shows("text=Differing in step")

    assert main(["report", str(runs / "halted"), "--html", str(tmp_path / "page.html")]) == 0
    page.goto((tmp_path / "page.html").as_uri())
    shows(".heat-map")
