"""What a GPU's matmul does as it loads and stores its tiles, as XLA's GemmFusion and GemmRewriter decide it."""

import math
from collections import Counter

from profilers.costs.movement import SELECTING
from profilers.model.fusion.dataflow import Dataflow, Group
from profilers.model.fusion.roles import Role
from refine.ir import dtypes
from refine.ir.graph import Op, Tensor

_SELECTING = frozenset(SELECTING)
_ADDRESSING = ("transpose", "broadcast_in_dim", "slice", "dynamic_slice")
_DEQUANTISING = ("multiply", "subtract")
_EPILOGUE = ("add", "subtract", "multiply", "maximum", "select", "convert", "negate", *_ADDRESSING)
_MOST_EPILOGUE_OPS = 8
_QUANTISED_BITS = 8
_LARGEST_MERGED = 64 * 2**20  # bytes: xla_gpu_dot_merger_threshold_mb


def is_matrix_vector(op: Op) -> bool:
    """XLA's DotStrengthReduction writes it as a multiplication and a sum, which take in any producer."""
    if op.kind != "dot_general":
        return False
    dims = op.dot_dims
    sides = (dims.lhs_batch + dims.lhs_contracting, dims.rhs_batch + dims.rhs_contracting)
    for tensor, shared in zip(op.operands, sides, strict=False):
        if tensor.size == math.prod([tensor.shape[axis] for axis in shared]):
            return True
    return False


def stored_dtype(flow: Dataflow, group: Group, operand: Tensor) -> str:
    """The type in which a matmul reads an operand, if all that it does on the way is to move, convert and scale it."""
    source = operand
    while (producer := flow.producer.get(source.id)) in group.members:
        op = flow.ops[producer]
        if op.kind in _DEQUANTISING:
            unspread = [tensor for tensor in op.operands if flow.kind_of_producer(tensor) != "broadcast_in_dim"]
            if len(unspread) != 1:
                return operand.dtype
            source = unspread[0]
        elif op.kind in (*_ADDRESSING, "convert", "gather"):
            source = op.operands[0]
        else:
            return operand.dtype
    return operand.dtype if source.dtype == "i1" else source.dtype


def _sides(dot: Op) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """Each operand's id, and the axes along which it is contracted."""
    return (dot.operands[0].id, dot.dot_dims.lhs_contracting), (dot.operands[1].id, dot.dot_dims.rhs_contracting)


class GpuMatmuls:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._loadable: set[int] = set()  # the ops that read no more than they give, and need little arithmetic
        self._from_memory: set[int] = set()  # those of them that have only such ops between them and memory
        self._dequantised: set[int] = set()  # tensors' ids
        self._generated: set[int] = set()  # those of the tensors that come from no large one, as a one-hot matrix does
        self._sharers = Counter(side for op in flow.ops if op.kind == "dot_general" for side in _sides(op))
        for index, op in enumerate(flow.ops):
            if flow.roles[index] is Role.LOOP and self._can_load(op):
                self._loadable.add(index)
                if op.result.id in self._generated or self._is_at_hand(op.operands[0].id):
                    self._from_memory.add(index)

    def takes_producer(self, matmul: int, producer: int) -> bool:
        op = self._flow.ops[matmul]
        if op.kind != "dot_general":
            return self._flow.ops[producer].kind == "transpose"
        is_small = self._flow.ops[producer].result.size <= 1
        return producer in self._loadable or is_small or is_matrix_vector(op)

    def takes_epilogue(self, matmul: int, consumer: Group) -> bool:
        """A few cheap ops on the product and on tensors that are in memory anyway: a bias, a residual, a ReLU."""
        flow = self._flow
        if consumer.role is not Role.LOOP or len(consumer.members) > _MOST_EPILOGUE_OPS:
            return False
        if self._is_merged(flow.ops[matmul]) or any(
            flow.ops[index].kind not in _EPILOGUE for index in consumer.members
        ):
            return False
        return all(self._is_at_hand(tensor_id) for tensor_id in flow.inputs(consumer.members))

    def _is_merged(self, op: Op) -> bool:
        """XLA's DotMerger makes one product of small ones that share an operand. Each is then a slice of its result."""
        is_small = sum(tensor.nbytes for tensor in (*op.operands, op.result)) <= _LARGEST_MERGED
        return op.kind == "dot_general" and is_small and any(self._sharers[side] > 1 for side in _sides(op))

    def _can_load(self, op: Op) -> bool:
        if op.name in _SELECTING:
            # Otherwise all of its operand would be written, to read only a part.
            return op.kind in _ADDRESSING and self._is_at_hand(op.operands[0].id)
        is_spread = op.kind == "broadcast_in_dim" and op.operands[0].size < op.result.size
        if is_spread or all(tensor.id in self._generated for tensor in op.operands):
            self._generated.add(op.result.id)
            return True
        if op.kind == "convert":
            narrow, wide = dtypes.bits(op.operands[0].dtype), dtypes.bits(op.result.dtype)
            if op.operands[0].dtype != "i1" and narrow <= _QUANTISED_BITS < wide:
                self._dequantised.add(op.result.id)
            return narrow <= wide
        if any(tensor.id in self._dequantised for tensor in op.operands) and op.kind in (*_DEQUANTISING, *_ADDRESSING):
            self._dequantised.add(op.result.id)
            return True
        return op.kind in _ADDRESSING

    def _is_at_hand(self, tensor_id: int) -> bool:
        producer = self._flow.producer.get(tensor_id)
        return producer is None or self._flow.roles[producer] is not Role.LOOP or producer in self._from_memory
