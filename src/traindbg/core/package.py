"""Where traindbg's own code lies, so that its frames and files are never taken for the user's."""

import os
from types import ModuleType
from typing import TypeVar

Base = TypeVar("Base", bound=type)

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
RELAY = "<traindbg>"  # The name of our frames that carry their caller's file and line, for warnings to point at.


def subclasses_in(package: ModuleType, base: Base) -> list[Base]:
    """Imports each file of one of our packages, and returns the public subclasses of `base` that they define."""
    from importlib import import_module
    from pkgutil import iter_modules

    modules = [import_module(f"{package.__name__}.{each.name}") for each in iter_modules(package.__path__)]
    own = ((module, value) for module in modules for name, value in vars(module).items() if name[0] != "_")
    classes = [value for module, value in own if isinstance(value, type) and value.__module__ == module.__name__]
    return [each for each in classes if base in each.__mro__[1:]]  # type: ignore[misc]
