"""The program as plain data: what every stage after the front end reads.

Calls are resolved and tuples flattened, so a Graph is nested blocks of ops over tensors. These are named tuples, not
dataclasses, because large programs hold hundreds of thousands and send them between processes.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from refine.ir.pallas_body import Payload

Groups = tuple[tuple[int, ...], ...]

WHILE = "stablehlo.while"
CASE = "stablehlo.case"  # also stands for `if`, whose true branch is branch 1
FUSION = "mhlo.fusion"
CONSTANT = "stablehlo.constant"
CUSTOM_CALL = "stablehlo.custom_call"
DONE = "hespas.done"  # in a scheduled graph: waits for an asynchronous collective, and hands its results on

HOST = "host"  # the `space` of a tensor that is in the host's memory
TO_HOST, TO_DEVICE = "to_host", "to_device"  # the kinds of Comm that cross the host's link, and have no groups


class Tensor(NamedTuple):
    """One value. `dtype` is MLIR's name (`f32`, `bf16`, `i1`, `ui8`, `complex<f32>`) or `token`."""

    id: int
    shape: tuple[int, ...]
    dtype: str
    size: int
    nbytes: int
    space: str = ""  # HOST, or for a reference inside a kernel the memory that it points into

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def type(self) -> tuple[tuple[int, ...], str]:
        return self.shape, self.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("f", "bf", "tf", "complex"))


class DotDims(NamedTuple):
    lhs_batch: tuple[int, ...]
    rhs_batch: tuple[int, ...]
    lhs_contracting: tuple[int, ...]
    rhs_contracting: tuple[int, ...]


class ConvDims(NamedTuple):
    """Where each role stands in the operands' axes, and the window. Spatial tuples share one order."""

    input_batch: int
    input_feature: int
    input_spatial: tuple[int, ...]
    kernel_input: int
    kernel_output: int
    kernel_spatial: tuple[int, ...]
    output_batch: int
    output_feature: int
    output_spatial: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    reversal: tuple[bool, ...]
    feature_groups: int
    batch_groups: int


class Comm(NamedTuple):
    """Who takes part in a collective, as ranks. A permute's groups are its connected sets of devices."""

    kind: str  # the StableHLO name, as `all_gather`
    nbytes: int  # what one device puts in
    groups: Groups
    pairs: tuple[tuple[int, int], ...] = ()  # a permute's (source, target), without the devices that keep their data
    axes: tuple[str, ...] = ()  # the mesh axes that the groups run along, when they match some
    kept: tuple[int, ...] = ()  # the devices that a permute pairs with themselves

    @property
    def group_size(self) -> int:
        return max(map(len, self.groups), default=1)

    @property
    def is_host_transfer(self) -> bool:
        return self.kind in (TO_HOST, TO_DEVICE)


class Block(NamedTuple):
    arguments: tuple[Tensor, ...]
    ops: tuple["Op", ...]
    results: tuple[Tensor, ...]


class Op(NamedTuple):
    """One operation. Ids are unique in a graph. Ops in a body may use any tensor of the blocks around it.

    `attrs` holds MLIR's attributes as numbers, strings, bytes, tuples and dicts. The graph's own facts are the typed
    properties below. They are stored in `attrs` too, where users' cost rules read them.
    """

    id: int
    name: str
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    attrs: Mapping[str, Any]
    bodies: tuple[Block, ...] = ()  # a loop's are its condition and its body
    scope: str = ""  # the user's names, as `jit(step)/encoder/dot_general`
    source: str = ""  # `file.py:line`
    instruction: str = ""  # its name in the HLO that it was read from, by which a profile knows it

    @property
    def result(self) -> Tensor:
        return self.results[0]

    @property
    def kind(self) -> str:
        """The name without its dialect."""
        return self.name.partition(".")[2]

    @property
    def comm(self) -> Comm | None:
        return self.attrs.get("comm")

    @property
    def dims(self) -> DotDims | ConvDims | None:
        """Of a dot or a convolution."""
        return self.attrs.get("dims")

    @property
    def dot_dims(self) -> DotDims:
        dims = self.dims
        assert isinstance(dims, DotDims)
        return dims

    @property
    def conv_dims(self) -> ConvDims:
        dims = self.dims
        assert isinstance(dims, ConvDims)
        return dims

    @property
    def value(self) -> complex | tuple[complex, ...] | None:
        """A constant's: one number if all its elements are equal, a flat tuple if it is small, and otherwise None."""
        return self.attrs.get("value")

    @property
    def digest(self) -> str:
        """Tells apart the constants that are too large for `value`."""
        return str(self.attrs.get("digest", ""))

    @property
    def trips(self) -> int | None:
        """How often a loop's body runs; None while that is not known."""
        return self.attrs.get("trips")

    @property
    def taken(self) -> int | None:
        """The branch of a conditional that runs; None while that is not known."""
        return self.attrs.get("taken")

    @property
    def is_assumed(self) -> bool:
        """Whether `trips` or `taken` depends on data, and was chosen by us."""
        return bool(self.attrs.get("assumed"))

    @property
    def payload(self) -> "Payload | None":
        """The Pallas body or cost estimate that a custom call carries."""
        payload = self.attrs.get("kernel")
        return payload if isinstance(payload, tuple) and hasattr(payload, "body") else None  # type: ignore[return-value]

    @property
    def kernel_name(self) -> str:
        return str(self.attrs.get("kernel_name") or "")

    @property
    def target(self) -> str:
        """What a custom call calls; empty for other ops."""
        return str(self.attrs.get("call_target_name", ""))

    def with_attrs(self, **attrs: Any) -> "Op":
        return self._replace(attrs={**self.attrs, **attrs})

    def with_comm(self, comm: Comm) -> "Op":
        return self.with_attrs(comm=comm)

    def with_trips(self, trips: int | None, assumed: bool = False) -> "Op":
        return self.with_attrs(trips=trips, assumed=True) if assumed else self.with_attrs(trips=trips)

    def with_taken(self, branch: int, assumed: bool = False) -> "Op":
        return self.with_attrs(taken=branch, assumed=True) if assumed else self.with_attrs(taken=branch)

    def describe(self) -> str:
        """The op and where the user wrote it, for a message."""
        location = self.source or self.scope
        return f"{self.target or self.kind}{f' at {location}' if location else ''}"


class CompilerMemory(NamedTuple):
    """A device's bytes, as the target's own compiler assigned them."""

    device_bytes: int
    host_bytes: int = 0
    exhausted_capacity: int | None = None  # if the compiler ran out of memory, how much it had


class Graph(NamedTuple):
    """The program that each device runs."""

    name: str
    main: Block
    devices: int = 1
    partitions: int = 1  # of each replica; a rank is replica * partitions + partition
    argument_names: tuple[str, ...] = ()
    donated: frozenset[int] = frozenset()  # ids of the arguments whose buffers results may take
    optimised: bool = False  # XLA has already fused it
    warnings: tuple[str, ...] = ()
    partitioned: bool = False  # we ran XLA's partitioner on it, so most of its collectives are not the user's
    mesh: tuple[tuple[str, int], ...] = ()  # each axis's name and size, outermost first; empty if it names none
    scheduled: bool = False  # its ops are in the compiler's order, and a collective with no DONE holds compute up
    host_arguments: frozenset[int] = frozenset()  # ids of the arguments that are in the host's memory
    host_results: frozenset[int] = frozenset()  # indices of the results that are
    compiler_memory: CompilerMemory | None = None  # with --compiler xla

    def with_notes(self, *notes: str) -> "Graph":
        return self._replace(warnings=(*self.warnings, *notes)) if notes else self


def running(op: Op) -> tuple[tuple[Block, int], ...]:
    """The bodies that a loop or conditional runs, each with how often; nothing for other ops.

    An unknown count is one and an unknown branch the first, until `profilers.costs.settle` has chosen.
    """
    if op.name == WHILE:
        trips = 1 if op.trips is None else op.trips
        return (op.bodies[0], trips + 1), (op.bodies[1], trips)
    if op.name == CASE:
        return ((op.bodies[op.taken or 0], 1),)
    return ()


def executed(ops: tuple[Op, ...], count: int = 1) -> Iterator[tuple[Op, int]]:
    """Each op that runs, with how often. Loops and conditionals give way to their contents; a fusion stays whole."""
    for op in ops:
        if op.name not in (WHILE, CASE):
            yield op, count
            continue
        for body, times in running(op):
            if times:
                yield from executed(body.ops, count * times)


def nested(ops: tuple[Op, ...]) -> Iterator[Op]:
    """Each op at every depth, whether it runs or not."""
    for op in ops:
        yield op
        for body in op.bodies:
            yield from nested(body.ops)


def communicates(op: Op) -> bool:
    """Whether it is a collective, or a loop or conditional with one in it."""
    return any(inner.comm for inner in nested((op,))) if op.name in (WHILE, CASE) else op.comm is not None


def reads(op: Op) -> tuple[Tensor, ...]:
    """An op's operands, and the tensors that its bodies take from outside."""
    if not op.bodies:
        return op.operands
    return op.operands + tuple(tensor for body in op.bodies for tensor in free_tensors(body))


def use_counts(block: Block) -> Counter[int]:
    """By id, how often each tensor is read by the block's ops or returned."""
    uses = Counter(tensor.id for op in block.ops for tensor in reads(op))
    uses.update(tensor.id for tensor in block.results)
    return uses


def free_tensors(block: Block) -> tuple[Tensor, ...]:
    """What a block uses and does not define, in order of first use."""
    defined = {tensor.id for tensor in block.arguments}
    defined.update(tensor.id for op in block.ops for tensor in op.results)
    used = [tensor for op in block.ops for tensor in reads(op)] + list(block.results)
    return tuple({tensor.id: tensor for tensor in used if tensor.id not in defined}.values())


def fresh_ids(graph: Graph) -> Iterator[int]:
    """Ids that no op or tensor of the graph has. The graph is walked only once the first is asked for."""
    largest = max((tensor.id for tensor in graph.main.arguments), default=0)
    for op in nested(graph.main.ops):
        largest = max(largest, op.id, *(tensor.id for tensor in op.results))
        for body in op.bodies:
            largest = max([largest, *(tensor.id for tensor in body.arguments)])
    yield from itertools.count(largest + 1)


def rewrite(block: Block, change: Callable[[Op], Op]) -> Block:
    """Apply `change` to every op, the contents of loops and conditionals first."""

    def visit(op: Op) -> Op:
        if op.name in (WHILE, CASE):
            op = op._replace(bodies=tuple(rewrite(body, change) for body in op.bodies))
        return change(op)

    return block._replace(ops=tuple(map(visit, block.ops)))


def with_tensors(block: Block, change: Callable[[Tensor], Tensor]) -> Block:
    """Apply `change` to every tensor, in loops and conditionals too. An unchanged op stays the same object."""

    def visit(op: Op) -> Op:
        operands, results = tuple(map(change, op.operands)), tuple(map(change, op.results))
        if op.name in (WHILE, CASE):
            op = op._replace(bodies=tuple(with_tensors(body, change) for body in op.bodies))
        is_same = (operands, results) == (op.operands, op.results)
        return op if is_same else op._replace(operands=operands, results=results)

    arguments, results = tuple(map(change, block.arguments)), tuple(map(change, block.results))
    return Block(arguments, tuple(map(visit, block.ops)), results)
