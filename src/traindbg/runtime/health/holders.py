"""Finds which of the job's variables hold tensors and graphs. It calls no method of the user's, and keeps nothing."""

from __future__ import annotations

import gc
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from traindbg.runtime.frames import Author, author_of, variables_of
from traindbg.runtime.health.introspection import Introspection
from traindbg.runtime.health.stacks import Visit

MOST_OBJECTS = 60_000
MOST_NODES = 100_000
_DEEPEST = 10
_SAMPLES = 16  # A longer container is judged by this many of its items.
_MOST_KEYS = 256
_MOST_ITEMS_COMPARED = 50_000
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_CONTAINERS = (list, tuple, deque, set, dict)
_MAY_BE_EMPTY = frozenset({*_CONTAINERS, OrderedDict})  # Each module has a dozen of the last, for its hooks.

Path = tuple[str, ...]  # A scope, a variable, and then steps such as ".total" and "[0]".


@dataclass(slots=True, eq=False)
class Holder:
    """A variable, or something that one leads to, with all that lies behind it. The amounts may be estimates."""

    path: Path
    parent: Holder | None
    owner: str = ""  # The class of the object that has it as an attribute.
    is_bounded: bool = False  # It lies in a container with a greatest length, or in a dataset.
    is_tensor: bool = False
    tensors: float = 0.0
    bytes: float = 0.0
    nodes: float = 0.0  # Of the graphs of finished steps.
    aliases: list[str] = field(default_factory=list)
    first: Callable[[], object] | None = None  # Of a long container, the tensor that it has held for longest.
    feeds_training: bool = False  # A loss is computed from what it took in long ago.

    @property
    def name(self) -> str:
        return "".join(self.path[1:])


class _Item(NamedTuple):
    value: Any
    holder: Holder
    weight: float  # How many items it stands for.
    depth: int
    is_sampled: bool


class Search:
    """One walk from the variables of a stack and of the user's modules, breadth first, so that paths are short."""

    def __init__(self, introspection: Introspection, fed: Collection[Any] = ()) -> None:
        """`fed` are the tensors that recent losses were computed from."""
        self.holders: dict[Path, Holder] = {}
        self.ran_out_of_nodes = False
        self._introspection, self._fed = introspection, {id(each) for each in fed}
        self._pending: deque[_Item] = deque()
        self._seen: dict[int, tuple[object, Holder]] = {}
        self._storages: dict[int, tuple[Holder, float]] = {}  # With the bytes that a sample of it stood for.
        self._nodes_left, self._comparisons_left = MOST_NODES, _MOST_ITEMS_COMPARED

    def run(self, visits: list[Visit]) -> Search:
        for scope, variables in _scopes(visits):
            for name, value in variables.items():
                if type(name) is str and not name.startswith("__"):
                    self._add_named(value, (scope, name), None, "", 0)
        while self._pending and len(self._seen) < MOST_OBJECTS:
            self._visit(self._pending.popleft())
        for holder in reversed(self.holders.values()):
            if (parent := holder.parent) is not None:
                parent.tensors += holder.tensors
                parent.bytes += holder.bytes
                parent.nodes += holder.nodes
        self.holders = {path: each for path, each in self.holders.items() if each.tensors}
        self._pending.clear()
        self._seen.clear()
        return self

    def _add_named(self, value: Any, path: Path, parent: Holder | None, owner: str, depth: int) -> None:
        if _holds_nothing(value) or path in self.holders:
            return
        if (known := self._seen.get(id(value))) is not None:
            known[1].aliases += [path[-1]] * (len(known[1].aliases) < 8 and known[1].path != path)
            return
        holder = self.holders[path] = Holder(path, parent, owner, parent is not None and parent.is_bounded)
        self._seen[id(value)] = value, holder
        self._pending.append(_Item(value, holder, 1.0, depth, False))

    def _visit(self, item: _Item) -> None:
        value, holder, weight, depth, is_sampled = item
        kind = type(value)
        if kind is np.ndarray and issubclass(type(value.base), self._introspection.tensor_type):
            value, kind = value.base, type(value.base)
        if issubclass(kind, self._introspection.tensor_type):
            self._count(value, item)
            return
        if depth >= _DEEPEST:
            return
        base = next((each for each in _CONTAINERS if issubclass(kind, each)), None)
        if not is_sampled and ((base is deque and deque.maxlen.__get__(value)) or self._introspection.is_dataset(kind)):
            holder.is_bounded = True
        children, share = list(_attributes(value)) if kind is not base else [], 1.0
        if base is not None and (length := base.__len__(value)):
            keys = list(islice(dict.keys(value), _MOST_KEYS + 1)) if base is dict else []
            if length <= _SAMPLES or (keys and length <= _MOST_KEYS and all(type(key) is str for key in keys)):
                labels = [
                    f"[{key!r}]" if type(key) in _PLAIN else f"[{at}]" for at, key in enumerate(keys or range(length))
                ]
                children += zip(labels, _items(value, base, 1), strict=False)
            else:
                picked = _items(value, base, length // _SAMPLES)
                children, share = [("", each) for each in picked], length / max(len(picked), 1)
                holder.feeds_training |= self._holds_what_was_fed(value, base, length)
                is_sampled = True
        for label, child in children:
            if not is_sampled:
                self._add_named(child, (*holder.path, label), holder, kind.__name__, depth + 1)
            elif type(child) not in _PLAIN and id(child) not in self._seen:
                self._seen[id(child)] = child, holder
                self._pending.append(_Item(child, holder, weight * share, depth + 1, True))

    def _count(self, tensor: Any, item: _Item) -> None:
        holder, weight = item.holder, item.weight
        holder.is_tensor = not item.is_sampled
        holder.tensors += weight
        if item.is_sampled and holder.first is None:
            holder.first = self._introspection.weak_reference(tensor)
        storage, size = self._introspection.storage_of(tensor)
        if (known := self._storages.get(storage)) is None:
            holder.bytes += weight * size
            self._storages[storage] = holder, (weight - 1) * size
        elif known[0] is holder:  # Views of one large tensor, which is there only once.
            holder.bytes -= known[1]
            self._storages[storage] = holder, 0.0
        nodes = self._introspection.old_nodes(tensor, self._nodes_left)
        holder.nodes += weight * nodes
        self._nodes_left -= nodes
        self.ran_out_of_nodes = self._nodes_left <= 0

    def _holds_what_was_fed(self, container: Any, base: Any, length: int) -> bool:
        if not self._fed or length > self._comparisons_left:
            return False
        items = _items(container, base, 1)[: length * 3 // 4]
        if not items or type(items[0]) in _PLAIN:
            return False
        self._comparisons_left -= length
        for _ in range(3):  # The items, their fields, and the fields of those that have a `__dict__`.
            if not self._fed.isdisjoint(map(id, items)):
                return True
            records = (each for each in items if not issubclass(type(each), (type, ModuleType, FunctionType)))
            items = gc.get_referents(*islice(records, _MOST_ITEMS_COMPARED))
        return False


def _items(container: Any, base: Any, stride: int) -> list[Any]:
    """In one call that runs no Python code, so no other thread changes the container meanwhile."""
    return list(islice(dict.values(container) if base is dict else base.__iter__(container), 0, None, stride))


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is FunctionType:
        if author_of(value.__code__.co_filename) is Author.USER:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            yield from ((f".{name}", each) for name, cell in cells for each in gc.get_referents(cell))
            names = value.__code__.co_varnames[: value.__code__.co_argcount][::-1]
            yield from zip((f".{name}" for name in names), (value.__defaults__ or ())[::-1], strict=False)
    elif kind is MethodType:
        yield ".__self__", value.__self__
    elif kind is partial:
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif issubclass(kind, type):
        if type.__dict__["__module__"].__get__(value) == "__main__":
            yield from _named(dict(type.__dict__["__dict__"].__get__(value)))
    elif not issubclass(kind, ModuleType) and not _is_ours(kind):
        for each in kind.__mro__:
            table = type.__dict__["__dict__"].__get__(each)
            if type(getter := table.get("__dict__")) in (GetSetDescriptorType, MemberDescriptorType):
                yield from _named(getter.__get__(value))
            for name, slot in table.items() if "__slots__" in table else ():
                with suppress(AttributeError):
                    yield from [(f".{name}", slot.__get__(value))] if type(slot) is MemberDescriptorType else ()


def _named(attributes: dict[Any, Any]) -> list[tuple[str, Any]]:
    pairs = list(islice(dict.items(attributes), _MOST_KEYS))
    return [(f".{name}", value) for name, value in pairs if type(name) is str and not _holds_nothing(value)]


def _holds_nothing(value: Any) -> bool:
    return (kind := type(value)) in _PLAIN or (kind in _MAY_BE_EMPTY and not value)


def _is_ours(kind: type) -> bool:
    return str(type.__dict__["__module__"].__get__(kind)).partition(".")[0] in ("traindbg", "logging")


def _scopes(visits: list[Visit]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The user's come first, so that a thing goes by the user's name for it."""
    users = [each for each in visits if each.author is Author.USER]
    spaces = {id(each.frame.f_globals): each.frame.f_globals for each in users}
    modules = (vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType)
    for space in modules:
        if type(file := space.get("__file__")) is str and author_of(file) is Author.USER:
            spaces.setdefault(id(space), space)
    yield from ((f"<module> {space.get('__name__')}", dict(space)) for space in spaces.values())
    for each in (*users, *(each for each in visits if each.author is Author.LIBRARY)):
        if each.site.code.co_name != "<module>":
            yield f"{each.site.code.co_name} {each.site.code.co_filename}", variables_of(each.frame)
