"""Where each tensor's data comes from and goes to, through loops, conditionals and fusions."""

from collections import defaultdict
from collections.abc import Sequence

from profilers.costs.fused import IN_PLACE
from profilers.costs.movement import REARRANGING, SELECTING, VIEWS
from refine.ir.graph import CASE, CUSTOM_CALL, DONE, FUSION, WHILE, Block, Graph, Op, Tensor

_HANDING_ON = frozenset({DONE, "stablehlo.optimization_barrier"})
_COPYING = frozenset({*VIEWS, *REARRANGING, *SELECTING, "stablehlo.convert", "mhlo.copy", "stablehlo.reduce_precision"})
_CONTRACTIONS = ("dot_general", "convolution", "ragged_dot")

Edges = dict[int, list[int]]


class Lineage:
    """Tensors are named by their ids."""

    def __init__(self, graph: Graph) -> None:
        self.producer: dict[int, Op] = {}
        self.readers: dict[int, list[Op]] = defaultdict(list)
        self.contractions: list[Op] = []  # with the custom calls of several operands, which are mostly such
        self.same: Edges = defaultdict(list)  # to the tensors that are the same buffer, seen from another block
        self.copies: Edges = defaultdict(list)  # to those with its values or some of them, moved, cast or scaled
        self.sources: Edges = defaultdict(list)  # back to all that it is computed from
        self._visit(graph.main)

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.name in (WHILE, CASE, FUSION):
                self._visit_bodies(op)
            elif op.name in _HANDING_ON:
                self._join(op.operands, op.results)
            else:
                self._visit_plain(op)
            self.producer.update((tensor.id, op) for tensor in op.results)

    def _visit_bodies(self, op: Op) -> None:
        for body in op.bodies[1:] if op.name == WHILE else op.bodies:
            if op.name != CASE:
                self._join(op.operands, body.arguments)
            if op.name == WHILE:
                self._join(body.results, body.arguments)
            self._join(body.results, op.results)
            self._visit(body)

    def _visit_plain(self, op: Op) -> None:
        for tensor in op.operands:
            self.readers[tensor.id].append(op)
        if op.comm and len(op.operands) == len(op.results):
            for operand, result in zip(op.operands, op.results, strict=True):
                self.sources[result.id].append(operand.id)
                self.copies[operand.id].append(result.id)
            return
        for result in op.results:
            self.sources[result.id] += [tensor.id for tensor in op.operands]
        if op.kind in _CONTRACTIONS or (op.name == CUSTOM_CALL and len(op.operands) > 1):
            self.contractions.append(op)
        elif op.operands and op.results and (op.name in _COPYING or op.name in IN_PLACE or self._is_scaling(op)):
            self.copies[op.operands[0].id].append(op.result.id)

    def _is_scaling(self, op: Op) -> bool:
        factor = self.producer.get(op.operands[-1].id)
        return op.kind == "multiply" and factor is not None and factor.kind == "broadcast_in_dim"

    def _join(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
        for old, new in zip(before, after, strict=False):
            self.same[old.id].append(new.id)
            self.copies[old.id].append(new.id)
            self.sources[new.id].append(old.id)
