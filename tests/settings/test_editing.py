import threading
from pathlib import Path

import pytest

from traindbg.settings.properties import Properties

FILE = Path("traindbg.conf")


def test_set_makes_the_file_and_get_reads_it(config):
    config("set", "dump-step", "7|0")
    config("set", "watch", "recommended", "tensor_overflow then halt")
    config("set", "ge.exec.enableDump", "1")
    assert (
        FILE.read_text() == "dump_step=7|0\nwatch=recommended\nwatch=tensor_overflow then halt\nge.exec.enableDump=1\n"
    )
    assert [config("get", key) for key in ("dump_step", "ge.exec.enableDump", "pdb")] == ["0|7\n", "1\n", "off\n"]


def test_edits_leave_the_rest_of_the_file_as_it_is(config):
    real = Path("real.conf")
    real.write_bytes("# Mine.\r\ndumpStep=1\r\n\r\n  dumpStep = 2 \r\nslip=1\r\n# End.".encode("utf-8-sig"))
    real.chmod(0o600)
    FILE.symlink_to(real)
    config("set", "dump_step", "3")
    config("set", "pdb", "on")
    config("unset", "slip")
    assert real.read_bytes() == "# Mine.\r\n\r\n  dumpStep = 3\r\n# End.\r\npdb=on\r\n".encode("utf-8-sig")
    assert FILE.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["dump_stpe", "1"], "dump_step"),
        (["dump_step", "soon"], "soon"),
        (["dump_step", "1", "2"], "one value"),
        (["watch", "tensor_overflwo"], "tensor_overflow"),
        (["out", "run\npdb=on"], "one line"),
        (["pdb", "on", "--config", "acl.json"], "JSON"),
        (["pdb", "on", "--config", "missing/my.conf"], "Cannot write"),
    ],
)
def test_a_refused_edit_writes_nothing(config, tmp_path, words, cause):
    assert cause in config.refusal("set", *words)
    assert list(tmp_path.iterdir()) == []


def test_a_value_that_a_variable_beats_is_mentioned(config, monkeypatch):
    monkeypatch.setenv("TRAINDBG_PDB", "0")
    config("set", "pdb", "on")
    assert "TRAINDBG_PDB" in config.messages


def test_a_value_keeps_further_delimiters_and_hashes():
    assert Properties("a=b=c # d\n", "file").get("a") == "b=c # d"


def test_threads_can_set_at_once():
    properties = Properties("", "file")

    def count(key):
        for number in range(500):
            properties.set(key, str(number))

    threads = [threading.Thread(target=count, args=(key,)) for key in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted((each.key, each.value) for each in properties.all()) == [(key, "499") for key in "abcd"]
