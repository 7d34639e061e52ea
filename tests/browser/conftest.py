"""Real Chromium against a real server. A test fails if its page logs an error, or asks another host for anything."""

import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from server.serving import serve  # noqa: F401 (a fixture)

PATIENCE_MS = 30_000
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


def find_chromium():
    names = [os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"]
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        pytest.skip("The browser tests need Chromium: install it, or set CHROMIUM to its path.")
    return found


# Not for the session: Playwright keeps an event loop running, and other tests want to start their own.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=QUIET)


@pytest.fixture
def console_errors():
    """A test that provokes a refusal checks this list, and clears it."""
    return []


@pytest.fixture
def page(browser, console_errors):
    context = browser.new_context(viewport={"width": 1366, "height": 768})
    context.set_default_timeout(PATIENCE_MS)
    page = context.new_page()

    def note_request(request):
        if urlsplit(request.url).hostname not in (None, "127.0.0.1", "localhost"):
            console_errors.append(f"asked for {request.url}")

    page.on("console", lambda message: message.type == "error" and console_errors.append(message.text))
    page.on("pageerror", lambda error: console_errors.append(str(error)))
    page.on("request", note_request)
    yield page
    errors = list(console_errors)
    context.close()
    assert errors == []
