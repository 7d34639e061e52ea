import gc
import os
import signal

import pytest

# Tests run side by side, and jobs are compared to the bit.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def folder(tmp_path):
    """For runs made in this process. An earlier test's optimizer must not count as this job's."""
    gc.collect()
    yield tmp_path
    gc.collect()
    gc.freeze()


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and a test that presses Ctrl-C would then wait for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)
