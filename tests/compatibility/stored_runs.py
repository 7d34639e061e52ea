"""Three runs as format 1 first wrote them: halted, killed, and of two ranks. The archive must never be made again."""

import tarfile
from pathlib import Path

NAMES = ("halted", "killed", "ranks")


def unpack(folder):
    """Returns the folder that holds them."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder / "runs"
