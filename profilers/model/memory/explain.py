"""Says what each buffer is for. A program does not state that, so it is told from names and from dataflow."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from profilers.costs.fused import IN_PLACE
from profilers.model.memory.lineage import Lineage
from refine.ir import scopes
from refine.ir.graph import CONSTANT, Graph, Op, Tensor
from refine.support.reachability import reachable

BufferRole = Literal["weight", "optimiser state", "gradient", "activation", "gathered copy", "cache"]

# In order: an optimiser's moments are named after their weights.
_NAMED_ROLES: tuple[tuple[BufferRole, frozenset[str]], ...] = (
    ("optimiser state", frozenset({"opt", "optimizer", "optimiser", "mu", "nu", "momentum", "moments"})),
    ("cache", frozenset({"cache", "caches", "cached"})),
    ("weight", frozenset({"param", "params", "parameters", "weight", "weights", "kernel", "bias", "embedding"})),
)
_MOVING = ("broadcast_in_dim", "reshape", "bitcast", "copy", "transpose", "reduce_precision", "optimization_barrier")
_MOST_MOVES = 16


@dataclass(frozen=True)
class LiveBuffer:
    bytes: int
    shape: str  # as `bf16[8,4096]`
    layer: str  # the user's layer that wrote it, or an argument's name
    line: str
    role: BufferRole


def describe_buffers(graph: Graph, tensors: Sequence[Tensor]) -> tuple[LiveBuffer, ...]:
    """Largest first."""
    explainer = _Explainer(graph)
    buffers = [explainer.describe(tensor) for tensor in tensors if tensor.nbytes]
    return tuple(sorted(buffers, key=lambda buffer: -buffer.bytes))


def largest_buffers(buffers: Sequence[LiveBuffer], count: int) -> tuple[LiveBuffer, ...]:
    """The first `count`, and then a row for the rest of each role, so that the sum stays the same."""
    rest: dict[BufferRole, list[LiveBuffer]] = {}
    for buffer in buffers[count:]:
        rest.setdefault(buffer.role, []).append(buffer)
    folded = [
        LiveBuffer(sum(buffer.bytes for buffer in group), "", f"{len(group):,} others", "", role)
        if len(group) > 1
        else group[0]
        for role, group in rest.items()
    ]
    return (*buffers[:count], *sorted(folded, key=lambda buffer: -buffer.bytes))


class _Explainer:
    def __init__(self, graph: Graph) -> None:
        main = graph.main
        lineage = self._lineage = Lineage(graph)
        self._names = dict(zip((tensor.id for tensor in main.arguments), graph.argument_names, strict=False))
        contracted = (tensor.id for op in lineage.contractions for tensor in op.operands)
        self._feeds_matmul = set(reachable(lineage.sources, contracted))
        self._result_types = {tensor.type for tensor in main.results}
        self._returned = {tensor.id for tensor in main.results}
        self._is_training = any(scopes.is_backward(op.scope) for op in lineage.producer.values())
        self._roles: dict[int, BufferRole] = {}
        self._role_by_type: dict[object, BufferRole] = {}
        for argument in main.arguments:
            role = self._argument_role(argument)
            if role != "activation":
                self._roles.update(dict.fromkeys(reachable(lineage.copies, [argument.id]), role))
                self._role_by_type.setdefault(argument.type, role)
        gathers = [op for op in lineage.producer.values() if op.comm and op.comm.kind == "all_gather"]
        gathered = reachable(lineage.copies, (tensor.id for op in gathers for tensor in op.results))
        self._roles.update(dict.fromkeys(gathered, "gathered copy"))
        weight_shapes = {tensor.shape for tensor in main.arguments if self._roles.get(tensor.id) == "weight"}
        updates = (tensor.id for tensor in main.results if tensor.shape in weight_shapes and tensor.size > 1)
        self._feeds_update = set(reachable(lineage.sources, updates)) if self._is_training else set()

    def describe(self, tensor: Tensor) -> LiveBuffer:
        if tensor.id in self._names or tensor.id not in self._lineage.producer:
            copies = reachable(self._lineage.copies, [tensor.id])
            lines = (op.source for copy in copies for op in self._lineage.readers.get(copy, ()) if op.source)
            layer, line = self._names.get(tensor.id, ""), next(lines, "")
            return LiveBuffer(tensor.nbytes, str(tensor), layer, line, self._roles.get(tensor.id, "activation"))
        writer = self._writer(tensor)
        layer = scopes.layer(writer.scope)
        return LiveBuffer(tensor.nbytes, str(tensor), layer, writer.source, self._temporary_role(tensor, writer))

    def _argument_role(self, argument: Tensor) -> BufferRole:
        words = set(re.findall(r"[a-z]+", self._names.get(argument.id, "").lower()))
        for role, names in _NAMED_ROLES:
            if words & names:
                return role
        if argument.size <= 1 or argument.dtype in ("i1", "i32", "ui32", "i64"):
            return "activation"
        is_replaced = argument.type in self._result_types
        if self._is_training and is_replaced and argument.id not in self._feeds_matmul:
            return "optimiser state"
        copies = set(reachable(self._lineage.copies, [argument.id]))
        uses = [(op, copy) for copy in copies for op in self._lineage.readers.get(copy, ())]
        if is_replaced and any(op.name in IN_PLACE and op.operands[0].id == copy for op, copy in uses):
            return "weight" if self._is_training else "cache"
        if (self._is_training and is_replaced) or any(_is_weight_of(op, copy) for op, copy in uses):
            return "weight"
        return "weight" if len(argument.shape) == 1 else "activation"

    def _temporary_role(self, tensor: Tensor, writer: Op) -> BufferRole:
        if writer.name == CONSTANT:
            return "weight"
        if tensor.id in self._roles:
            return self._roles[tensor.id]
        is_returned = not self._returned.isdisjoint(reachable(self._lineage.same, [tensor.id]))
        if is_returned and not scopes.is_backward(writer.scope) and tensor.type in self._role_by_type:
            return self._role_by_type[tensor.type]
        if tensor.id in self._feeds_update and tensor.id not in self._feeds_matmul:
            return "gradient"
        return "activation"

    def _writer(self, tensor: Tensor) -> Op:
        """What a scan stacks starts as zeros that say nothing, so it is named after the values that are put in it."""
        lineage = self._lineage
        for alias in reachable(lineage.same, [tensor.id]):
            for op in lineage.readers.get(alias, ()):
                if op.kind == "dynamic_update_slice" and op.operands[0].id == alias:
                    return self._computing(op.operands[1]) or op
        return lineage.producer[tensor.id]

    def _computing(self, tensor: Tensor) -> Op | None:
        """The last op that did more than move the values. For a carry, that is in the loop's previous iteration."""
        lineage, tensor_id = self._lineage, tensor.id
        for _ in range(_MOST_MOVES):
            op = lineage.producer.get(tensor_id)
            if op and op.kind not in _MOVING:
                return op
            if not lineage.sources.get(tensor_id):
                break
            tensor_id = lineage.sources[tensor_id][-1]
        return None


def _is_weight_of(op: Op, tensor_id: int) -> bool:
    """By custom, weights are a product's right side, a convolution's kernel, and the table of a look-up."""
    if scopes.is_backward(op.scope):
        return False
    if op.kind in ("dot_general", "convolution", "ragged_dot"):
        return op.operands[1].id == tensor_id
    return op.kind == "gather" and op.operands[0].id == tensor_id
