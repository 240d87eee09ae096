"""Works out small integer tensors ahead of time: loop bounds, branch indices and each device's offsets."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from refine.ir import dtypes
from refine.ir.graph import CASE, CONSTANT, FUSION, WHILE, Block, Op, Tensor

_MOST_ELEMENTS = 1 << 16
_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _slice(op: Op, x: Any) -> Any:
    bounds = zip(op.attrs["start_indices"], op.attrs["limit_indices"], op.attrs["strides"], strict=True)
    return x[tuple(slice(*axis) for axis in bounds)]


def _dynamic_slice(op: Op, x: Any, *starts: Any) -> Any:
    sizes = op.result.shape
    clamped = [min(max(int(start), 0), full - size) for start, full, size in zip(starts, x.shape, sizes, strict=True)]
    return x[tuple(slice(start, start + size) for start, size in zip(clamped, sizes, strict=True))]


def _broadcast(op: Op, x: Any) -> Any:
    axes = list(op.attrs["broadcast_dimensions"])
    padded = x.reshape(x.shape + (1,) * (len(op.result.shape) - x.ndim))
    return np.broadcast_to(np.moveaxis(padded, range(x.ndim), axes), op.result.shape)


def _iota(op: Op) -> Any:
    return np.indices(op.result.shape)[op.attrs["iota_dimension"]]


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "remainder": np.fmod,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "negate": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "select": np.where,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "convert": lambda x: x,
    "reshape": lambda x: x,
    "copy": lambda x: x,
    "bitcast": lambda x: x,
}
_WITH_OP: dict[str, Callable[..., Any]] = {
    "compare": lambda op, a, b: _COMPARISONS[op.attrs["comparison_direction"]](a, b),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "concatenate": lambda op, *parts: np.concatenate(parts, op.attrs["dimension"]),
}


def _numpy_type(tensor: Tensor) -> Any:
    plain = tensor.dtype in ("f32", "f64", "i1") or (
        tensor.dtype.lstrip("u")[0] == "i" and dtypes.bits(tensor.dtype) > 4
    )
    return np.dtype(dtypes.numpy_name(tensor.dtype)) if plain and tensor.size <= _MOST_ELEMENTS else None


class Evaluator:
    """Knows what makes each tensor. `same` names block arguments that always equal a tensor outside their block."""

    def __init__(self) -> None:
        self.makers: dict[int, Op] = {}
        self.same: dict[int, Tensor] = {}

    @classmethod
    def of(cls, block: Block) -> Self:
        """One that knows the block, and what is in its loops, conditionals and fusions."""
        known = cls()
        known.learn(block.ops)
        return known

    def learn(self, ops: Iterable[Op]) -> None:
        for op in ops:
            for tensor in op.results:
                self.makers[tensor.id] = op
            if op.name == WHILE:
                self._learn_loop(op)
            elif op.name == CASE:
                for body in op.bodies:
                    self.learn(body.ops)
            elif op.name == FUSION:
                self.learn(op.bodies[0].ops)
                self.same.update(zip((tensor.id for tensor in op.bodies[0].arguments), op.operands, strict=True))
                self.same.update(zip((tensor.id for tensor in op.results), op.bodies[0].results, strict=True))
            elif op.kind == "optimization_barrier":
                self.same.update(zip((tensor.id for tensor in op.results), op.operands, strict=True))

    def _learn_loop(self, loop: Op) -> None:
        condition, body = loop.bodies
        self.learn(condition.ops)
        self.learn(body.ops)
        unchanged = [
            index for index, result in enumerate(body.results) if self.origin(result).id == body.arguments[index].id
        ]
        for index in unchanged:
            self.same[condition.arguments[index].id] = self.same[body.arguments[index].id] = loop.operands[index]

    def origin(self, tensor: Tensor) -> Tensor:
        """The tensor itself, or the one that it is a plain copy of."""
        while True:
            maker = self.makers.get(tensor.id)
            if tensor.id in self.same:
                tensor = self.same[tensor.id]
            elif maker and maker.kind in ("copy", "convert") and maker.operands[0].dtype == tensor.dtype:
                tensor = maker.operands[0]
            else:
                return tensor

    def plan(self, wanted: Iterable[Tensor], given: Iterable[int] = ()) -> list[tuple[Tensor, Op | Tensor]] | None:
        """The steps that give `wanted` from constants and the `given` ids, in order; None if data is needed."""
        steps: list[tuple[Tensor, Op | Tensor]] = []
        done = set(given)
        stack = [(tensor, False) for tensor in wanted]
        while stack:
            tensor, ready = stack.pop()
            if tensor.id in done:
                continue
            maker = self.same.get(tensor.id) or self.makers.get(tensor.id)
            if maker is None or _numpy_type(tensor) is None or not _can_run(maker):
                return None
            if ready:
                steps.append((tensor, maker))
                done.add(tensor.id)
            else:
                stack.append((tensor, True))
                stack += [(needed, False) for needed in (maker.operands if isinstance(maker, Op) else [maker])]
        return steps

    def constant(self, tensor: Tensor) -> Any:
        """The tensor's value as an array, or None if it is known only at run time."""
        steps = self.plan([tensor])
        return None if steps is None else run(steps, {})[tensor.id]


def _can_run(maker: Op | Tensor) -> bool:
    if not isinstance(maker, Op):
        return True
    return maker.value is not None if maker.name == CONSTANT else maker.kind in _ELEMENTWISE or maker.kind in _WITH_OP


def run(steps: list[tuple[Tensor, Op | Tensor]], given: Mapping[int, Any]) -> dict[int, Any]:
    values = dict(given)
    with np.errstate(all="ignore"):
        for tensor, maker in steps:
            if not isinstance(maker, Op):
                value = values[maker.id]
            elif maker.name == CONSTANT:
                value = np.resize(np.array(maker.value), tensor.shape)
            else:
                operands = [values[operand.id] for operand in maker.operands]
                function = _ELEMENTWISE.get(maker.kind)
                value = function(*operands) if function else _WITH_OP[maker.kind](maker, *operands)
            values[tensor.id] = np.asarray(value).astype(_numpy_type(tensor)).reshape(tensor.shape)
    return values
