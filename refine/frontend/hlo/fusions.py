"""Fusions. One that holds a collective is cut into the compute before it, the collective, and the compute after it.

A TPU overlaps a collective by repeating it in a chain of fusions: one that starts it, those that compute meanwhile, and
one that waits for it. They hand on its buffers untouched. Only the first is read as a collective.
"""

from typing import Any

from refine.frontend.hlo import asynchronous, groups
from refine.frontend.hlo.schema import local_id
from refine.frontend.hlo.shapes import HloType
from refine.frontend.hlo.walker import Handler, HloFrame, HloWalker, bind_parameters, parameters, plain
from refine.frontend.op_forms import Bound, flatten
from refine.ir.graph import FUSION, Block

_START, _DONE = "AsyncCollectiveStart", "AsyncCollectiveDone"
_NO_WORK = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")


def fusion(walker: HloWalker, instruction: Any, operands: list[Bound], frame: HloFrame) -> Bound:
    [body] = walker.called(instruction)
    if _communicates(walker, body):
        return _CollectiveFusion(walker, instruction, body, operands, frame).read()
    if len(parameters(body)) != len(operands):
        raise ValueError(f"%{body.name} does not take {len(operands)} operands")
    return plain(walker, instruction, operands, frame)


def _communicates(walker: HloWalker, body: Any) -> bool:
    return any(_is_collective(walker, inner) for inner in body.instructions)


def _is_collective(walker: HloWalker, instruction: Any) -> bool:
    if instruction.opcode == "fusion":
        return _communicates(walker, walker.called(instruction)[0])
    return instruction.opcode in groups.KINDS


def _operand_ids(instruction: Any) -> list[int]:
    return [local_id(id) for id in instruction.operand_ids]


class _CollectiveFusion:
    def __init__(self, walker: HloWalker, outer: Any, body: Any, operands: list[Bound], frame: HloFrame) -> None:
        self._walker, self._outer, self._body = walker, outer, body
        self._frame = walker.locate(outer, frame)._replace(scope=frame.scope)
        self._values = bind_parameters(body, operands)
        self._by_id = {local_id(inner.id): inner for inner in body.instructions}
        self._users: dict[int, list[Any]] = {id: [] for id in self._by_id}
        for inner in body.instructions:
            for id in _operand_ids(inner):
                self._users[id].append(inner)
        targets = {inner.custom_call_target for inner in body.instructions}
        self._is_start = _START in targets
        self._is_repeat = not self._is_start and (_DONE in targets or body.name.startswith("async_collective_fusion"))

    def read(self) -> Bound:
        compute: list[Any] = []
        absorbed = self._slices_of_reduce_scatters()
        for inner in self._body.instructions:
            is_collective, is_marker = _is_collective(self._walker, inner), inner.custom_call_target in (_START, _DONE)
            if is_collective and self._is_repeat:
                self._values[local_id(inner.id)] = self._in_flight(self._walker.shapes.read(inner.shape))
            elif is_collective or is_marker:
                self._add_compute(compute)
                compute = []
                self._values[local_id(inner.id)] = self._marker(inner) if is_marker else self._collective(inner)
            elif local_id(inner.id) in absorbed:
                self._values[local_id(inner.id)] = self._values[_operand_ids(inner)[0]]
            elif inner.opcode != "parameter" and self._is_needed(inner, absorbed):
                compute.append(inner)
        self._add_compute(compute)
        return self._values[local_id(self._body.root_id)]

    def _slice_of(self, inner: Any) -> Any:
        """A TPU writes a reduce-scatter as a fusion of an all-reduce and the slice that each device keeps."""
        users = self._users[local_id(inner.id)]
        is_sliced = inner.opcode == "all-reduce" and len(users) == 1 and users[0].opcode == "dynamic-slice"
        return users[0] if is_sliced and not self._is_repeat else None

    def _slices_of_reduce_scatters(self) -> set[int]:
        return {local_id(kept.id) for kept in map(self._slice_of, self._body.instructions) if kept is not None}

    def _is_needed(self, inner: Any, absorbed: set[int]) -> bool:
        """Not what only computes the offsets of a reduce-scatter's slice."""
        users = self._users[local_id(inner.id)]
        if not (absorbed and users) or _is_collective(self._walker, inner):
            return True
        return any(local_id(user.id) not in absorbed and self._is_needed(user, absorbed) for user in users)

    def _collective(self, inner: Any) -> Bound:
        walker, ops, first = self._walker, self._frame.ops, len(self._frame.ops)
        kept = self._slice_of(inner)
        if kept is None:
            walker.walk([inner], self._values, self._frame)
        else:
            operands = [self._values[id] for id in _operand_ids(inner)]
            type = walker.shapes.read(kept.shape)
            self._values[local_id(inner.id)] = asynchronous.collective(walker, inner, operands, self._frame, type)
        for position in range(first, len(ops)):
            op = ops[position]._replace(instruction=self._outer.name)
            if kept is not None and op.comm:
                sizes = enumerate(zip(op.operands[0].shape, op.result.shape, strict=True))
                axis = next((axis for axis, (whole, part) in sizes if part < whole), 0)
                op = op.with_attrs(scatter_dimension=axis).with_comm(op.comm._replace(kind="reduce_scatter"))
                op = op._replace(name="stablehlo.reduce_scatter")
            ops[position] = op
        if self._is_start:
            asynchronous.mark_started(self._frame, first, self._outer.name)
        return self._values[local_id(inner.id)]

    def _in_flight(self, type: HloType, taken: set[int] | None = None) -> Bound:
        """The buffer that a repeated collective fills: a parameter of its type on which nothing here computes."""
        taken = set() if taken is None else taken
        if isinstance(type, list):
            return [self._in_flight(part, taken) for part in type]
        for parameter in parameters(self._body):
            id = local_id(parameter.id)
            is_idle = all(user.opcode == "tuple" or user.custom_call_target == _DONE for user in self._users[id])
            value = self._values[id]
            if is_idle and id not in taken and not isinstance(value, list) and value.type == (type.shape, type.dtype):
                taken.add(id)
                return value
        return self._walker.placeholder(type, self._outer, self._frame)

    def _marker(self, inner: Any) -> Bound:
        """The start gives what is sent, what is received and semaphores. The done gives what was received."""
        walker, type = self._walker, self._walker.shapes.read(inner.shape)
        if inner.custom_call_target == _DONE:
            return asynchronous.wait(walker, self._outer, self._in_flight(type), self._frame)
        received = list(flatten([self._values[id] for id in _operand_ids(inner)]))
        sent = [
            tensor
            for collective in self._body.instructions
            if _is_collective(walker, collective)
            for tensor in flatten([self._values[id] for id in _operand_ids(collective)])
        ]
        buffers = sent + received

        def bind(part: HloType) -> Bound:
            if isinstance(part, list):
                return [bind(element) for element in part]
            for position, tensor in enumerate(buffers):
                if tensor.type == (part.shape, part.dtype):
                    return buffers.pop(position)
            return walker.placeholder(part, self._outer, self._frame)

        return bind(type)

    def _add_compute(self, compute: list[Any]) -> None:
        """As one fusion, whose results are what the rest of the body reads. Tuples and constants stay outside it."""
        walker = self._walker
        if all(inner.opcode in _NO_WORK for inner in compute):
            walker.walk(compute, self._values, self._frame)
            return
        tail = [compute.pop()] if compute[-1].opcode == "tuple" else []
        inside = {local_id(inner.id) for inner in compute}
        inputs = list(dict.fromkeys(id for inner in compute for id in _operand_ids(inner) if id not in inside))
        outputs = [
            local_id(inner.id)
            for inner in compute
            if not self._users[local_id(inner.id)]
            or any(local_id(user.id) not in inside for user in self._users[local_id(inner.id)])
        ]
        values = {id: walker.new_like(self._values[id]) for id in inputs}
        arguments, frame = flatten(list(values.values())), self._frame.inner()
        walker.walk(compute, values, frame)
        body = Block(arguments, tuple(frame.ops), flatten([values[id] for id in outputs]))
        results = [walker.new_like(values[id]) for id in outputs]
        attrs = walker.attributes("fusion", self._outer)
        attrs.pop("output_operand_aliases", None)  # they count the whole fusion's operands
        walker.add(FUSION, self._outer, [self._values[id] for id in inputs], results, self._frame, attrs, (body,))
        self._values.update(zip(outputs, results, strict=True))
        walker.walk(tail, self._values, self._frame)


HANDLERS: dict[str, Handler] = {"fusion": fusion}
