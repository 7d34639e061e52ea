"""The real server, on a thread of the test's process."""

import threading

import pytest

from traindbg.server.root import Root
from traindbg.server.serving import Site


@pytest.fixture
def serve():
    """`serve(root)` gives a `Site`, which has a `url` and a `token`."""
    started = []

    def start(root, **options):
        site = Site(Root(root), port=0, **options)
        thread = threading.Thread(target=site.serve, daemon=True)
        thread.start()
        started.append((site, thread))
        return site

    yield start
    for site, thread in started:
        site.stop()
        thread.join()
