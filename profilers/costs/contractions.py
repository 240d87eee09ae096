"""Rules for dots, and for grouped dots whose rows meet different weights."""

import math
import re
from typing import NamedTuple

from profilers.costs.cost import Cost, GroupedShape, Implementation, MatmulShape
from profilers.costs.fill import EXPERTS, filled, routing_notes
from profilers.costs.table import rule, streamed
from refine.ir import dtypes
from refine.ir.graph import Op, Tensor

RAGGED_DOTS = ("chlo.ragged_dot", "mhlo.ragged_dot")
MATMULS = (
    *("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution", "stablehlo.dynamic_conv"),
    *("stablehlo.einsum", "xla.scaled_dot", *RAGGED_DOTS),
)


def matmul_dtype(op: Op) -> tuple[str, int]:
    """The type whose rate applies, and the products made for each one. The operands decide, not the result."""
    algorithm = op.attrs.get("algorithm")
    if isinstance(algorithm, dict):
        return algorithm["lhs_precision_type"], algorithm["num_primitive_operations"]
    dtype = max(op.operands[:2], key=lambda tensor: (tensor.is_float, dtypes.bits(tensor.dtype))).dtype
    if dtype.startswith("complex"):
        return dtype.removeprefix("complex<").removesuffix(">"), 1
    precision = str(op.attrs.get("precision_config", ""))
    if dtype != "f32" or "HIGHEST" in precision:
        return dtype, 1
    return ("f32_high" if "HIGH" in precision else "tf32"), 1


def product_cost(op: Op, multiply_adds: int, shape: MatmulShape | None) -> Cost:
    """Of an op that multiplies its first two operands."""
    dtype, passes = matmul_dtype(op)
    sides = op.operands[0].dtype, op.operands[1].dtype
    for side in sides:
        if side.startswith("complex"):
            multiply_adds *= 2  # so four real ones, for two complex numbers
    moved = streamed(op)
    return Cost(
        matmul_flops=2 * multiply_adds,
        bytes_read=moved.bytes_read,
        bytes_written=moved.bytes_written,
        matmul_dtype=dtype,
        matmul_passes=passes,
        matmul_shape=shape,
        operand_dtypes=sides,
    )


@rule("stablehlo.dot_general", "stablehlo.dot", "xla.scaled_dot")
def dot(op: Op) -> Cost:
    """Operands after the first two are block scales."""
    lhs, rhs = op.operands[:2]
    dims = op.dot_dims
    batch = math.prod(lhs.shape[axis] for axis in dims.lhs_batch)
    k = math.prod(lhs.shape[axis] for axis in dims.lhs_contracting)
    shape = MatmulShape(batch, lhs.size // (batch * k), rhs.size // (batch * k), k) if batch * k else None
    return product_cost(op, op.result.size * k, shape)


@rule("stablehlo.einsum")
def einsum(op: Op) -> Cost:
    terms = op.attrs["einsum_config"].partition("->")[0].split(",")
    sizes = {
        letter: size
        for term, operand in zip(terms, op.operands, strict=True)
        for letter, size in zip(term, operand.shape, strict=False)
    }
    return product_cost(op, math.prod(sizes.values()), None)


class GroupedTensors(NamedTuple):
    """A grouped matmul's three tensors, by their part: two have a row for each token, and one holds the weights."""

    inputs: Tensor
    weights: Tensor
    outputs: Tensor
    groups: int
    is_weight_gradient: bool = False

    @property
    def rows(self) -> int:
        """Between them, the three sizes hold each of the rows, n and k twice."""
        return math.isqrt(self.inputs.size * self.outputs.size * self.groups // max(self.weights.size, 1))


def grouped_cost(op: Op, tensors: GroupedTensors, implementation: Implementation) -> Cost:
    """The rows that are in use, and the weights of the groups that have any. `op` has the two factors first."""
    if not tensors.rows:
        return product_cost(op, 0, None)
    n, k = tensors.outputs.size // tensors.rows, tensors.inputs.size // tensors.rows
    rows, groups = filled(op).rows_and_groups(tensors.rows, tensors.groups)
    unused_inputs, unused_outputs = (
        side.nbytes * (tensors.rows - rows) // tensors.rows for side in (tensors.inputs, tensors.outputs)
    )
    cost = product_cost(op, rows * n * k, None)
    if tensors.is_weight_gradient:
        # The gradient of a group with no rows is still written, as zeros.
        unread, unwritten = unused_inputs + unused_outputs, 0
    else:
        unused_weights = tensors.weights.nbytes * (tensors.groups - groups) // tensors.groups
        unread, unwritten = unused_inputs + unused_weights, unused_outputs
    return cost._replace(
        bytes_read=cost.bytes_read - unread,
        bytes_written=cost.bytes_written - unwritten,
        grouped=GroupedShape(groups, rows, n, k, implementation, tensors.is_weight_gradient),
        fills=EXPERTS,
        warnings=routing_notes(op),
    )


@rule(*RAGGED_DOTS)
def ragged_dot(op: Op) -> Cost:
    lhs, rhs, sizes = op.operands
    numbers = RaggedDims.of(op)
    if numbers.ragged in numbers.lhs_batch:
        # The groups only share out the batch, and change no product.
        return product_cost(op, op.result.size * math.prod(lhs.shape[axis] for axis in numbers.lhs_contracting), None)
    groups = sizes.shape[-1] * math.prod(lhs.shape[axis] for axis in numbers.lhs_batch)
    if numbers.ragged in numbers.lhs_contracting:
        return grouped_cost(op, GroupedTensors(lhs, op.result, rhs, groups, is_weight_gradient=True), "xla")
    return grouped_cost(op, GroupedTensors(lhs, rhs, op.result, groups), "xla")


class RaggedDims(NamedTuple):
    """Axes of a ragged dot's left side."""

    lhs_batch: tuple[int, ...]
    lhs_contracting: tuple[int, ...]
    ragged: int

    @classmethod
    def of(cls, op: Op) -> "RaggedDims":
        """The bindings give the numbers only as text, and an export wraps them as lists of numbers."""
        numbers = op.attrs.get("ragged_dot_dimension_numbers")
        if isinstance(numbers, tuple):
            lhs_batch, _, lhs_contracting, _, ragged, _ = (
                axes if isinstance(axes, tuple) else (axes,) for axes in numbers
            )
            return cls(lhs_batch, lhs_contracting, ragged[0])

        def listed(name: str) -> tuple[int, ...]:
            match = re.search(rf"lhs_{name}_dimensions = \[([\d, ]*)\]", str(numbers))
            return tuple(map(int, re.findall(r"\d+", match[1]))) if match else ()

        return cls(listed("batching"), listed("contracting"), min(listed("ragged"), default=0))
