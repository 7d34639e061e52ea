"""A named queue, bounded in items and in bytes, that counts what its bounds cost."""

import threading
from collections import deque
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Generic, TypeVar

Item = TypeVar("Item")

DEFAULT_DEPTH = 128
DEFAULT_BYTE_BUDGET = 64 << 20


class Policy(Enum):
    """What a full endpoint does with one more item."""

    FIFO = "fifo"  # The producer waits a bounded time, and then the new item is dropped.
    OVERWRITE = "overwrite"  # The oldest items go.


class Action(IntEnum):
    """What an endpoint's items are for."""

    DEFAULT = 0  # Data on its way to disk.
    CONTROL = 1  # Orders to the job.
    STATUS = 2  # News for its viewers.
    SCHED = 3  # Orders that every rank carries out at the same step.


@dataclass(frozen=True)
class Counters:
    """How full an endpoint is, and how often it has been too full."""

    fill: int
    fill_bytes: int
    waits: int
    drops: int


class Endpoint(Generic[Item]):
    """Hands items to one consumer. One that takes them in batches is woken early only when room runs short."""

    def __init__(
        self,
        name: str,
        *,
        depth: int = DEFAULT_DEPTH,
        byte_budget: int = DEFAULT_BYTE_BUDGET,
        policy: Policy = Policy.FIFO,
        action: Action = Action.DEFAULT,
        max_wait: float = 1.0,
    ) -> None:
        if depth < 1 or byte_budget < 1:
            raise ValueError(f"Endpoint {name!r} needs a positive depth and byte budget, not {depth}, {byte_budget}.")
        self.name = name
        self.depth = depth
        self.byte_budget = byte_budget
        self.policy = policy
        self.action = action
        self.max_wait = max_wait
        self._items: deque[tuple[Item, int]] = deque()
        self._bytes = 0
        self._waits = 0
        self._drops = 0
        self._stalled = False  # A wait has timed out, and nothing has been taken since.
        self._urgent = False  # `take_all` should not wait.
        self._takers = 0  # Threads that wait in `take`.
        self._lock = threading.RLock()  # Reentrant, because a signal handler can interrupt `put`.
        self._changed = threading.Condition(self._lock)

    @property
    def counters(self) -> Counters:
        with self._lock:
            return Counters(len(self._items), self._bytes, self._waits, self._drops)

    @property
    def is_empty(self) -> bool:
        """Takes no lock, so the job's thread can ask at every step."""
        return not self._items

    def put(self, item: Item, size: int = 0, *, force: bool = False) -> bool:
        """Queue `item`, and say whether that worked. `force` ignores the bounds, for rare markers."""
        with self._lock:
            if not (self._fits(size) or force or self._make_room(size)):
                self._drops += 1
                return False
            self._items.append((item, size))
            self._bytes += size
            if not self._urgent and (2 * len(self._items) >= self.depth or 2 * self._bytes >= self.byte_budget):
                self._hurry()
            elif self._takers:
                self._changed.notify_all()
            return True

    def take(self, timeout: float = 0.0) -> Item | None:
        """The oldest item, as soon as there is one. None after `timeout` seconds without one."""
        with self._lock:
            self._takers += 1
            try:
                self._changed.wait_for(lambda: self._items, timeout)
            finally:
                self._takers -= 1
            if not self._items:
                self._urgent = False
                return None
            item, size = self._items.popleft()
            self._bytes -= size
            self._urgent = self._stalled = False
            self._changed.notify_all()
            return item

    def take_all(self, after: float = 0.0) -> list[Item]:
        """Everything queued, oldest first, after `after` seconds, or sooner if half full or woken."""
        with self._lock:
            self._changed.wait_for(lambda: self._urgent, after)
            taken, self._items, self._bytes = self._items, deque(), 0
            self._urgent = self._stalled = False
            self._changed.notify_all()
        return [item for item, _ in taken]

    def peek_all(self) -> list[Item]:
        """Everything queued, oldest first. It stays queued."""
        with self._lock:
            return [item for item, _ in self._items.copy()]

    def wake(self) -> None:
        """End the consumer's current or next wait in `take_all`."""
        with self._lock:
            self._hurry()

    def _hurry(self) -> None:
        self._urgent = True
        self._changed.notify_all()

    def _fits(self, size: int) -> bool:
        # An item larger than the whole budget travels alone.
        return not self._items or (len(self._items) < self.depth and self._bytes + size <= self.byte_budget)

    def _make_room(self, size: int) -> bool:
        if self.policy is Policy.OVERWRITE:
            while not self._fits(size):
                self._bytes -= self._items.popleft()[1]
                self._drops += 1
            return True
        if self._stalled:
            return False
        self._waits += 1
        self._hurry()
        self._stalled = not self._changed.wait_for(lambda: self._fits(size), self.max_wait)
        return not self._stalled
