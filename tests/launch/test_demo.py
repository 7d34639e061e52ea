"""The demo's healthy twin. The packaging test runs the faulty one."""

from pathlib import Path

import pytest

DEMO = Path(__file__).resolve().parents[2] / "examples/digits.py"


@pytest.mark.slow
def test_the_fixed_demo_is_silent_and_unchanged(project):
    job = project.assert_same_as_python(DEMO, "--fixed")
    assert "nan" not in job.stdout and "lost:" not in job.stderr
    report = project.report()
    assert (report["run"]["state"], report["run"]["steps"], report["findings"]) == ("finished", 300, [])
