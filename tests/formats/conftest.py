import json

import pytest

from traindbg.cli.main import main


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Where this test's indexes go. The kernel's own cache stays where it is."""
    root = tmp_path_factory.mktemp("cache") / "indexes"
    monkeypatch.setattr("traindbg.formats.cache._cache_root", lambda: root)
    return root


@pytest.fixture
def ask(capsys):
    """Runs a command with `--json`."""

    def run(*words):
        status = main([*map(str, words), "--json"])
        printed = capsys.readouterr()
        assert status in (0, 1), printed.err
        return json.loads(printed.out, parse_constant=lambda name: pytest.fail(f"{name} is not strict JSON"))

    return run
