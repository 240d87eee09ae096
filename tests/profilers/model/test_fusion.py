"""What shares a kernel on a GPU and a TPU. Traffic is counted by formula, in whole tensors."""

import jax
import jax.numpy as jnp
import pytest
from helpers import array, exported, prepared, traced
from jax import lax

from profilers.costs.model import CostModel
from profilers.hardware.catalogue import find_hardware
from profilers.model.fusion.plan import VMEM, launches
from profilers.model.fusion.planner import kernel_plan
from refine.ir.graph import DONE, Block, Graph, Op, Tensor

MIB = 2**20
BF16 = jnp.bfloat16
SQUARE = array(512, 512)  # one MiB


def costs_of(function, *arguments, hardware="H100"):
    program = prepared(exported(function, *arguments))
    plan = kernel_plan(program.graph, program.costs, find_hardware(hardware))
    return [cost * count for _, cost, count in launches(plan)]


def mib_moved(function, *arguments, **options):
    return pytest.approx(sum(cost.bytes for cost in costs_of(function, *arguments, **options)) / MIB, abs=0.05)


@pytest.mark.parametrize(
    ("function", "tensors"),
    [
        (lambda x, w: jax.nn.relu(x @ w + w[0]), 3),  # a bias and a ReLU are its epilogue
        (lambda x, w: jnp.sin(x @ w), 5),  # a sine is not
        (lambda x, w: (x + w) @ w, 6),  # a sum of two tensors would double what it loads
        (lambda x, w: x[:256] @ w, 2),  # it reads a slice where it lies
        (lambda x, w: jax.nn.one_hot(x[0].astype(int), 512) @ w, 2),  # a one-hot matrix is never written
        (lambda x, w: jax.nn.softmax(x), 2),
        (lambda x, w: jax.nn.softmax(x, axis=0), 4),  # only rows stay in registers
        (lambda x, w: x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)), 2),
    ],
)
def test_a_gpus_trips_through_memory(function, tensors):
    assert mib_moved(function, SQUARE, SQUARE) == tensors


@pytest.mark.parametrize("hardware", ["H100", "TPUv5e"])
@pytest.mark.parametrize(
    ("dtype", "stored", "mib"), [(jnp.int8, "i8", 1), (jnp.int4, "i4", 0.5), (jnp.float8_e4m3fn, "f8E4M3FN", 1)]
)
def test_a_matmul_reads_narrow_weights_as_they_are_stored(hardware, dtype, stored, mib):
    arguments = array(8, 1024, dtype=BF16), array(1024, 1024, dtype=dtype), array(1024, dtype=BF16)
    [cost] = costs_of(lambda x, w, scales: x @ (scales * w.astype(BF16)), *arguments, hardware=hardware)
    assert cost.bytes == pytest.approx(mib * MIB, rel=0.1)
    assert cost.operand_dtypes == ("bf16", stored)


@pytest.mark.parametrize("queries", [1, 4])
def test_repeated_keys_are_read_once(queries):
    def scores(query, keys):
        return jnp.einsum("hqd,htd->hqt", query, jnp.repeat(keys, 4, axis=0))

    assert mib_moved(scores, array(8, queries, 256), array(2, 512, 256)) == 1 + queries * 3 / 128


def test_only_the_experts_that_a_token_chose_are_read():
    def experts(x, weights, chosen):
        return jnp.einsum("ti,taoi->tao", x, weights.astype(BF16)[chosen])

    arguments = array(1, 1024, dtype=BF16), array(8, 1024, 1024, dtype=jnp.int8), array(1, 2, dtype=jnp.int32)
    assert mib_moved(experts, *arguments) == 2


def test_a_table_is_not_converted_whole_for_a_look_up():
    arguments = array(65_536, 512), array(512, dtype=jnp.int32), array(512, 512, dtype=BF16)
    assert mib_moved(lambda table, ids, w: table.astype(BF16)[ids] @ w, *arguments) == 3


@pytest.mark.parametrize(("rows", "tensors"), [(1024, 2), (65_536, 4)])
def test_a_tpu_keeps_on_the_chip_only_what_fits(rows, tensors):
    x = array(rows, 1024)
    moved = mib_moved(lambda x: jnp.cos(lax.optimization_barrier(jnp.sin(x))), x, hardware="TPUv5e")
    assert moved == tensors * rows / 256


def test_a_tpu_keeps_a_recurrent_weight_on_the_chip_and_does_not_clear_a_scans_output():
    def scanned(w, xs):
        return lax.scan(lambda _, x: (None, x @ w), None, xs)[1]

    assert mib_moved(scanned, SQUARE, array(16, 512, 512), hardware="TPUv5e") == 2 * 16
    assert mib_moved(scanned, SQUARE, array(16, 512, 512)) == (1 + 3 + 2) * 16


@pytest.mark.parametrize(
    ("reader", "bytes_an_element"),
    [
        (lambda y, w: y @ w, 2),
        (lambda y, w: y.T[::-1].T @ w, 2),
        (lambda y, w: jnp.matmul(y, w, precision="highest"), 4),
        (lambda y, w: y @ w + y[:, :8], 4),
    ],
)
def test_a_tpu_stores_in_bf16_what_only_its_default_matmuls_read(reader, bytes_an_element):
    def step(x, w):
        return reader(lax.optimization_barrier(jnp.sin(x)), w)

    x = array(65_536, 1024)  # too large for VMEM
    assert costs_of(step, x, array(1024, 8), hardware="TPUv5e")[0].bytes_written == bytes_an_element * x.size
    assert costs_of(step, x, array(1024, 8))[0].bytes_written == 4 * x.size


def test_a_tpu_stacks_in_bf16_the_activations_that_only_gradients_multiply():
    def loss(ws, x):
        return lax.scan(lambda x, w: (x @ w, None), x, ws)[0].sum()

    run = traced(exported(jax.grad(loss), array(8, 1024, 1024), array(65_536, 1024)), hardware="TPUv5e")
    assert run.summary.peak_buffers[0].shape == "bf16[8,65536,1024]"


def test_a_scheduled_prefetch_shares_the_time_of_the_kernels_beside_it():
    x, w, fetching, y, fetched, z = (
        Tensor(id, (MIB,), "i8", MIB, MIB, space) for id, space in enumerate(["", "", VMEM, VMEM, VMEM, ""])
    )
    ops = (
        Op(11, "mhlo.copy", (w,), (fetching,), {"is_async": True}),
        Op(12, "stablehlo.negate", (x,), (y,), {}),
        Op(13, DONE, (fetching,), (fetched,), {}),
        Op(14, "stablehlo.add", (y, fetched), (z,), {}),
    )
    graph = Graph("step", Block((x, w), ops, (z,)), optimised=True, scheduled=True)
    plan = kernel_plan(graph, CostModel(), "tpu")
    assert [(kernel.hero.kind, cost.bytes) for kernel, cost, _ in launches(plan)] == [("negate", 2 * MIB), ("add", MIB)]


def test_a_plan_belongs_to_its_graph():
    costs = CostModel()
    small, large = (prepared(exported(jnp.negative, array(size))).graph for size in (8, 1024))
    moved = [sum(cost.bytes for _, cost, _ in launches(kernel_plan(graph, costs, "gpu"))) for graph in (small, large)]
    assert moved == [64, 8192]
    assert kernel_plan(large, costs, "gpu") is kernel_plan(large.with_notes("a warning"), costs, "gpu")


@pytest.mark.parametrize(("start", "tensors"), [(512, 2), (256, 4)])
def test_a_stack_that_is_only_taken_apart_is_never_built(start, tensors):
    def step(x, y):
        return lax.optimization_barrier(jnp.concatenate([x, y])[start : start + 512]) + 1

    assert traced(exported(step, SQUARE, SQUARE)).summary.bytes == pytest.approx(tensors * MIB, rel=0.01)


def test_a_tpu_writes_out_the_pages_that_it_gathers():
    def scores(query, pages, chosen):
        return jnp.einsum("d,ptd->pt", query, pages[chosen])

    arguments = array(1024), array(1024, 256, 1024), array(256, dtype=jnp.int32)
    assert mib_moved(scores, *arguments, hardware="TPUv6e") == 256 + 2 * 128 + 0.25  # the copy is in bf16


def test_zeros_that_a_scatter_needs_are_not_read_by_others():
    def step(x, at):
        zeros = jnp.zeros_like(x)
        return zeros.at[at].add(1.0), jnp.maximum(x, zeros)

    assert mib_moved(step, SQUARE, array(1, dtype=jnp.int32)) == 3
