"""A loop that only adds all-reduced values to a running sum can add them locally, and reduce once when it ends.

This is gradient accumulation. XLA leaves a reduce-scatter in the loop by default, since its sum would be unsharded.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from refine.ir.graph import CASE, CONSTANT, WHILE, Block, Graph, Op, Tensor, fresh_ids, nested, use_counts
from refine.passes.reductions import LINEAR_MOVES, is_sum, optimises_collectives
from refine.passes.target import Target


def hoist_all_reduces(graph: Graph, target: Target) -> Graph:
    """XLA's WhileLoopAllReduceCodeMotion."""
    if not optimises_collectives(graph, target) or not any(op.name == WHILE for op in nested(graph.main.ops)):
        return graph
    return graph._replace(main=_Hoister(graph).block(graph.main))


class _Hoister:
    def __init__(self, graph: Graph) -> None:
        self._ids = fresh_ids(graph)
        self._main = graph.main

    @cached_property
    def _zeros(self) -> set[int]:
        zeros: set[int] = set()
        for op in nested(self._main.ops):
            is_copy = op.kind in ("broadcast_in_dim", "copy", *LINEAR_MOVES) and op.operands[0].id in zeros
            if is_copy or (op.name == CONSTANT and op.value == 0):
                zeros.add(op.result.id)
        return zeros

    def block(self, block: Block) -> Block:
        """Inner loops come first, so a reduction leaves as many loops as only add it up."""
        ops: list[Op] = []
        for op in block.ops:
            if op.name in (WHILE, CASE):
                op = op._replace(bodies=tuple(map(self.block, op.bodies)))
            ops += self._loop(op) if op.name == WHILE and op.trips != 0 else [op]
        return block._replace(ops=tuple(ops))

    def _loop(self, loop: Op) -> list[Op]:
        condition, body = loop.bodies
        uses, condition_uses = use_counts(body), use_counts(condition)
        makers = {op.result.id: op for op in body.ops if len(op.results) == 1}
        initial, final = list(loop.operands), list(loop.results)
        before: list[Op] = []
        after: list[Op] = []
        unreduced: dict[int, Tensor] = {}  # by the id of the result that it replaces
        for index, (total, updated) in enumerate(zip(body.arguments, body.results, strict=True)):
            reductions = _added_reductions(total, updated, makers, uses)
            if not reductions or condition_uses[condition.arguments[index].id]:
                continue
            unreduced.update((reduction.result.id, reduction.operands[0]) for reduction in reductions)
            start, result = initial[index], final[index]
            final[index] = self._like(result)
            if start.id in self._zeros:
                after.append(_reduction_of(final[index], result, reductions[0]))
                continue
            # What the sum began with must not be added once for each device.
            initial[index], reduced = self._like(start), self._like(result)
            located = {"scope": reductions[0].scope, "source": reductions[0].source}
            before.append(Op(next(self._ids), CONSTANT, (), (initial[index],), {"value": 0}, (), **located))
            after.append(_reduction_of(final[index], reduced, reductions[0]))
            after.append(Op(next(self._ids), "stablehlo.add", (start, reduced), (result,), {}, (), **located))
        if not unreduced:
            return [loop]
        bodies = (condition, _without(body, unreduced))
        return [*before, loop._replace(operands=tuple(initial), results=tuple(final), bodies=bodies), *after]

    def _like(self, tensor: Tensor) -> Tensor:
        return tensor._replace(id=next(self._ids))


def _added_reductions(total: Tensor, updated: Tensor, makers: dict[int, Op], uses: Counter[int]) -> list[Op]:
    """The all-reduces, over the same devices, that are all that the body adds to a sum which it does not read."""
    terms = list(_terms(updated, makers, uses))
    if terms.count(total) != 1 or uses[total.id] != 1:
        return []
    reductions = []
    for term in terms:
        if term == total:
            continue
        while uses[term.id] == 1 and (move := makers.get(term.id)) and _keeps_sums(move):
            term = move.operands[0]
        reduction = makers.get(term.id)
        if reduction is None or uses[term.id] != 1 or not is_sum(reduction, "all_reduce"):
            return []
        reductions.append(reduction)
    groups = [reduction.comm.groups for reduction in reductions if reduction.comm]
    return reductions if all(other == groups[0] for other in groups) else []


def _terms(total: Tensor, makers: dict[int, Op], uses: Counter[int]) -> Iterator[Tensor]:
    pending = [total]
    while pending:
        tensor = pending.pop()
        maker = makers.get(tensor.id)
        if maker and maker.kind == "add" and uses[tensor.id] == 1:
            pending += maker.operands
        else:
            yield tensor


def _keeps_sums(op: Op) -> bool:
    if op.kind == "reduce":
        # Over axes of one element, as in a broadcast bias's gradient. XLA's simplifier makes it a reshape.
        return op.result.size == op.operands[0].size
    return op.kind in LINEAR_MOVES and op.result.is_float == op.operands[0].is_float


def _reduction_of(local: Tensor, result: Tensor, reduction: Op) -> Op:
    assert reduction.comm
    return reduction._replace(operands=(local,), results=(result,)).with_comm(
        reduction.comm._replace(nbytes=local.nbytes)
    )


def _without(body: Block, unreduced: dict[int, Tensor]) -> Block:
    ops = [
        op._replace(operands=tuple(unreduced.get(operand.id, operand) for operand in op.operands))
        for op in body.ops
        if not (op.results and op.results[0].id in unreduced)
    ]
    return body._replace(ops=tuple(ops))
