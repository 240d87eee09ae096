"""Drops what a loop carries and nothing reads, as XLA's WhileLoopSimplifier does, and the work that only fed it."""

from profilers.costs.movement import VIEWS
from profilers.model.fusion.roles import Role, role
from refine.ir.graph import CASE, WHILE, Block, Op, Tensor, reads
from refine.support.reachability import reachable


def without_dead_carries(main: Block) -> Block:
    """The same block if there are none."""
    if not any(op.name in (WHILE, CASE) for op in main.ops):
        return main
    liveness = _Liveness(main)
    is_all_live = all(tensor.id in liveness.live for loop in liveness.loops for tensor in loop.bodies[1].arguments)
    return main if is_all_live else _pruned(main, liveness.live)


class _Liveness:
    """An op that nothing read to begin with counts as live: that is how the program was written."""

    def __init__(self, main: Block) -> None:
        self.loops: list[Op] = []
        self._needs: dict[int, list[int]] = {}
        self._read: set[int] = set()
        self._roots = list(main.results)
        self._visit(main)
        self.live = set(reachable(self._needs, (tensor.id for tensor in self._roots)))

    def _visit(self, block: Block) -> None:
        self._read.update(tensor.id for tensor in block.results)
        for op in reversed(block.ops):
            is_unread = self._read.isdisjoint([tensor.id for tensor in op.results])
            if op.name == WHILE:
                self._visit_loop(op, is_unread)
            elif op.name == CASE:
                self._roots += [*op.operands, *op.results]
                for branch in op.bodies:
                    self._roots += branch.results
                    self._visit(branch)
            elif is_unread or not _is_pure(op):
                self._roots += [*reads(op), *op.results]
            else:
                for tensor in op.results:
                    self._needs[tensor.id] = [needed.id for needed in reads(op)]
            for tensor in op.operands:
                self._read.add(tensor.id)

    def _visit_loop(self, loop: Op, is_unread: bool) -> None:
        self.loops.append(loop)
        condition, body = loop.bodies
        for index, carried in enumerate(body.arguments):
            self._needs[loop.results[index].id] = self._needs[condition.arguments[index].id] = [carried.id]
            self._needs[carried.id] = [loop.operands[index].id, body.results[index].id]
        self._roots += condition.results
        if is_unread:
            self._roots += loop.results
        self._visit(condition)
        self._visit(body)


def _is_pure(op: Op) -> bool:
    """Collectives are not, because the timeline still has them."""
    return op.name in VIEWS or role(op) in (Role.LOOP, Role.REDUCE, Role.UPDATE, Role.MATMUL)


def _pruned(block: Block, live: set[int]) -> Block:
    ops = []
    for op in block.ops:
        if op.name == WHILE:
            ops.append(_with_live_carries(op, live))
        elif op.name == CASE:
            ops.append(op._replace(bodies=tuple(_pruned(branch, live) for branch in op.bodies)))
        elif not op.results or any(tensor.id in live for tensor in op.results):
            ops.append(op)
    return block._replace(ops=tuple(ops))


def _with_live_carries(loop: Op, live: set[int]) -> Op:
    condition, body = (_pruned(block, live) for block in loop.bodies)
    indices = [index for index, tensor in enumerate(body.arguments) if tensor.id in live]

    def kept(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(tensors[index] for index in indices)

    condition = condition._replace(arguments=kept(condition.arguments))
    body = body._replace(arguments=kept(body.arguments), results=kept(body.results))
    return loop._replace(operands=kept(loop.operands), results=kept(loop.results), bodies=(condition, body))
