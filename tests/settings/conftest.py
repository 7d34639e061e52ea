import json
import os

import pytest

from traindbg.cli.main import main


@pytest.fixture(autouse=True)
def clean_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in [name for name in os.environ if name.startswith("TRAINDBG_")]:
        monkeypatch.delenv(variable)


class Config:
    """`traindbg config`, in this process."""

    def __init__(self, capsys):
        self._capsys = capsys
        self.messages = ""

    def __call__(self, *words):
        status = main(["config", *map(str, words)])
        printed, self.messages = self._capsys.readouterr()
        assert status == 0, self.messages
        return printed

    def rows(self, *words):
        return {row["key"]: row for row in json.loads(self("--json", *words))["settings"]}

    def changed(self, *words):
        return {key: row["value"] for key, row in self.rows(*words).items() if row["origin"] != "default"}

    def refusal(self, *words):
        status = main(["config", *map(str, words)])
        printed, message = self._capsys.readouterr()
        assert (status, printed, message.count("\n")) == (2, "", 1)
        return message


@pytest.fixture
def config(capsys):
    return Config(capsys)
