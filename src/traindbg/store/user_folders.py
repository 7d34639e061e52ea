"""traindbg's places in the user's cache and data folders."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Literal

Kind = Literal["cache", "data"]

UNUSED_SECONDS = 30 * 24 * 3600  # After which something cached is removed.


def user_folder(kind: Kind) -> Path:
    import platformdirs

    chosen = os.environ.get(f"XDG_{kind.upper()}_HOME")  # Older versions of platformdirs ignore it on macOS.
    usual = platformdirs.user_cache_path if kind == "cache" else platformdirs.user_data_path
    return (Path(chosen, "traindbg") if chosen else usual("traindbg")).absolute()


def place_for(kind: Kind, subject: str, folder: Path) -> Path:
    """Where something about a folder is kept, outside that folder."""
    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
    return user_folder(kind) / subject / f"{name}.json"
