"""A target starts as it would under python."""

import os
import py_compile
import sys
import zipfile
from pathlib import Path

import pytest

PROBE = Path(__file__).with_name("probe.py").read_text()


@pytest.fixture
def probes(project):
    for name in ("probe.py", "code/probe.py", "package/__main__.py", "package/train.py", "__main__.py"):
        project.write(name, PROBE)
    project.write("package/__init__.py", "import sys; print('importing', sys.argv)")
    (project.root / "link.py").symlink_to("code/probe.py")
    py_compile.compile(project.root / "probe.py", project.root / "compiled.pyc")
    with zipfile.ZipFile(project.root / "app.zip", "w") as archive:
        archive.writestr("__main__.py", PROBE)
    return project


@pytest.mark.parametrize(
    "command",
    [
        "probe.py",
        "./code/../code/probe.py",
        "link.py",
        "compiled.pyc",
        "package",
        ".",
        "app.zip",
        "-m probe",
        "-m package",
        "-m package.train a b",
        "probe.py --help -- --out x -m y --pdb --version",
        "probe.py -- a --",
        "-m probe -- -h",
    ],
)
def test_probe_sees_no_difference(probes, command):
    assert "atexit: True" in probes.assert_same_as_python(*command.split()).stdout


def test_absolute_path(probes):
    probes.assert_same_as_python(probes.root / "code/probe.py")


@pytest.mark.parametrize(("command", "plain"), [("-mprobe a", "-m probe a"), ("-- probe.py -- a", "-- probe.py -- a")])
def test_other_spellings(probes, command, plain):
    def without_orig_argv(job):
        return [line for line in job.stdout.splitlines() if not line.startswith("orig_argv")]

    assert without_orig_argv(probes.run(*command.split())) == without_orig_argv(probes.python(*plain.split()))


@pytest.mark.parametrize("flags", [[], ["-I"], ["-u", "-W", "error"]])
@pytest.mark.parametrize("target", ["code/probe.py", "package"])
def test_python_dash_m_traindbg(probes, flags, target):
    probes.write("argparse.py", "raise SystemExit('not the real argparse')")
    job = probes.python(*flags, "-m", "traindbg", "run", target)
    assert (job.returncode, job.stdout) == (0, probes.python(*flags, target).stdout), job.stderr


@pytest.mark.skipif(sys.version_info < (3, 11), reason="PYTHONSAFEPATH is new in 3.11")
def test_safe_path(probes):
    probes.assert_same_as_python("code/probe.py", env=os.environ | {"PYTHONSAFEPATH": "1"})


@pytest.mark.parametrize(
    "source",
    [
        "# coding: latin-1\nprint(ascii('é'))\n".encode("latin-1"),
        "print(ascii('é'))\n".encode("utf-8-sig"),
        b"print(ascii('''a\r\nb'''))\r\nif True:\r\n    print(1)",
        b"",
    ],
    ids=["latin-1", "bom", "crlf", "empty"],
)
def test_encodings(project, source):
    assert project.assert_same_as_python(project.write("train.py", source)).returncode == 0


def test_stdin_is_the_scripts(project):
    assert project.assert_same_as_python(project.write("train.py", "print(input())"), input="hi\n").stdout == "hi\n"


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize("command", ["train.py", "-m train"])
def test_workers(project, method, command):
    project.write(
        "train.py",
        f"""
        import multiprocessing, sys

        def work():
            print(__name__, __file__, sys.argv, sys.path[0])

        if __name__ == "__main__":
            worker = multiprocessing.get_context({method!r}).Process(target=work)
            worker.start()
            worker.join()
            sys.exit(worker.exitcode)
        """,
    )
    assert project.assert_same_as_python(*command.split()).returncode == 0


def test_a_forked_child_leaves_the_run_alone(project):
    project.write(
        "train.py",
        """
        import os, sys
        if os.fork() == 0:
            raise ValueError("in the child")
        print(os.wait()[1])
        print("the child has ended", file=sys.stderr)
        """,
    )
    project.assert_same_as_python("train.py")
    assert project.state() == "finished"


@pytest.mark.parametrize("name", ["argparse", "dataclasses", "json", "pathlib", "profile", "rich", "token"])
def test_the_scripts_own_module_wins(project, name):
    project.write(f"{name}.py", "print('mine')")
    project.write("train.py", f"import {name}; print({name}.__file__)")
    if not project.python("train.py").stdout.startswith("mine"):
        pytest.skip(f"this interpreter loads {name} as it starts")
    assert "traindbg" in project.assert_same_as_python("train.py").stderr


def test_changing_directory_does_not_move_the_run(project):
    project.assert_same_as_python(project.write("code/train.py", "import os; os.chdir('code')"))
    assert project.state() == "finished"
    assert not (project.root / "code/run").exists()
