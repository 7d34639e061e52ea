"""Processes that the job starts run as they would without traindbg."""

import os
import signal

import pytest

SHOW_START = """
import sys
print(sys.path, getattr(sys.modules.get("sitecustomize"), "__file__", None))
print([name for name in ("numpy", "json", "dataclasses") if name in sys.modules])
"""


@pytest.mark.parametrize("own", [None, "print('mine')", "import missing_module"])
def test_a_child_starts_as_usual_with_the_users_sitecustomize(project, own):
    if own is not None:
        project.write("site/sitecustomize.py", own)
    project.write("child.py", SHOW_START)
    project.write("train.py", "import subprocess, sys; subprocess.run([sys.executable, 'child.py'])")
    project.assert_same_as_python("train.py", env=os.environ | {"PYTHONPATH": str(project.root / "site")})
    assert project.report()["run"]["ranks"] == 1


def test_a_program_that_is_not_python_is_refused(project):
    job = project.run("sh", "train.sh")
    assert job.returncode == 2 and "not a Python program" in job.stderr


def test_record_every_must_be_positive(project):
    job = project.run("--record-every", "0", project.write("train.py"))
    assert job.returncode == 2 and "from 1" in job.stderr


def test_sigterm_is_delayed_but_unchanged(project):
    project.write(
        "train.py",
        """
        import multiprocessing, os, signal, time
        from traindbg.launch.termination import before_termination

        before_termination(lambda: print("saved", flush=True))
        print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        child.terminate()
        child.join()
        print(child.exitcode, flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)
        """,
    )
    job = project.python("train.py")
    assert (job.returncode, job.stdout.split()) == (-signal.SIGTERM, ["True", "-15", "saved"])


def test_a_pool_is_never_left_waiting_for_a_halted_worker(project):
    project.write(
        "train.py",
        """
        import multiprocessing, torch

        def trial(value):
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            model(torch.full((3, 2), value)).sum().backward()
            optimizer.step()

        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(trial, [torch.nan]))
        """,
    )
    job = project.run("train.py")
    assert (job.returncode, job.stdout) == (0, "[None]\n")
    assert [finding["kind"] for finding in project.report()["findings"]] == ["non_finite"]
