"""When an asynchronous op on a CPU really ended.

XLA writes an op's `end:` mark from a callback, on the thread that finished it. That thread first goes on with the ops
that waited for the result, so the mark can come after many of them. The op had ended when the first of those began.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

# A thread takes up to 30 µs from one op to the next. A longer break is work that has no event, or sleep.
_BREAK_PS = 50_000_000


class _Launch(NamedTuple):
    start: int
    end: int
    device: str


class HostThread:
    """The ops that one thread launched, and with no device, any other spans in which it was busy. In picoseconds."""

    def __init__(self, launches: list[tuple[int, int, str]]) -> None:
        self._launches = sorted(map(_Launch._make, launches))
        self._starts = [launch.start for launch in self._launches]
        self._stretches = list(self._unbroken_stretches())

    def _unbroken_stretches(self) -> Iterator[tuple[int, int]]:
        """For each launch, the index of the first in its stretch, and when the stretch has ended so far."""
        first = busy_until = 0
        for index, launch in enumerate(self._launches):
            if launch.start - busy_until > _BREAK_PS:
                first = index
            busy_until = max(busy_until, launch.end)
            yield first, busy_until

    def true_end(self, mark: int, launched_until: int, device: str) -> int:
        """Of an op whose `end:` mark is on this thread."""
        count = bisect.bisect_left(self._starts, mark)
        if not count:
            return mark
        first, busy_until = self._stretches[count - 1]
        if mark - busy_until > _BREAK_PS:
            return mark
        since_launch = range(max(first, bisect.bisect_left(self._starts, launched_until)), count)
        return next((self._starts[index] for index in since_launch if self._launches[index].device == device), mark)
