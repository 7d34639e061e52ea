"""A target ends as it would under python, and the run is closed after it."""

import signal

import pytest

ENDINGS = {
    "exit": ("sys.exit()", 0, "finished"),
    "exit with a number": ("sys.exit(7)", 7, "finished"),
    "exit with a message": ("atexit.register(print, 'later', file=sys.stderr); sys.exit('no data')", 1, "finished"),
    "exception": ("def load():\n    1 / 0\nload()", 1, "failed"),
    "cause": ("try:\n    {}[0]\nexcept KeyError as error:\n    raise ValueError from error", 1, "failed"),
    "broken pipe": ("raise BrokenPipeError", 1, "failed"),
    "missing import": ("import not_installed", 1, "failed"),
    "syntax error": ("x = = 1", 1, "failed"),
    "ctrl-c": ("atexit.register(print, 'cleaned up'); raise KeyboardInterrupt", -signal.SIGINT, "failed"),
    "hook": ("sys.excepthook = lambda *error: traceback.print_exception(*error); 1 / 0", 1, "failed"),
    "hook exits": ("sys.excepthook = lambda *error: sys.exit(9); 1 / 0", 9, "failed"),
    "hook exits at ctrl-c": ("sys.excepthook = lambda *error: sys.exit(1); raise KeyboardInterrupt", 1, "failed"),
    "hook raises": ("sys.excepthook = lambda *error: {}[0]; 1 / 0", 1, "failed"),
    "closed stdout": ("sys.stdout.close()", 0, "finished"),
    "stderr sent to stdout": ("sys.stderr = sys.stdout", 0, "finished"),
    "os._exit": ("os._exit(5)", 5, "killed"),
    "sigterm": ("os.kill(os.getpid(), 15)", -signal.SIGTERM, "killed"),
}


@pytest.mark.parametrize(("code", "status", "state"), ENDINGS.values(), ids=ENDINGS)
def test_ending(project, code, status, state):
    project.write("train.py", f"import atexit, os, sys, traceback\nprint('started')\n{code}\n")
    assert project.assert_same_as_python("train.py").returncode == status
    assert project.state() == state


def test_traceback_of_a_module(project):
    project.write("train.py", "1 / 0")
    assert "ZeroDivisionError" in project.assert_same_as_python("-m", "train").stderr


@pytest.mark.parametrize("command", ["-m missing", "-m missing.train", "empty"])
def test_nothing_to_run_leaves_no_folder(project, command):
    (project.root / "empty").mkdir()
    assert project.assert_same_as_python(*command.split()).returncode == 1
    assert not (project.root / "run").exists()


def test_the_report_comes_after_threads_and_atexit(project):
    project.write(
        "train.py",
        """
        import atexit, sys, threading

        def late():
            threading.main_thread().join()
            print("thread", file=sys.stderr)

        atexit.register(print, "atexit", file=sys.stderr)
        threading.Thread(target=late).start()
        """,
    )
    assert project.assert_same_as_python("train.py").stderr.startswith("thread\natexit\n")


def test_files_left_open_are_flushed(project):
    project.write("train.py", "log = open('log.txt', 'w'); log.write('kept'); raise KeyboardInterrupt")
    project.run("train.py")
    assert (project.root / "log.txt").read_text() == "kept"
