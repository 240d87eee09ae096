"""From a graph to the kernels that a compiler would launch for it."""

import itertools
from collections.abc import Iterator

from profilers.costs.fused import IN_PLACE, fused_cost
from profilers.costs.model import CostModel
from profilers.model.fusion.copies import CopyInserter
from profilers.model.fusion.dataflow import Dataflow, Group
from profilers.model.fusion.dead_carries import without_dead_carries
from profilers.model.fusion.layouts import is_foldable
from profilers.model.fusion.matmuls import stored_dtype
from profilers.model.fusion.multi_output import merge_neighbours
from profilers.model.fusion.narrowing import with_narrow_operands
from profilers.model.fusion.plan import Kernel, KernelPlan, Style
from profilers.model.fusion.prefetches import with_hbm_traffic
from profilers.model.fusion.producers import fuse_producers
from profilers.model.fusion.roles import Role
from profilers.model.fusion.simplify import Simplifier
from profilers.model.fusion.vmem import with_vmem
from refine.ir.graph import CASE, DONE, FUSION, WHILE, Block, Graph, Op, Tensor, reads, running

_OVERWRITING = frozenset({"stablehlo.optimization_barrier", "stablehlo.all_reduce", WHILE, DONE, *IN_PLACE})


def fuse(graph: Graph, costs: CostModel, style: Style | None) -> KernelPlan:
    """With no style each op is a kernel. A graph that XLA has optimised keeps the kernels that it has."""
    if graph.optimised or style is None:
        return _Fuser(graph, costs, None).plan(graph.main)
    fuser = _Fuser(graph, costs, style)
    main = without_dead_carries(graph.main)
    plan = fuser.plan(with_narrow_operands(main) if style.rounds_f32 else main)
    return with_vmem(plan, style.vmem_bytes, fuser.simplifier.cost) if style.vmem_bytes else plan


class _Fuser:
    def __init__(self, graph: Graph, costs: CostModel, style: Style | None) -> None:
        self._style, self._is_scheduled = style, graph.scheduled
        # The ops that a compiler would add have negative ids, so that they cannot be taken for the graph's.
        self.simplifier = Simplifier(costs, style, itertools.count(-1, -1))
        self._copies = CopyInserter(graph)

    def plan(self, block: Block) -> KernelPlan:
        ops = self.simplifier.ops(block)
        resolved = self.simplifier.resolved
        flow = Dataflow(ops, [resolved(reads(op)) if op.bodies else op.operands for op in ops], resolved(block.results))
        if self._style is None:
            singles = with_hbm_traffic([self._single(flow, index) for index in range(len(ops))], self.simplifier.cost)
            return KernelPlan(block.arguments, tuple(singles), flow.results, is_scheduled=self._is_scheduled)
        kernels = self._copies.with_copies(list(self._fused(flow, self._style)), flow.results, self._style)
        return KernelPlan(block.arguments, tuple(kernels), flow.results, self._style)

    def _single(self, flow: Dataflow, index: int) -> Kernel:
        op, role = flow.ops[index], flow.roles[index]
        bodies = tuple((self.plan(body), times) for body, times in _compiled_bodies(op))
        cost = self.simplifier.cost(op)
        if role is Role.SILENT or op.name == DONE or not (cost.bytes or cost.flops or cost.time_s or cost.warnings):
            reuses = op.operands[: len(op.results)] if op.name in _OVERWRITING else ()
            return Kernel((op,), op, flow.reads[index], op.results, None, reuses, bodies)
        return Kernel((op,), op, flow.reads[index], op.results, cost, _overwritten(op, role))

    def _fused(self, flow: Dataflow, style: Style) -> Iterator[Kernel]:
        groups = fuse_producers(flow, style)
        if style.multi_output:
            groups = merge_neighbours(flow, groups, style)
        needed = {tensor_id for group in groups for tensor_id in group.inputs} | {tensor.id for tensor in flow.results}
        for group in groups:
            if group.role in (Role.SILENT, Role.ALONE) or (group.role is Role.MATMUL and len(group.members) == 1):
                yield self._single(flow, group.hero)
            elif _is_absorbed_transpose(flow, group, style):
                hero, inputs = flow.ops[group.hero], tuple(group.inputs.values())
                yield Kernel((hero,), hero, inputs, hero.results, None, reuses=inputs)
            else:
                yield self._fusion(flow, group, needed)

    def _fusion(self, flow: Dataflow, group: Group, needed: set[int]) -> Kernel:
        hero = flow.ops[group.hero]
        members = tuple(flow.ops[index] for index in sorted(group.members))
        outputs = tuple(
            tensor
            for root in group.roots
            for tensor in flow.ops[root].results
            if tensor.id in needed or not flow.users[root]
        )
        cost = fused_cost(members, outputs, self.simplifier.cost)
        if group.role is Role.MATMUL and hero.kind == "dot_general":
            cost = cost._replace(operand_dtypes=tuple(stored_dtype(flow, group, side) for side in hero.operands[:2]))
        if hero.id < 0:  # an added copy belongs to the region of the dot that needs it
            hero = hero._replace(id=flow.ops[flow.users[group.hero][0]].id)
        return Kernel(members, hero, tuple(group.inputs.values()), outputs, cost, _overwritten(hero, group.role))


def _compiled_bodies(op: Op) -> tuple[tuple[Block, int], ...]:
    """A branch that the data might choose needs memory, even if it is not the one that is timed."""
    if op.name == CASE and op.is_assumed:
        return tuple((body, 1 if branch == op.taken else 0) for branch, body in enumerate(op.bodies))
    return running(op)


def _overwritten(op: Op, role: Role) -> tuple[Tensor, ...]:
    if op.name == FUSION:
        body = op.bodies[0]
        updated = {inner.operands[0].id for inner in body.ops if inner.kind in ("dynamic_update_slice", "scatter")}
        inputs = zip(body.arguments, op.operands, strict=True)
        return tuple(outer for inner, outer in inputs if inner.id in updated and outer.nbytes == op.result.nbytes)[:1]
    return op.operands[: len(op.results)] if role is Role.UPDATE else ()


def _is_absorbed_transpose(flow: Dataflow, group: Group, style: Style) -> bool:
    """A matmul beside it reads or writes in another order, as after XLA's TransposeFolding and LayoutAssignment."""
    if len(group.inputs) != 1 or len(group.roots) > 1:
        return False
    if not all(is_foldable(flow.ops[index], style) for index in group.members):
        return False
    producer = flow.producer.get(next(iter(group.inputs)))
    follows_matmul = producer is not None and flow.roles[producer] is Role.MATMUL
    return follows_matmul or flow.feeds_only_matmuls(group.hero)
