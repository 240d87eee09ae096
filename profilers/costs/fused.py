"""The cost of several ops that run as one kernel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from profilers.costs.cost import Cost, total
from profilers.costs.movement import SELECTING, VIEWS
from refine.ir.graph import CONSTANT, FUSION, Op, Tensor

_SELECTING = frozenset(SELECTING)
_VIEWS = frozenset(VIEWS)
IN_PLACE = frozenset({"stablehlo.dynamic_update_slice", "stablehlo.scatter"})

CostOf = Callable[[Op], Cost]


class KernelTraffic(NamedTuple):
    read: dict[int, float]  # bytes, by the id of each input
    written: dict[int, int]  # bytes, by the id of each output
    shares: list[tuple[Op, float]]  # how much of each op's result is needed


def traffic(ops: Sequence[Op], outputs: Sequence[Tensor], costs: CostOf) -> KernelTraffic:
    """Of `ops`, given in program order, of which only inputs and `outputs` touch memory.

    A slice needs only a share of its operand, and so only that share of the work and the reads before it. An update in
    place writes only what it changes, also when a reshape stands between it and the output.
    """
    needed = {tensor.id: 1.0 for tensor in outputs}
    written = {tensor.id: tensor.nbytes for tensor in outputs}
    output_of = {tensor.id: tensor.id for tensor in outputs}
    inputs: dict[int, Tensor] = {}
    shares = []
    for op in reversed(ops):
        share = 0.0
        for tensor in op.results:
            share = max(share, needed.pop(tensor.id, 0.0))
            inputs.pop(tensor.id, None)
        shares.append((op, share))
        operand_shares = [share] * len(op.operands)
        if op.name in _SELECTING:
            operand_shares[0] = share * op.result.size / max(op.operands[0].size, 1)
        elif op.name in _VIEWS and op.result.id in output_of:
            output_of[op.operands[0].id] = output_of[op.result.id]
        elif op.name in IN_PLACE and op.result.id in output_of:
            changed = written[output_of[op.result.id]] = costs(op).bytes_written
            operand_shares[0] = changed / max(op.result.nbytes, 1) if op.kind == "scatter" else 0.0
        elif op.name == FUSION:
            body = op.bodies[0]
            inner = traffic(body.ops, body.results, costs)
            operand_shares = [share * inner.read.get(arg.id, 0) / max(arg.nbytes, 1) for arg in body.arguments]
            for result, inner_result in zip(op.results, body.results, strict=True):
                if result.id in output_of:
                    written[output_of[result.id]] = inner.written[inner_result.id]
        for tensor, operand_share in zip(op.operands, operand_shares, strict=True):
            inputs[tensor.id] = tensor
            needed[tensor.id] = min(1.0, needed.get(tensor.id, 0.0) + operand_share)
    read = {tensor.id: tensor.nbytes * needed[tensor.id] for tensor in inputs.values() if tensor.size > 1}
    return KernelTraffic(read, written, shares)


def fused_cost(ops: Sequence[Op], outputs: Sequence[Tensor], costs: CostOf) -> Cost:
    moved = traffic(ops, outputs, costs)
    work = total((costs(op), share) for op, share in moved.shares)
    return work.with_traffic(round(sum(moved.read.values())), sum(moved.written.values()))


def fusion_cost(op: Op, costs: CostOf) -> Cost:
    """A fusion that XLA made. Its arithmetic is counted in full."""
    moved = traffic([op], op.results, costs)
    parts = [costs(inner) for inner in op.bodies[0].ops if inner.name != CONSTANT]
    # A kernel inside may fetch its blocks more than once, or have a declared time.
    calls = total((cost, 1) for cost in parts if cost.basis)
    declared = [cost.time_s for cost in parts if cost.time_s is not None]
    return total((cost, 1) for cost in parts)._replace(
        bytes_read=max(round(sum(moved.read.values())), calls.bytes_read),
        bytes_written=max(sum(moved.written.values()), calls.bytes_written),
        time_s=sum(declared) if declared else None,
        warnings=tuple(warning for cost in parts for warning in cost.warnings),
    )
