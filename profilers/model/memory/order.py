"""The orders in which a compiler might run a block's kernels."""

import heapq
import math
from collections.abc import Sequence
from itertools import pairwise

from profilers.model.fusion.plan import Kernel, KernelPlan
from profilers.model.memory.buffers import Buffers
from refine.ir.graph import HOST, TO_HOST


def candidate_orders(buffers: Buffers, is_frugal: bool) -> list[Sequence[int]]:
    """XLA's DefaultMemoryScheduler tries several and keeps the one that needs least memory."""
    plan = buffers.plan
    if plan.is_scheduled:
        return [range(len(plan.kernels))]
    if plan.style and plan.style.host:
        return [_breadth_first(plan)]
    producer = {tensor.id: index for index, kernel in enumerate(plan.kernels) for tensor in kernel.outputs}
    parents = [[producer[tensor.id] for tensor in kernel.inputs if tensor.id in producer] for kernel in plan.kernels]
    as_written = _just_in_time(plan, producer, parents)
    if not is_frugal or _has_one_order(plan, parents):
        return [as_written]
    listed = _ListScheduler(buffers, as_written, parents).order()
    return [as_written] if listed == as_written else [as_written, listed]


def _has_one_order(plan: KernelPlan, parents: list[list[int]]) -> bool:
    """Whether each kernel needs the one before it. Those on scalars, such as a loop's counter, do not matter."""
    large = [index for index, kernel in enumerate(plan.kernels) if kernel.bodies or _handles_arrays(kernel)]
    return all(before in parents[index] for before, index in pairwise(large))


def _handles_arrays(kernel: Kernel) -> bool:
    return any(tensor.size > 1 for tensor in (*kernel.outputs, *kernel.inputs))


def _just_in_time(plan: KernelPlan, producer: dict[int, int], parents: list[list[int]]) -> list[int]:
    """The program's order, but weights are cast, gathered or fetched only when they are needed, as depth first.

    What goes to the host goes as soon as it is made.
    """
    deferred: set[int] = set()
    position: list[float] = list(range(len(plan.kernels)))
    for index, kernel in enumerate(plan.kernels):
        made = (producer[tensor.id] for tensor in kernel.inputs if tensor.id in producer and tensor.space != HOST)
        if kernel.hero.comm and kernel.hero.comm.kind == TO_HOST:
            position[index] = max((position[parent] for parent in parents[index]), default=index)
        elif not (kernel.bodies or (kernel.cost and kernel.cost.matmul_flops)) and deferred.issuperset(made):
            deferred.add(index)
    first_reader: dict[int, float] = {}
    for index in reversed(range(len(plan.kernels))):
        if index in deferred:
            position[index] = first_reader.get(index, position[index])
        for parent in parents[index]:
            first_reader[parent] = min(first_reader.get(parent, math.inf), position[index])
    return sorted(range(len(position)), key=position.__getitem__)


def _breadth_first(plan: KernelPlan) -> Sequence[int]:
    """XLA's BFScheduler, which its CPU back end uses."""
    depths: dict[int, int] = {}
    levels = []
    for kernel in plan.kernels:
        level = max((depths.get(tensor.id, 0) for tensor in kernel.inputs), default=0)
        levels.append(level)
        depths.update((tensor.id, level + 1) for tensor in kernel.outputs)
    return sorted(range(len(levels)), key=levels.__getitem__)


class _ListScheduler:
    """Of the kernels that are ready, always the one that frees most and takes least, as in XLA's ListScheduler."""

    def __init__(self, buffers: Buffers, guide: Sequence[int], parents: list[list[int]]) -> None:
        kernels = buffers.plan.kernels
        self._buffers = buffers
        self._rank = {index: rank for rank, index in enumerate(guide)}
        self._sizes = {
            buffer: tensor.nbytes
            for buffer, tensor in buffers.tensors.items()
            if buffer not in buffers.results and tensor.space != HOST
        }
        self._waiting_for = list(map(set, parents))
        self._consumers: list[list[int]] = [[] for _ in kernels]
        self._users: dict[int, set[int]] = {buffer: set() for buffer in self._sizes}  # those that have yet to run
        for index in range(len(kernels)):
            for parent in self._waiting_for[index]:
                self._consumers[parent].append(index)
            for buffer in buffers.touched[index] & self._sizes.keys():
                self._users[buffer].add(index)

    def order(self) -> list[int]:
        ready = sorted(self._priority(index) for index, parents in enumerate(self._waiting_for) if not parents)
        order: dict[int, None] = {}
        while ready:
            _, _, index = heapq.heappop(ready)
            if index in order:
                continue
            order[index] = None
            for affected in self._run(index):
                if not self._waiting_for[affected]:
                    heapq.heappush(ready, self._priority(affected))
        return list(order)

    def _run(self, index: int) -> list[int]:
        """Gives the kernels that may now be ready, or free more."""
        affected = list(self._consumers[index])
        for consumer in affected:
            self._waiting_for[consumer].discard(index)
        for buffer in self._buffers.touched[index] & self._sizes.keys():
            self._users[buffer].discard(index)
            if len(self._users[buffer]) == 1:
                affected += self._users[buffer]
        return affected

    def _priority(self, index: int) -> tuple[int, int, int]:
        taken = sum(self._sizes.get(buffer, 0) for buffer in self._buffers.created[index])
        freed = sum(
            self._sizes[buffer] for buffer in self._buffers.touched[index] if len(self._users.get(buffer, ())) == 1
        )
        # Among those that only take, the program's order is the best guide to what is needed next.
        return min(taken - freed, 1), self._rank[index], index
