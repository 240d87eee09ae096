"""The kernels that a block becomes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from profilers.costs.cost import Cost
from profilers.costs.fused import CostOf, traffic
from refine.ir.graph import Op, Tensor
from refine.ir.scopes import is_backward

VMEM = "vmem"  # the `space` of a tensor that is in a TPU's on-chip memory


class Kernel(NamedTuple):
    """One launch. Collectives, barriers, loops and conditionals are here too, for their buffers, with no cost."""

    ops: tuple[Op, ...]
    hero: Op  # the op that it is named after and charged to
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    cost: Cost | None  # None when nothing is launched
    reuses: tuple[Tensor, ...] = ()  # the inputs whose buffers the first outputs take, in order
    bodies: tuple[tuple["KernelPlan", int], ...] = ()  # with how often each runs, which is never for an untaken branch


class KernelPlan(NamedTuple):
    arguments: tuple[Tensor, ...]
    kernels: tuple[Kernel, ...]
    results: tuple[Tensor, ...]
    style: "Style | None" = None  # None if it was not fused by us
    is_scheduled: bool = False  # the kernels are in the compiler's own order


class Style(NamedTuple):
    """What a back end can fuse, beyond chains of elementwise ops and the reductions that they feed."""

    multi_output: bool = True  # kernels that read the same tensor become one
    around_matmuls: bool = False  # a matmul takes in the elementwise ops before and after it
    normalisations: bool = False  # a softmax or a norm is one kernel, which holds a row at a time
    gathers: bool = True  # a gather of rows joins its consumers. A TPU's is a transfer of its own
    skips_fills: bool = False  # a scan's outputs are allocated, and not first filled with zeros
    rounds_f32: bool = False  # its matmuls take f32 as bf16, unless they ask for more precision
    memory_bytes: float = math.inf  # the device's, within which the compiler reorders kernels to hide collectives
    vmem_bytes: float = 0  # on-chip memory in which the compiler keeps tensors between kernels
    # XLA's CPU back end hands reductions and matmuls to a library that wants plain row-major operands, never computes a
    # division or a transcendental twice, and orders kernels for concurrency instead of memory.
    host: bool = False


STYLES = {
    "gpu": Style(normalisations=True),
    "tpu": Style(around_matmuls=True, gathers=False, skips_fills=True, rounds_f32=True),
    "cpu": Style(multi_output=False, host=True),
}


def launches(plan: KernelPlan, count: int = 1) -> Iterator[tuple[Kernel, Cost, int]]:
    """Each kernel that is launched, with its cost and how often."""
    for kernel in plan.kernels:
        if kernel.cost is not None:
            yield kernel, kernel.cost, count
        for body, times in kernel.bodies:
            if times:
                yield from launches(body, count * times)


def without_traffic(kernel: Kernel, tensor_ids: set[int], costs: CostOf) -> Kernel:
    """The kernel, when some of its inputs and outputs are not in the device's main memory."""
    if kernel.cost is None or not tensor_ids or not kernel.outputs:
        return kernel
    moved = traffic(kernel.ops, kernel.outputs, costs)
    read = kernel.cost.bytes_read - round(sum(moved.read.get(tensor_id, 0) for tensor_id in tensor_ids))
    written = kernel.cost.bytes_written - sum(moved.written.get(tensor_id, 0) for tensor_id in tensor_ids)
    return kernel._replace(cost=kernel.cost._replace(bytes_read=max(read, 0), bytes_written=max(written, 0)))


def is_modelled_training(plan: KernelPlan) -> bool:
    """Whether it is like the steps that whole-step parameters are fitted on: gradients, in our own fusion and order."""
    return not plan.is_scheduled and any(is_backward(kernel.hero.scope) for kernel, _, _ in launches(plan))
