"""Where something about a folder is kept, outside that folder."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Literal

import platformdirs


def place_for(kind: Literal["cache", "data"], subject: str, folder: Path) -> Path:
    chosen = os.environ.get(f"XDG_{kind.upper()}_HOME")  # Older versions of platformdirs ignore it on macOS.
    usual = platformdirs.user_cache_path if kind == "cache" else platformdirs.user_data_path
    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
    return (Path(chosen, "traindbg") if chosen else usual("traindbg")) / subject / f"{name}.json"
