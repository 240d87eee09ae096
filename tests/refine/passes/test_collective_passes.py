"""What XLA does to collectives, on graphs of a few ops."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refine.ir import dtypes
from refine.ir.graph import CONSTANT, WHILE, Block, Comm, Graph, Op, executed
from refine.passes.combine_collectives import MIB, combine_collectives
from refine.passes.create_reduce_scatters import create_reduce_scatters
from refine.passes.hoist_all_reduces import hoist_all_reduces
from refine.passes.reassociate_all_reduces import reassociate_all_reduces
from refine.passes.reassociate_reduce_scatters import reassociate_reduce_scatters
from refine.passes.target import Target
from refine.passes.verify import verify

GPU = Target("gpu")
ROWS, COLUMNS = ((0, 1), (2, 3)), ((0, 2), (1, 3))
IDS = itertools.count(1)


def tensor(size=4, dtype="f32"):
    return dtypes.tensor(next(IDS), (size,) if size else (), dtype)


class Builder:
    def __init__(self, *arguments):
        self.arguments, self.ops = arguments, []

    def op(self, kind, *operands, result=None, bodies=(), **attrs):
        result = result or operands[0]._replace(id=next(IDS))
        self.ops.append(Op(next(IDS), f"stablehlo.{kind}", operands, (result,), attrs, bodies))
        return result

    def collective(self, kind, operand, groups=ROWS, reducer="add"):
        size = {"all_gather": operand.size * 2, "reduce_scatter": operand.size // 2}.get(kind, operand.size)
        inner = Builder(tensor(0), tensor(0))
        bodies = () if kind == "all_gather" else (inner.block(inner.op(reducer, *inner.arguments)),)
        return self.op(kind, operand, result=tensor(size), bodies=bodies, comm=Comm(kind, operand.nbytes, groups))

    def loop(self, initial, make_body, trips=3):
        body, condition = (Builder(*(value._replace(id=next(IDS)) for value in initial)) for _ in range(2))
        bodies = (condition.block(), body.block(*make_body(body, *body.arguments)))
        results = tuple(value._replace(id=next(IDS)) for value in initial)
        self.ops.append(Op(next(IDS), WHILE, tuple(initial), results, {"trips": trips}, bodies))
        return results

    def block(self, *results):
        return Block(self.arguments, tuple(self.ops), results)

    def graph(self, *results, devices=4):
        return Graph("test", self.block(*results), devices, devices)


def evaluate(block, values):
    """A value has a row for each of four ranks."""
    for op in block.ops:
        operands = [values[operand.id] for operand in op.operands]
        if op.name == WHILE:
            for _ in range(op.trips):
                values.update(zip((argument.id for argument in op.bodies[1].arguments), operands, strict=True))
                operands = evaluate(op.bodies[1], values)
            results = operands
        elif op.comm:
            results = [communicate(op, operand) for operand in operands]
        elif op.name == CONSTANT:
            results = [np.full((4, op.result.size), op.value)]
        else:
            results = [
                {"add": np.add, "negate": np.negative, "reshape": np.copy, "reduce": np.copy}[op.kind](*operands)
            ]
        values.update(zip((result.id for result in op.results), results, strict=True))
    return [values[result.id] for result in block.results]


def communicate(op, value):
    rows = {}
    for group in map(list, op.comm.groups):
        total = value[group].sum(0) if not op.bodies or op.bodies[0].ops[0].kind == "add" else value[group].max(0)
        for position, rank in enumerate(group):
            choices = {"all_gather": value[group].ravel(), "reduce_scatter": np.array_split(total, 2)[position]}
            rows[rank] = choices.get(op.kind, total)
    return np.array([rows[rank] for rank in range(4)])


def collectives_after(rewrite, graph, target=GPU):
    """The kind, the operands and the count of each, once the results have been seen to be the same."""
    rewritten = rewrite(graph, target)
    verify(rewritten)
    if all(argument.size < 100 for argument in graph.main.arguments):
        random = np.random.default_rng(0)
        values = {argument.id: random.integers(99, size=(4, argument.size)) for argument in graph.main.arguments}
        for before, after in zip(
            *(evaluate(version.main, dict(values)) for version in (graph, rewritten)), strict=True
        ):
            assert before.tolist() == after.tolist()
    found = [(op, count) for op, count in executed(rewritten.main.ops) if op.comm]
    assert all(op.comm.nbytes == sum(operand.nbytes for operand in op.operands) for op, _ in found)
    return [(op.kind, len(op.operands), count) for op, count in found]


def independent(kind, sizes):
    main = Builder(*map(tensor, sizes))
    return main.graph(*(main.op("negate", main.collective(kind, main.op("negate", x))) for x in main.arguments))


@pytest.mark.parametrize(
    ("kind", "result_mib", "target", "operands"),
    [
        ("all_reduce", [10, 10, 10, 10, 31, 10], GPU, [3, 1, 2]),
        ("all_gather", [10, 10, 10, 10], GPU, [3, 1]),
        ("reduce_scatter", [10, 10, 10, 10], GPU, [3, 1]),
        ("all_gather", [400] * 24, Target("gpu", recipe=True), [2] * 12),
        ("all_gather", [40] * 24, Target("gpu", recipe=True), [3] * 8),
        ("all_reduce", [0.01] * 300, GPU, [256, 44]),
        ("all_reduce", [1, 1], Target("tpu"), [2]),
        ("all_reduce", [32, 32], Target("tpu"), [2]),
        ("all_gather", [1, 1], Target("tpu"), [1, 1]),
        ("all_reduce", [1, 1], Target("gpu", as_written=True), [1, 1]),
        ("all_reduce", [1, 1], Target(), [1, 1]),
    ],
)
def test_collectives_are_combined_up_to_the_threshold_on_their_results(kind, result_mib, target, operands):
    scale = {"all_gather": 0.5, "reduce_scatter": 2}.get(kind, 1)
    graph = independent(kind, [int(mib * MIB / 4 * scale) for mib in result_mib])
    assert [count for _, count, _ in collectives_after(combine_collectives, graph, target)] == operands


def test_only_like_collectives_that_do_not_need_each_other_are_combined():
    main = Builder(x := tensor())
    chain = main.collective("all_reduce", main.op("negate", main.collective("all_reduce", x)))
    others = main.collective("all_reduce", x, COLUMNS), main.collective("all_reduce", x, reducer="maximum")
    assert collectives_after(combine_collectives, main.graph(chain, *others)) == [("all_reduce", 1, 1)] * 4


def test_two_pairs_that_would_wait_for_each_other_are_not_both_combined():
    main = Builder(x := tensor())
    first = main.collective("all_reduce", main.collective("all_reduce", x, ROWS), COLUMNS)
    second = main.collective("all_reduce", main.collective("all_reduce", x, COLUMNS), ROWS)
    assert len(collectives_after(combine_collectives, main.graph(first, second))) == 3


def test_gathers_start_at_the_first_and_reductions_as_soon_as_their_operands_are_made():
    for kind in ("all_gather", "all_reduce"):
        ops = combine_collectives(independent(kind, [4, 4]), GPU).main.ops
        assert [op.kind for op in ops] == ["negate", "negate", kind, "negate", "negate"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 99), st.integers(0, 99), st.booleans()), max_size=25))
def test_no_pass_changes_what_a_program_computes(steps):
    main = Builder(tensor(8), tensor(8))
    values, unused = list(main.arguments), {}
    for choice, first, second, by_rows in steps:
        x = values[first % len(values)]
        alike = [value for value in values if value.size == x.size]
        y = alike[second % len(alike)]
        kind = ("all_reduce", "all_reduce", "all_gather", "reduce_scatter", "add", "add")[choice]
        if kind == "add" or not 2 <= x.size <= 32:
            values.append(main.op("add", x, y))
            unused.pop(y.id, None)
        else:
            values.append(main.collective(kind, x, ROWS if by_rows else COLUMNS))
        unused.pop(x.id, None)
        unused[values[-1].id] = values[-1]
    for rewrite in (combine_collectives, reassociate_all_reduces, reassociate_reduce_scatters):
        collectives_after(rewrite, main.graph(*unused.values()))


@pytest.mark.parametrize(("is_read_again", "count"), [(False, 1), (True, 3)])
def test_reduce_scatters_that_are_only_summed_become_one(is_read_again, count):
    main = Builder(tensor(), tensor(), tensor())
    q, k, v = (main.collective("reduce_scatter", x) for x in main.arguments)
    graph = main.graph(main.op("add", main.op("add", q, k), v), *([q] if is_read_again else []))
    assert len(collectives_after(reassociate_reduce_scatters, graph)) == count


def accumulate(body, total, x):
    term = body.op("reduce", body.op("reshape", body.collective("all_reduce", x)))  # over an axis of one element
    return body.op("add", total, term), body.op("negate", x)


@pytest.mark.parametrize("starts_at_zero", [True, False])
def test_a_running_sum_is_reduced_once_after_its_loop(starts_at_zero):
    main = Builder(start := tensor(), x := tensor())
    start = main.op("constant", result=tensor(), value=0) if starts_at_zero else start
    graph = main.graph(*main.loop((start, x), accumulate))
    assert collectives_after(hoist_all_reduces, graph) == [("all_reduce", 1, 1)]
    assert collectives_after(hoist_all_reduces, graph, Target("gpu", as_written=True)) == [("all_reduce", 1, 3)]


def test_a_reduction_leaves_nested_loops():
    main = Builder(tensor(), tensor())
    graph = main.graph(*main.loop(main.arguments, lambda outer, *carried: outer.loop(carried, accumulate)))
    assert collectives_after(hoist_all_reduces, graph) == [("all_reduce", 1, 1)]


@pytest.mark.parametrize(
    "make_body",
    [
        lambda body, total, x: (body.op("add", total, body.collective("all_reduce", total)), x),
        lambda body, total, x: (updated := body.op("add", total, body.collective("all_reduce", x)), updated),
        lambda body, total, x: (body.op("add", total, reduced := body.collective("all_reduce", x)), reduced),
        lambda body, total, x: (body.op("add", body.op("add", total, x), body.collective("all_reduce", x)), x),
        lambda body, total, x: (body.op("add", total, body.collective("all_reduce", x, reducer="maximum")), x),
    ],
    ids=["residual stream", "sum is read", "term is read", "local term", "maximum"],
)
def test_a_reduction_that_the_loop_needs_stays_in_it(make_body):
    main = Builder(tensor(), tensor())
    graph = main.graph(*main.loop(main.arguments, make_body))
    assert collectives_after(hoist_all_reduces, graph) == [("all_reduce", 1, 3)]


@pytest.mark.parametrize("varies_as_an_array", [False, True])
def test_an_all_reduce_that_is_sliced_by_a_table_of_offsets_is_a_reduce_scatter(varies_as_an_array):
    main = Builder(x := tensor(8))
    rank = main.op("partition_id", result=tensor(0, "ui32"))
    table = main.op("constant", result=tensor(4, "ui32"), value=(1, 0, 0, 1))
    offset = main.op("dynamic_slice", table, rank, result=tensor(1, "ui32"))
    if varies_as_an_array:
        wide = main.op("broadcast_in_dim", offset, result=tensor(3, "ui32"), broadcast_dimensions=(0,))
        offset = main.op("slice", wide, result=tensor(1, "ui32"), start_indices=(1,), limit_indices=(2,), strides=(1,))
    width = main.op("constant", result=tensor(0, "ui32"), value=4)
    offset = main.op("multiply", main.op("reshape", offset, result=tensor(0, "ui32")), width)
    part = main.op("dynamic_slice", main.collective("all_reduce", x, ((0, 1, 2, 3),)), offset, result=tensor(4))
    rewritten = create_reduce_scatters(main.graph(part), GPU)
    verify(rewritten)
    assert [(op.kind, op.comm.groups) for op in rewritten.main.ops] == [
        ("reduce_scatter", ((1, 0), (2, 3))),
        ("all_reduce", ((1, 2), (0, 3))),
    ]
