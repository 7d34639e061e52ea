import subprocess
import sys
from pathlib import Path

import pytest

FAULTS = Path(__file__).parents[2] / "benchmarks" / "faults.py"


@pytest.mark.skipif(sys.platform != "linux", reason="It forks a process that has loaded torch.")
def test_signals_and_failing_disks_cost_neither_the_run_nor_the_weights():
    command = [sys.executable, FAULTS, "--kills=4", "--others=1", "--untimed"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("met:") >= 6
