"""The work in one run of an op or a kernel."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

# Whose code a kernel is. `library` is a vendor's other than cuDNN; `cudnn` also stands for Transformer Engine and CK.
Implementation = Literal["xla", "cudnn", "library", "pallas_tpu", "triton", "mosaic_gpu"]


class MatmulShape(NamedTuple):
    """`batch` products of an m x k and a k x n matrix."""

    batch: int
    m: int
    n: int
    k: int


class AttentionShape(NamedTuple):
    """A fused attention kernel. Decoding is `forward` with a short `q_len`. A size that cannot be told is zero."""

    phase: Literal["forward", "backward"]
    batch: int = 0
    heads: int = 0
    kv_heads: int = 0
    q_len: int = 0
    kv_len: int = 0  # the keys in use, which may be fewer than a cache holds
    head_dim: int = 0
    value_dim: int = 0
    causal: bool = False
    window: int = 0  # the keys that a query sees through a sliding window; zero if there is none
    implementation: Implementation = "cudnn"


class GroupedShape(NamedTuple):
    """A grouped matmul: each row of a rows x k matrix meets its own group's k x n weights."""

    groups: int  # those that have rows
    rows: int  # those in use, in all groups together
    n: int
    k: int
    implementation: Implementation = "xla"
    ragged_contraction: bool = False  # the weights' gradient: the rows are summed over, into k x n for each group


class ConvShape(NamedTuple):
    """A convolution or one of its gradients, always in the terms of the forward convolution."""

    phase: Literal["forward", "input_gradient", "filter_gradient"]
    batch: int
    positions: int  # of the forward output
    in_features: int  # in each group
    out_features: int  # in each group
    taps: int  # the positions in the window
    stride: int  # the product over the axes
    groups: int


class MatmulPart(NamedTuple):
    """All of a kernel's products that have one type and one shape of block."""

    flops: int
    dtype: str
    passes: int
    shape: MatmulShape | None


class Counts(NamedTuple):
    """The fields of a Cost that add. The measurement cache stores them in this order."""

    matmul_flops: int
    vector_flops: int
    integer_ops: int
    transcendentals: int
    bytes_read: int
    bytes_written: int


class Cost(NamedTuple):
    """The work in one run of an op. Give the fields by name; those left out are zero or unknown.

    Costs add, and multiply by a number. A sum is described like its part with the most matmul FLOPs, and its `time_s`
    is the sum of those that were declared.

    Example:
        product = Cost(matmul_flops=2 * 1024**3, bytes_read=4 * 1024**2, matmul_dtype="bf16")
        2 * product + Cost(transcendentals=1024**2)
    """

    matmul_flops: int = 0
    vector_flops: int = 0
    integer_ops: int = 0
    transcendentals: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    matmul_dtype: str = ""  # whose rate the matmuls run at; `tf32` is f32 at default precision. Empty: the operands'
    matmul_passes: int = 1  # products that the hardware makes for each one asked for
    matmul_shape: MatmulShape | None = None  # of a block where `matmul_parts` is given, and otherwise of the whole
    time_s: float | None = None  # a time that was declared, and overrides the model
    basis: str = ""  # for a custom call: analysed, declared, formula or unknown
    warnings: tuple[str, ...] = ()
    # What class of kernel it is. At most one of these three is set.
    attention: AttentionShape | None = None
    grouped: GroupedShape | None = None
    convolution: ConvShape | None = None
    operand_dtypes: tuple[str, ...] = ()  # a matmul's left and right side, as they are stored
    matmul_parts: tuple[MatmulPart, ...] = ()  # of a Pallas body; their FLOPs sum to `matmul_flops`
    grid_steps: int = 0  # of a Pallas body
    fills: str = ""  # the buffer, as --fill calls it, on whose use the work depends

    @property
    def flops(self) -> int:
        return self.matmul_flops + self.vector_flops + self.integer_ops + self.transcendentals

    @property
    def bytes(self) -> int:
        return self.bytes_read + self.bytes_written

    @property
    def counts(self) -> Counts:
        return Counts(
            self.matmul_flops,
            self.vector_flops,
            self.integer_ops,
            self.transcendentals,
            self.bytes_read,
            self.bytes_written,
        )

    def with_traffic(self, bytes_read: int, bytes_written: int) -> "Cost":
        """The same work with other bytes. It is several times as quick as `_replace`."""
        return Cost._make((*self[:4], bytes_read, bytes_written, *self[6:]))

    def __add__(self, other: "Cost") -> "Cost":  # type: ignore[override]
        if not isinstance(other, Cost):
            return NotImplemented
        declared_s = [cost.time_s for cost in (self, other) if cost.time_s is not None]
        return total([(self, 1), (other, 1)])._replace(
            time_s=sum(declared_s) if declared_s else None,
            basis=self.basis if self.basis == other.basis else "",
            warnings=tuple(dict.fromkeys((*self.warnings, *other.warnings))),
        )

    def __radd__(self, other: int) -> "Cost":
        """So that `sum` works, which starts from zero."""
        return self if other == 0 else NotImplemented

    def __mul__(self, factor: float) -> "Cost":  # type: ignore[override]
        time_s = None if self.time_s is None else self.time_s * factor
        return total([(self, factor)])._replace(time_s=time_s, basis=self.basis, warnings=self.warnings)

    def __rmul__(self, factor: float) -> "Cost":  # type: ignore[override]
        return self * factor


_NO_WORK = Cost()


def total(costs: Iterable[tuple[Cost, float]]) -> Cost:
    """The sum of costs, each times a factor. It is described like the part with the most matmul work."""
    # An int, so that whole factors give exact sums however large.
    zero: float = 0
    matmul = vector = integer = special = read = written = steps = zero
    leader = _NO_WORK
    with_matmuls = []
    for cost, factor in costs:
        vector += cost.vector_flops * factor
        integer += cost.integer_ops * factor
        special += cost.transcendentals * factor
        read += cost.bytes_read * factor
        written += cost.bytes_written * factor
        steps += cost.grid_steps * factor
        if cost.matmul_flops:
            matmul += cost.matmul_flops * factor
            with_matmuls.append((cost, factor))
            if cost.matmul_flops > leader.matmul_flops:
                leader = cost
    counts = round(matmul), round(vector), round(integer), round(special), round(read), round(written)
    if leader is _NO_WORK:
        return Cost(*counts, grid_steps=round(steps))
    return Cost(
        *counts,
        leader.matmul_dtype,
        leader.matmul_passes,
        leader.matmul_shape,
        attention=leader.attention,
        grouped=leader.grouped,
        convolution=leader.convolution,
        operand_dtypes=leader.operand_dtypes,
        matmul_parts=_scaled_parts(with_matmuls) if leader.matmul_parts else (),
        grid_steps=round(steps),
    )


def _scaled_parts(costs: Iterable[tuple[Cost, float]]) -> tuple[MatmulPart, ...]:
    parts: list[MatmulPart] = []
    for cost, factor in costs:
        whole = MatmulPart(cost.matmul_flops, cost.matmul_dtype, cost.matmul_passes, cost.matmul_shape)
        parts += [part._replace(flops=round(part.flops * factor)) for part in cost.matmul_parts or (whole,)]
    return tuple(parts)
