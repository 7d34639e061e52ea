"""The user's own Python files that the job has loaded."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from traindbg.capture.lineage.values import attributes_of
from traindbg.store.masking import is_secret_file, mask_text

MAX_FILES = 2000
MAX_FILE_BYTES = 512 << 10
MAX_TEXT_BYTES = 4 << 20  # Of all files. Further ones get a hash only.
OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_NOT_THE_USERS = (OUR_FOLDER, os.path.dirname(os.__file__) + os.sep, os.path.join(sys.prefix, "bin", ""))


def is_users_file(file: object) -> bool:
    if type(file) is not str or file.startswith(_NOT_THE_USERS) or not os.path.isabs(file):
        return False
    return not any(word in file for word in ("site-packages", "dist-packages", "torchinductor", "_remote_module_"))


def users_modules() -> Iterator[dict[str, Any]]:
    """The variables of each."""
    for module in sys.modules.copy().values():
        with suppress(AttributeError):
            if is_users_file(object.__getattribute__(module, "__dict__").get("__file__")):
                yield attributes_of(module)


class Sources:
    def __init__(self, folder: str, repository: str | None) -> None:
        self.hashes: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        self._folder, self._top = folder, os.path.join(repository or folder, "")
        self._seen: set[str] = set()
        self._module_count = 0
        self._room = MAX_TEXT_BYTES

    def texts(self, secrets: Collection[str]) -> dict[str, str]:
        """Without the secrets that have become known since a file was read."""
        texts = dict(self._texts)
        for secret in secrets:
            texts |= {name: mask_text(text, [secret], is_python=True) for name, text in texts.items() if secret in text}
        return texts

    def read_new(self, secrets: Collection[str]) -> bool:
        """Each file is read once, since what ran is the file before any edit. True if there was a new one."""
        if self._module_count == (count := len(sys.modules)):
            return False
        self._module_count, before = count, len(self.hashes)
        for variables in users_modules():
            file = variables["__file__"]
            is_source = file.endswith(".py") or variables.get("__name__") == "__main__"
            if is_source and file not in self._seen and len(self._seen) < MAX_FILES:
                self._seen.add(file)
                with suppress(OSError):
                    self._read(os.path.realpath(file), secrets)
        return len(self.hashes) > before

    def _read(self, file: str, secrets: Collection[str]) -> None:
        name = os.path.relpath(file, self._folder) if file.startswith(self._top) else file
        if is_secret_file(name) or not os.path.isfile(file):
            return
        with open(file, "rb") as stream:
            content = stream.read(MAX_TEXT_BYTES)
        if len(content) <= min(MAX_FILE_BYTES, self._room):
            self._room -= len(content)
            self._texts[name] = mask_text(content.decode(errors="replace"), secrets, is_python=True)
            content = self._texts[name].encode()  # A hash of the real text would let a weak password be guessed.
        self.hashes[name] = hashlib.sha256(content).hexdigest()
