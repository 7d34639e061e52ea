"""When capture attaches, and what a halt does to the process."""

import pytest


@pytest.fixture
def faked(project):
    project.fake_torch_and_capture()
    return project


def test_attaches_once_right_after_the_import(faked):
    faked.write(
        "train.py",
        """
        import importlib.util, fake_capture
        importlib.util.find_spec("torch")
        print("before")
        import torch
        print("after")
        importlib.reload(torch)
        """,
    )
    job = faked.run("--on-fault=continue", "--pdb", "train.py")
    assert job.stdout.splitlines() == ["before", "attached continue True", "after", "detached None"]


def test_a_failed_import_of_torch_reads_as_under_python(faked):
    faked.write("torch.py", "raise OSError('libcudnn is missing')")
    faked.assert_same_as_python(faked.write("train.py", "import torch"))


def test_old_torch_runs_unwatched(project):
    project.fake_torch_and_capture(version="2.8.1+cpu")
    job = project.assert_same_as_python(project.write("train.py", "import fake_capture, torch; print('trained')"))
    assert "2.8.1+cpu" in job.stderr


def test_a_failure_to_attach_is_reported_and_harmless(faked):
    faked.write("train.py", "import fake_capture; fake_capture.module.attach = lambda *_: 1 / 0; import torch")
    assert "ZeroDivisionError" in faked.assert_same_as_python("train.py").stderr


HALTS = {
    "let through": "halt()",
    "swallowed": "with suppress(BaseException): halt()",
    "replaced by an exit": "try: halt()\nfinally: sys.exit(0)",
    "replaced by an error": "try: halt()\nfinally: 1 / 0",
    "in a thread": "threading.Thread(target=lambda: (threading.main_thread().join(), halt())).start()",
    "stuck": "with suppress(BaseException): halt()\nmodule.attachment.on_stuck()\nprint('went on')",
}


@pytest.mark.parametrize("code", HALTS.values(), ids=HALTS)
def test_a_halt_gives_status_3(faked, code):
    header = "import sys, threading\nfrom contextlib import suppress\nfrom fake_capture import *\nimport torch"
    job = faked.run(faked.write("train.py", f"{header}\nprint('training')\n{code}\n"))
    assert (job.returncode, faked.state()) == (3, "halted")
    assert "training" in job.stdout and "went on" not in job.stdout
    assert "halted" in job.stderr.lower()


def test_real_torch_shows_no_trace_of_us(project):
    for name in ("rich", "numba", "safetensors"):
        project.write(f"{name}.py", "print('my', __name__)")
    project.write(
        "train.py",
        """
        import os, sys
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        import rich, torch, safetensors
        print(torch.get_num_threads(), type(torch.__loader__), torch.__spec__.loader is torch.__loader__)
        print([finder for finder in sys.meta_path if "traindbg" in repr(finder)])

        class Broken(torch.nn.Module):
            def forward(self, x):
                raise ValueError("bad shape")

        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.ones(3, 2)).sum().backward()
        optimizer.step()
        try:
            torch.nn.Sequential(Broken())(torch.ones(1))
        except ValueError as error:
            raise RuntimeError("training failed") from error
        """,
    )
    assert "lost:" not in project.assert_same_as_python("train.py").stderr
    assert project.report()["run"]["steps"] == 1
