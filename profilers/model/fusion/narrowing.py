"""A TPU multiplies f32 in bf16 by default, so what only matmuls read is stored so: XLA's BFloat16Propagation."""

from collections import defaultdict

from profilers.costs.contractions import matmul_dtype
from refine.ir.graph import CASE, WHILE, Block, Op, Tensor, nested, reads, with_tensors
from refine.support.reachability import reachable

_MOVES = frozenset(
    {"reshape", "transpose", "broadcast_in_dim", "slice", "dynamic_slice", "dynamic_update_slice", "gather"}
    | {"concatenate", "pad", "reverse", "copy"}
)


def with_narrow_operands(main: Block) -> Block:
    """The same block if it has no such matmul."""
    if not any(map(_rounds_its_operands, nested(main.ops))):
        return main
    wide = _Precision(main).wide

    def narrowed(tensor: Tensor) -> Tensor:
        if tensor.dtype != "f32" or tensor.size <= 1 or tensor.id in wide:
            return tensor
        return tensor._replace(dtype="bf16", nbytes=tensor.nbytes // 2)

    return with_tensors(main, narrowed)


def _rounds_its_operands(op: Op) -> bool:
    return op.kind in ("dot_general", "convolution") and matmul_dtype(op)[0] == "tf32"


class _Precision:
    """`wide` has the ids of the tensors that keep their type. Collectives do, since the timeline has their bytes."""

    def __init__(self, main: Block) -> None:
        self._implied: dict[int, list[int]] = defaultdict(list)  # by a tensor, those that are wide if it is
        self._roots = [*main.arguments, *main.results]
        self._visit(main)
        self.wide = set(reachable(self._implied, (tensor.id for tensor in self._roots)))

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.name == WHILE:
                self._visit_loop(op)
            elif op.kind == "optimization_barrier":
                for pair in zip(op.operands, op.results, strict=True):
                    self._share_a_buffer(*pair)
            elif op.comm or op.target or op.name == CASE:
                inside = (tensor for inner in nested((op,)) for tensor in (*inner.operands, *inner.results))
                self._roots += [*reads(op), *inside, *(tensor for body in op.bodies for tensor in body.arguments)]
            elif op.kind in _MOVES:
                self._implied[op.result.id] += [tensor.id for tensor in op.operands]
                if op.kind in ("reshape", "dynamic_update_slice"):
                    self._share_a_buffer(op.operands[0], op.result)
            elif not _rounds_its_operands(op):
                self._roots += reads(op)

    def _visit_loop(self, loop: Op) -> None:
        condition, body = loop.bodies
        for carry in zip(loop.operands, condition.arguments, body.arguments, body.results, loop.results, strict=True):
            self._share_a_buffer(*carry)
        self._visit(condition)
        self._visit(body)

    def _share_a_buffer(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self._implied[tensor.id] += [other.id for other in tensors]
