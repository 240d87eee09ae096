"""A slice of a concatenation that is just one of its parts is that part.

An unrolled scan stacks what it saves for the backward pass, which slices it apart again. XLA never builds that stack.
"""

from refine.ir.graph import CASE, WHILE, Block, Graph, Op, Tensor, nested, use_counts
from refine.passes.target import Target


def forward_slices(graph: Graph, target: Target) -> Graph:
    """As XLA's AlgebraicSimplifier does."""
    if not target.is_modelled or target.as_written or graph.optimised:
        return graph
    if not any(op.name == "stablehlo.concatenate" for op in nested(graph.main.ops)):
        return graph
    main = _forwarded(graph.main)
    return graph if main is graph.main else graph._replace(main=main)


def _forwarded(block: Block) -> Block:
    concatenations: dict[int, Op] = {}
    bypassed: set[int] = set()
    ops = []
    for op in block.ops:
        if op.kind == "concatenate":
            concatenations[op.result.id] = op
        elif op.kind == "slice" and op.result.shape == op.operands[0].shape and op.operands[0].id in concatenations:
            concatenations[op.result.id] = concatenations[op.operands[0].id]  # a slice of all of it
            bypassed.add(op.operands[0].id)
        elif op.kind == "slice" and (part := _part(op, concatenations, bypassed)):
            op = op._replace(name="stablehlo.reshape", operands=(part,), attrs={})
        elif op.name in (WHILE, CASE):
            bodies = tuple(map(_forwarded, op.bodies))
            if any(new is not old for new, old in zip(bodies, op.bodies, strict=True)):
                op = op._replace(bodies=bodies)
        ops.append(op)
    if all(new is old for new, old in zip(ops, block.ops, strict=True)):
        return block
    return _without_unused(block._replace(ops=tuple(ops)), bypassed)


def _part(slice_op: Op, concatenations: dict[int, Op], bypassed: set[int]) -> Tensor | None:
    """JAX nests long concatenations, so the part may be some levels down."""
    source, wanted = slice_op.operands[0], slice_op.result
    starts, passed = list(slice_op.attrs["start_indices"]), set()
    while (source.shape != wanted.shape or any(starts)) and source.id in concatenations:
        passed.add(source.id)
        concatenation = concatenations[source.id]
        axis = concatenation.attrs["dimension"]
        for part in concatenation.operands:
            source = part
            if starts[axis] < part.shape[axis]:
                break
            starts[axis] -= part.shape[axis]
    is_dense = all(stride == 1 for stride in slice_op.attrs["strides"])
    if not passed or source.shape != wanted.shape or any(starts) or not is_dense:
        return None
    bypassed |= passed
    return source


def _without_unused(block: Block, bypassed: set[int]) -> Block:
    uses, kept = use_counts(block), []
    for op in reversed(block.ops):
        if op.results and op.result.id in bypassed and not uses[op.result.id]:
            uses.subtract(tensor.id for tensor in op.operands)
        else:
            kept.append(op)
    return block._replace(ops=tuple(reversed(kept)))
