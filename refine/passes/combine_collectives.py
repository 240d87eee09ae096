"""Small collectives that do not depend on each other become one with several operands, which starts only once."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Mapping

from refine.ir.graph import CASE, WHILE, Block, Graph, Op, reads
from refine.passes.reductions import optimises_collectives
from refine.passes.target import Target

MIB = 1 << 20
# The most bytes of results in one collective, by kind. XLA's are in service/collective_utils.h.
_DEFAULT = dict.fromkeys(("all_gather", "all_reduce", "reduce_scatter"), 30 * MIB + 7)
# Usual values of --xla_gpu_*_combine_threshold_bytes in published MaxText recipes.
_RECIPE = {"all_gather": 1024 * MIB, "all_reduce": 1024 * MIB, "reduce_scatter": 128 * MIB}
# The TPU's compiler was seen to combine all-reduces, to 64 MiB and more, and nothing else. Its limit is not published.
_TPU = {"all_reduce": 128 * MIB}
_MOST_OPERANDS = 256
# A recipe's thresholds are tuned to about a layer. Outside a loop, one collective for all layers could not hide.
_FEWEST_IN_A_RECIPE = 8

Reads = dict[int, tuple[int, ...]]  # by an op's id, those of the tensors that it reads


def combine_collectives(graph: Graph, target: Target) -> Graph:
    """XLA's AllGatherCombiner, AllReduceCombiner and ReduceScatterCombiner."""
    if not optimises_collectives(graph, target):
        return graph
    thresholds = _TPU if target.family == "tpu" else _RECIPE if target.recipe else _DEFAULT
    return graph._replace(main=_combined(graph.main, thresholds, is_tuned=thresholds is _RECIPE))


def _combined(block: Block, thresholds: Mapping[str, int], is_tuned: bool = False) -> Block:
    ops = [
        op._replace(bodies=tuple(_combined(body, thresholds) for body in op.bodies)) if op.name in (WHILE, CASE) else op
        for op in block.ops
    ]
    alike = [group for group in _alike(ops, thresholds) if len(group) > 1]
    read = {op.id: tuple(tensor.id for tensor in reads(op)) for op in ops} if alike else {}
    # One sort of collective at a time: each must see the dependencies that combining the others has made.
    for group in alike:
        kind = group[0].kind
        threshold = min(thresholds[kind], _tuned_threshold(group)) if is_tuned else thresholds[kind]
        batches = [batch for batch in _batches(ops, {op.id for op in group}, threshold, read) if len(batch) > 1]
        if not batches:
            continue
        merged = {batch[0].id: _merged(batch) for batch in batches}
        gone = {op.id for batch in batches for op in batch[1:]}
        read.update((op.id, tuple(tensor.id for tensor in op.operands)) for op in merged.values())
        ops = [merged.get(op.id, op) for op in ops if op.id not in gone]
        # A gather is wanted for what follows it, and its operands are cheap. A reduction's operands are the work.
        ops = _operands_first(ops, read) if kind == "all_gather" else _users_later(ops, read)
    return block._replace(ops=tuple(ops))


def _tuned_threshold(group: list[Op]) -> int:
    """Bytes of results. It still lets one collective move what XLA's default does."""
    results = sum(op.result.nbytes for op in group)
    moved = max(results, sum(op.operands[0].nbytes for op in group), 1)
    return max(-(-results // _FEWEST_IN_A_RECIPE), _DEFAULT[group[0].kind] * results // moved)


def _alike(ops: list[Op], thresholds: Mapping[str, int]) -> list[list[Op]]:
    """The collectives that are small enough, sorted into those that could be one."""
    alike: dict[Hashable, list[Op]] = defaultdict(list)
    # Hashing a collective's groups takes a pass over all the ranks, and many collectives share one object.
    numbers: dict[Hashable, int] = {}
    number_by_identity: dict[int, int] = {}
    for op in ops:
        comm = op.comm
        if comm is None or len(op.results) != 1 or op.result.nbytes > thresholds.get(op.kind, -1):
            continue
        if id(comm.groups) not in number_by_identity:
            number_by_identity[id(comm.groups)] = numbers.setdefault(comm.groups, len(numbers))
        reducer = (op.result.dtype, *(inner.name for inner in op.bodies[0].ops)) if op.bodies else ()
        alike[op.kind, number_by_identity[id(comm.groups)], reducer].append(op)
    return list(alike.values())


def _batches(ops: list[Op], candidates: set[int], threshold: int, read: Reads) -> list[list[Op]]:
    """Runs of the candidates, in order. One that is too large for a run, or depends on it, begins the next.

    So a run depends only on earlier runs, and combining each makes no cycle.
    """
    batches: list[list[Op]] = [[]]
    nbytes = 0
    downstream: set[int] = set()  # the tensors that depend on the last run
    for op in ops:
        is_dependent = not downstream.isdisjoint(read[op.id])
        if op.id in candidates:
            if is_dependent or nbytes + op.result.nbytes > threshold or len(batches[-1]) == _MOST_OPERANDS:
                batches.append([])
                nbytes = 0
                downstream.clear()
            batches[-1].append(op)
            nbytes += op.result.nbytes
        if is_dependent or op.id in candidates:
            downstream.update(tensor.id for tensor in op.results)
    return batches


def _merged(batch: list[Op]) -> Op:
    first = batch[0]
    assert first.comm
    operands = tuple(operand for op in batch for operand in op.operands)
    comm = first.comm._replace(nbytes=sum(op.comm.nbytes for op in batch if op.comm))
    return first._replace(operands=operands, results=tuple(op.result for op in batch)).with_comm(comm)


def _makers(ops: list[Op], read: Reads) -> list[list[int]]:
    """For each op, the positions of those whose results it reads, in order."""
    position_of = {tensor.id: position for position, op in enumerate(ops) for tensor in op.results}
    return [sorted({position_of[tensor] for tensor in read[op.id] if tensor in position_of}) for op in ops]


def _operands_first(ops: list[Op], read: Reads) -> list[Op]:
    """The same order, except that an op is brought forward to the first that needs it."""
    makers = _makers(ops, read)
    placed: dict[int, Op] = {}
    pending = list(reversed(range(len(ops))))
    while pending:
        missing = [maker for maker in reversed(makers[pending[-1]]) if maker not in placed]
        if missing:
            pending += missing
        else:
            position = pending.pop()
            placed.setdefault(position, ops[position])
    return list(placed.values())


def _users_later(ops: list[Op], read: Reads) -> list[Op]:
    """The same order, except that an op is put off until all that it needs has been made."""
    makers = _makers(ops, read)
    users: list[list[int]] = [[] for _ in ops]
    for position, needed in enumerate(makers):
        for maker in needed:
            users[maker].append(position)
    waits = list(map(len, makers))
    ready = [position for position, count in enumerate(waits) if not count]
    ordered = []
    while ready:
        position = heapq.heappop(ready)
        ordered.append(ops[position])
        for user in users[position]:
            waits[user] -= 1
            if not waits[user]:
                heapq.heappush(ready, user)
    return ordered
