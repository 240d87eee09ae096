"""Keeps tensors in a TPU's on-chip memory between kernels, as XLA's MemorySpaceAssignment does.

A tensor that stays there from the kernel that writes it to the last that reads it never touches the HBM.
"""

from collections import defaultdict
from itertools import pairwise

from profilers.costs.fused import CostOf, traffic
from profilers.costs.movement import SELECTING
from profilers.model.fusion.plan import VMEM, Kernel, KernelPlan, without_traffic
from refine.ir.graph import CUSTOM_CALL, WHILE, Tensor

# Chosen on the studied programs of benchmarks/fusion.py. The rest is the kernels' own scratch memory.
_USABLE_SHARE = 0.75
_LONGEST_STAY = 32  # in kernels
# They run beside other kernels for long, so their buffers would hold the room too long.
_FROM_HBM = ("all_gather", "reduce_scatter")
_LEAST_TRIPS = 3  # for a loop to keep what it carries on the chip


def with_vmem(plan: KernelPlan, vmem_bytes: float, costs: CostOf, is_repeated: bool = False) -> KernelPlan:
    placement = _Placement(plan, vmem_bytes * _USABLE_SHARE, costs)
    if is_repeated:
        placement.keep_across_iterations()
    kernels = []
    for index, kernel in enumerate(plan.kernels):
        if kernel.bodies:
            is_loop = kernel.hero.name == WHILE
            bodies = [(with_vmem(b, vmem_bytes, costs, is_loop and n >= _LEAST_TRIPS), n) for b, n in kernel.bodies]
            kernel = kernel._replace(bodies=tuple(bodies))
        reads = {tensor.id for tensor in kernel.inputs if placement.is_read_on_chip(tensor, index)}
        writes = {tensor.id for tensor in kernel.outputs if placement.stays_on_chip(tensor)}
        kernel = without_traffic(kernel, reads | writes, costs)
        if writes and not kernel.reuses:
            outputs = (tensor._replace(space=VMEM) if tensor.id in writes else tensor for tensor in kernel.outputs)
            kernel = kernel._replace(outputs=tuple(outputs))
        kernels.append(kernel)
    return plan._replace(kernels=tuple(kernels))


class _Placement:
    """Gives the room to the shortest stays first. A stay is from one use of a buffer to the next."""

    def __init__(self, plan: KernelPlan, room: float, costs: CostOf) -> None:
        self._plan, self._costs = plan, costs
        self._made = {tensor.id for kernel in plan.kernels for tensor in kernel.outputs}
        self._free = [room] * len(plan.kernels)
        self._buffer_of: dict[int, int] = {}
        self._sizes: dict[int, int] = {}
        self._uses: dict[int, list[int]] = defaultdict(list)
        self._held: dict[int, set[int]] = defaultdict(set)  # the kernels during which each buffer is on the chip
        self._hits: set[tuple[int, int]] = set()  # (buffer, kernel)
        self._in_hbm: set[int] = set()  # the buffers that something other than a plain kernel needs there
        self._pinned: set[int] = set()
        for index, kernel in enumerate(plan.kernels):
            self._note_uses(index, kernel)
        self._returned = {self._buffer(tensor) for tensor in plan.results}
        stays = [(last - first, first, buffer) for buffer, uses in self._uses.items() for first, last in pairwise(uses)]
        for length, first, buffer in sorted(stays):
            if length <= _LONGEST_STAY and self._reserve(buffer, range(first, first + length + 1)):
                self._hits.add((buffer, first + length))

    def keep_across_iterations(self) -> None:
        """What each iteration reads whole, such as a recurrent weight or the carried state, is fetched only once."""
        plan = self._plan
        successor = {before.id: after for before, after in zip(plan.arguments, plan.results, strict=False)}
        for buffer in sorted(self._sizes.keys() - self._made - self._in_hbm, key=self._sizes.__getitem__):
            if self._reserve(buffer, range(len(plan.kernels))):
                self._pinned.add(buffer)
                if buffer in successor:
                    self._pinned.add(self._buffer(successor[buffer]))

    def is_read_on_chip(self, tensor: Tensor, index: int) -> bool:
        return self._buffer(tensor) in self._pinned or (self._buffer(tensor), index) in self._hits

    def stays_on_chip(self, output: Tensor) -> bool:
        buffer = self._buffer(output)
        if buffer in self._pinned:
            return True
        if buffer in self._in_hbm or buffer in self._returned or len(self._uses[buffer]) < 2:
            return False
        return all((buffer, index) in self._hits for index in self._uses[buffer][1:])

    def _buffer(self, tensor: Tensor) -> int:
        return self._buffer_of.get(tensor.id, tensor.id)

    def _note_uses(self, index: int, kernel: Kernel) -> None:
        for source, output in zip(kernel.reuses, kernel.outputs, strict=False):
            self._buffer_of[output.id] = self._buffer(source)
        tensors = {self._buffer(tensor): tensor for tensor in (*kernel.inputs, *kernel.outputs)}
        if kernel.bodies or kernel.hero.name == CUSTOM_CALL or kernel.hero.kind in _FROM_HBM:
            self._in_hbm.update(tensors)
            return
        if kernel.cost is None and not kernel.hero.comm:
            return
        updated = {self._buffer(tensor) for tensor in kernel.reuses} if kernel.cost else set()
        self._in_hbm |= updated
        sliced = self._read_in_part(kernel)
        for buffer, tensor in tensors.items():
            if tensor.space:
                self._in_hbm.add(buffer)
            elif buffer not in updated and buffer not in sliced and tensor.size > 1:
                self._sizes[buffer] = tensor.nbytes
                self._uses[buffer].append(index)

    def _read_in_part(self, kernel: Kernel) -> set[int]:
        """The tensors from outside the block, such as a scan's stacked weights, of which the kernel needs a slice."""
        if not any(op.name in SELECTING for op in kernel.ops):
            return set()
        read = traffic(kernel.ops, kernel.outputs, self._costs).read
        outside = (tensor for tensor in kernel.inputs if tensor.id not in self._made)
        return {tensor.id for tensor in outside if read.get(tensor.id, 0) < tensor.nbytes}

    def _reserve(self, buffer: int, span: range) -> bool:
        size, held = self._sizes[buffer], self._held[buffer]
        steps = [step for step in span if step not in held]
        if any(self._free[step] < size for step in steps):
            return False
        for step in steps:
            self._free[step] -= size
        held.update(steps)
        return True
