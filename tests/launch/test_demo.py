"""The demo's healthy twin. The packaging test runs the faulty one."""

from pathlib import Path

DEMO = Path(__file__).resolve().parents[2] / "examples/digits.py"


def test_the_fixed_demo_is_silent_and_unchanged(project):
    assert "nan" not in project.assert_same_as_python(DEMO, "--fixed").stdout
    report = project.report()
    assert (report["run"]["state"], report["run"]["steps"], report["findings"]) == ("finished", 300, [])
