"""HLO is read as it is: against XLA's own conversion to StableHLO, and against what a compiler's output says."""

import lzma
import re
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from helpers import DATA, array, opened, prepared, traced
from hypothesis import given, strategies
from jax import lax

from hespas_rt import InputError
from profilers.costs.model import CostModel
from refine.ir.graph import CONSTANT, DONE, FUSION, WHILE, executed, nested
from refine.ir.request import Request
from refine.passes.count_loops import with_counts
from refine.passes.verify import verify

SUM = "sum {\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b)\n}\n"
PAIR = "channel_id=1, replica_groups={{0,1}}, use_global_device_ids=true"


def read(program, needs_module=False, **request):
    content = program.encode() if isinstance(program, str) else program
    graph = opened(content).walked_graph(Request(needs_module=needs_module, **request))[0]
    verify(graph)
    return graph


def scheduled(entry, before=""):
    return f"HloModule m, is_scheduled=true, num_partitions=2\n{SUM}{before}\nENTRY e {{\n{entry}\n}}"


def steps(block):
    return [(op.kind, op.instruction) for op in block.ops if op.name != CONSTANT]


def assorted(x, kernel, ids):
    y = lax.conv_general_dilated(x, kernel, (2, 1), "SAME", rhs_dilation=(1, 2), feature_group_count=2)
    y = lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").reshape(8, -1)
    y = lax.fori_loop(0, 5, lambda i, y: jnp.tanh(y @ y.T @ y) + i, y)
    y = lax.cond(ids[0] > 0, lambda y: jnp.sort(y), lambda y: jnp.pad(y[:, 2:], ((0, 0), (1, 1))), y)
    y = y[ids].at[ids].add(1.0) + jnp.fft.rfft(y[0]).real.sum()
    return lax.top_k(y, 3), jnp.dot(y, y.T, precision="BF16_BF16_F32_X3"), jnp.cumsum(y.astype(jnp.bfloat16), 1)


ARGUMENTS = array(2, 4, 16, 16), array(8, 2, 3, 3), array(6, dtype=jnp.int32)
ASSORTED = jax.jit(assorted).trace(*ARGUMENTS).lower(lowering_platforms=("cuda",)).compiler_ir("hlo")
ASSORTED_TEXT = ASSORTED.as_hlo_text()


def test_the_walk_of_hlo_finds_the_work_that_the_walk_of_its_conversion_does():
    def work(needs_module):
        costs, main = CostModel(), with_counts(read(ASSORTED.as_serialized_hlo_module_proto(), needs_module).main)
        ops = [(op, count) for op, count in executed(main.ops) if op.name != CONSTANT]
        return Counter((op.name, str(op.results[0]), count, costs(op)) for op, count in ops)

    direct = work(False)
    assert direct == work(True) and len(direct) > 25


def test_a_collective_starts_where_the_compiler_put_it_and_is_waited_for_later():
    graph = read(
        scheduled(f"""
          x = f32[8] parameter(0)
          start = (f32[8], f32[16]) all-gather-start(x), dimensions={{0}}, {PAIR}
          meanwhile = f32[8] negate(x)
          done = f32[16] all-gather-done(start)
          blocking = f32[8] all-reduce(meanwhile), to_apply=sum, {PAIR}
          ROOT both = (f32[16], f32[8]) tuple(done, blocking)""")
    )
    gather, _, wait, _ = graph.main.ops
    assert graph.scheduled
    assert steps(graph.main) == [
        ("all_gather", "start"),
        ("negate", "meanwhile"),
        ("done", "done"),
        ("all_reduce", "blocking"),
    ]
    assert (gather.comm.nbytes, gather.comm.groups, wait.operands) == (32, ((0, 1),), gather.results)


def test_a_collective_that_is_waited_for_in_the_next_iteration():
    future = "(f32[8], f32[8], u32[], u32[])"
    permute = "collective-permute-start(x), channel_id=1, source_target_pairs={{0,1},{1,0}}"
    loop = f"""
      more {{
        state = {future} parameter(0)
        ROOT go = pred[] constant(true)
      }}
      step {{
        state = {future} parameter(0)
        arrived = f32[8] collective-permute-done(state)
        x = f32[8] negate(arrived)
        ROOT again = {future} {permute}
      }}"""
    entry = f"""
      x = f32[8] parameter(0)
      first = {future} {permute}
      loop = {future} while(first), condition=more, body=step, backend_config={{"known_trip_count":{{"n":"7"}}}}
      ROOT last = f32[8] collective-permute-done(loop)"""
    main = read(scheduled(entry, loop)).main
    body = next(op for op in main.ops if op.name == WHILE).bodies[1]
    assert steps(body) == [("done", "arrived"), ("negate", "x"), ("collective_permute", "again")]
    assert body.ops[0].operands == (body.arguments[1],)
    assert sum(count for op, count in executed(main.ops) if op.comm) == 8


@pytest.mark.parametrize(
    ("shape", "nbytes", "space"),
    [
        ("bf16[3,100]{1,0:T(8,128)(2,1)}", 8 * 128 * 2, ""),
        ("f32[130,3]{0,1:T(8,128)S(1)}", 256 * 8 * 4, "vmem"),
        ("f32[]{:T(128)}", 512, ""),
        ("s4[6]{0:E(4)}", 3, ""),
        ("s4[6]{0}", 6, ""),
        ("f32[6]{0:S(5)}", 24, "host"),
    ],
)
def test_a_tensor_has_its_layouts_padding_and_memory_space(shape, nbytes, space):
    graph = read(scheduled(f"x = {shape} parameter(0)\nROOT y = {shape} copy(x)"))
    assert (graph.main.results[0].nbytes, graph.main.results[0].space) == (nbytes, space)


def test_a_tpus_chain_of_fusions_is_one_collective_with_a_matmul_meanwhile():
    graph = read(DATA / "optimised_hlo" / "tpu_v5e_4_devices.hlo.gz")
    by_name = {op.instruction: op for op in graph.main.ops if op.name != CONSTANT}
    start, meanwhile, done = (
        by_name[name] for name in ("async-collective-start", "fusion.111", "async-collective-done")
    )
    assert (start.comm.kind, done.name, done.operands) == ("all_gather", DONE, start.results)
    assert (meanwhile.name, meanwhile.attrs["estimated_cycles"]) == (FUSION, 73564)
    assert CostModel()(meanwhile).matmul_flops == 2 * 2048 * 2048 * 1024
    assert not any(op.comm for op in nested(meanwhile.bodies[0].ops))
    assert graph.mesh == (("data", 2), ("model", 2))


def test_a_tpus_reduce_scatter_may_pad_its_operand_first():
    fused = f"""fused {{
      whole = f32[6,8] parameter(0)
      zero = f32[] constant(0)
      padded = f32[8,8] pad(whole, zero), padding=0_2x0_0
      summed = f32[8,8] all-reduce(padded), {PAIR}, to_apply=sum
      rank = u32[] partition-id()
      rows = u32[] constant(4)
      row = u32[] multiply(rank, rows)
      column = u32[] constant(0)
      ROOT kept = f32[4,8] dynamic-slice(summed, row, column), dynamic_slice_sizes={{4,8}}
    }}"""
    graph = read(scheduled("x = f32[6,8] parameter(0)\nROOT y = f32[4,8] fusion(x), kind=kCustom, calls=fused", fused))
    padding, scatter = graph.main.ops
    assert (padding.result.shape, scatter.comm.kind, scatter.comm.nbytes) == ((8, 8), "reduce_scatter", 8 * 8 * 4)


def test_an_optimised_module_of_2024(shared):
    """Pax's training step. Its instructions are numbered across the module, and its groups are in an older field."""
    proto = (shared / "outside/measurements/nsys-jax/sm_8.0_gpu_after_optimizations.hlo.pb.xz").read_bytes()
    graph = read(lzma.decompress(proto))
    assert (graph.devices, len(graph.donated), graph.scheduled) == (4, 449, True)
    started = {tensor.id for op in graph.main.ops if op.comm for tensor in op.results}
    assert started == {tensor.id for op in graph.main.ops if op.name == DONE for tensor in op.operands} != set()


@pytest.mark.parametrize("needs_module", [False, True])
@pytest.mark.parametrize(
    ("root", "sent"),
    [
        ("(f32[8,4], f32[]) collective-permute(x, order), channel_id=1, source_target_pairs={{0,1},{1,0}}", 132),
        ("(f32[16,4], f32[]) all-gather(x, order), replica_groups={{0,1}}, dimensions={0}", 128),
        ("(f32[4,4], f32[]) reduce-scatter(x, order), replica_groups={{0,1}}, dimensions={0}, to_apply=sum", 128),
    ],
)
def test_a_collective_of_several_operands(root, sent, needs_module):
    text = f"HloModule m\n{SUM}ENTRY e {{\nx = f32[8,4] parameter(0)\norder = f32[] parameter(1)\nROOT r = {root}\n}}"
    assert sum(op.comm.nbytes for op in read(text, needs_module).main.ops if op.comm) == pytest.approx(sent, abs=4)


@pytest.mark.parametrize("needs_module", [False, True])
def test_empty_groups_are_all_devices_and_a_warning_until_their_count_is_given(needs_module):
    root = "f32[8] all-reduce(x), replica_groups={}, to_apply=sum"
    text = f"{SUM}ENTRY e {{\nx = f32[8] parameter(0)\nROOT r = {root}\n}}"
    assert [note.code for note in read(text, needs_module).warnings] == ["devices-assumed"]
    given = read(text, needs_module, devices=4)
    assert ([op.comm.groups for op in given.main.ops], given.warnings) == ([((0, 1, 2, 3),)], ())


def test_an_attribute_of_another_xla_is_dropped_with_a_warning():
    text = """HloModule m, new_setting={1,2}, is_scheduled=true
      ENTRY e {
        x = f32[8,4] parameter(0), metadata={op_name="x" new_field="a b"}
        y = f32[8,8] dot(x, x), novelty={a,"b,}"}, lhs_contracting_dims={1}, rhs_contracting_dims={1}
        ROOT z = f32[8,8] dot(y, y), lhs_contracting_dims={1}, rhs_contracting_dims={1}, novelty=3
      }"""
    run = traced(text.encode())
    assert run.summary.matmul_flops == 2 * 8 * 8 * (4 + 8)
    assert "new_setting, new_field, novelty" in run.warnings[0]


def test_a_constant_that_is_left_out_is_refused_only_if_it_decides_a_count():
    def program(bound):
        return f"""HloModule m
          more {{
            i = s32[] parameter(0)
            table = s32[64] constant({{...}})
            entry = s32[1] slice(table), slice={{[3:4]}}
            n = s32[] {bound}
            ROOT go = pred[] compare(i, n), direction=LT
          }}
          step {{
            i = s32[] parameter(0)
            one = s32[] constant(1)
            ROOT next = s32[] add(i, one)
          }}
          ENTRY e {{
            zero = s32[] constant(0)
            ROOT loop = s32[] while(zero), condition=more, body=step
          }}""".encode()

    assert prepared(program("constant(5)")).graph.main.ops[-1].trips == 5
    with pytest.raises(InputError, match="left out decides how often"):
        prepared(program("reshape(entry)"))


@pytest.mark.parametrize(
    ("root", "message"),
    [
        ("f32[8,8] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}", "contracting sizes"),
        ("f32[8,9] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}", r"is not f32\[8,9\]"),
        ("f32[4] add(x, x)", "shapes differ"),
        ("f32[8,4] call(x), to_apply=sum", "takes 2 operands"),
    ],
)
def test_hlo_that_does_not_fit_together_is_refused_with_the_instruction(root, message):
    with pytest.raises(InputError, match=f"%wrong.*{message}"):
        read(f"HloModule m\n{SUM}ENTRY e {{\nx = f32[8,4] parameter(0)\nROOT wrong = {root}\n}}")


@given(data=strategies.data())
def test_hlo_with_a_changed_number_is_timed_or_refused(data):
    """XLA's parser checks few shapes, so a cost rule must never be the first to meet a wrong one."""
    numbers = list(re.finditer(r"(?<=[\[{,=:])\d+", ASSORTED_TEXT))
    changed = data.draw(strategies.sampled_from(numbers))
    text = f"{ASSORTED_TEXT[: changed.start()]}{data.draw(strategies.integers(0, 5))}{ASSORTED_TEXT[changed.end() :]}"
    try:
        assert traced(text.encode()).step_time_s > 0
    except InputError as error:
        assert "jaxlib could not" not in error.cause or "crashed" in error.cause
