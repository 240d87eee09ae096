"""When a kernel can write its output over an input that nothing else needs: XLA's CanShareOperandBufferWithUser."""

from collections.abc import Sequence

from profilers.costs.elementwise import ARITHMETIC, CONVERSIONS, TRANSCENDENTAL
from profilers.costs.movement import VIEWS
from profilers.model.fusion.plan import Kernel
from refine.ir.graph import FUSION, Op, Tensor

_ELEMENTWISE = frozenset({*ARITHMETIC, *TRANSCENDENTAL, *CONVERSIONS, *VIEWS})


def can_overwrite(kernel: Kernel, source: Tensor, output: Tensor) -> bool:
    """Only if each element of the input is read just where the same element of the output is computed."""
    if kernel.cost is None or (source.size, source.nbytes, source.space) != (output.size, output.nbytes, output.space):
        return False
    if kernel.hero.name != FUSION:
        return _is_read_in_step(source.id, kernel.ops, output.id)
    body = kernel.hero.bodies[0]
    inner_output = body.results[kernel.outputs.index(output)]
    pairs = zip(body.arguments, kernel.hero.operands, strict=True)
    return all(_is_read_in_step(inner.id, body.ops, inner_output.id) for inner, outer in pairs if outer.id == source.id)


def _is_read_in_step(source_id: int, ops: Sequence[Op], output_id: int) -> bool:
    is_in_step = {source_id: True}  # of the tensors that depend on the source
    for op in ops:
        dependent = [is_in_step[tensor.id] for tensor in op.operands if tensor.id in is_in_step]
        if dependent:
            for tensor in op.results:
                is_in_step[tensor.id] = op.name in _ELEMENTWISE and all(dependent)
    return is_in_step.get(output_id, False)
