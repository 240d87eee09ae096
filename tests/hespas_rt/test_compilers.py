"""--compiler xla. What needs a compiler skips without its extra, unless HESPAS_RT_COMPILERS insists, as in CI."""

import importlib.metadata
import os

import jax
import jax.numpy as jnp
import pytest
from helpers import array, exported, mesh_of, traced
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from hespas_rt import InputError, compiling
from profilers.hardware.catalogue import find_hardware
from refine.compiling.chips import chips
from refine.compiling.flags import parse_flags
from refine.compiling.job import Compiled
from refine.frontend.compilers.memory import exhausted_memory
from refine.ir.graph import CompilerMemory

MIB, GIB = 2**20, 2**30
BF16 = jnp.bfloat16


def is_installed(package):
    return any(importlib.metadata.distributions(name=package))


def needs(package):
    return pytest.mark.skipif(
        not (is_installed(package) or os.environ.get("HESPAS_RT_COMPILERS")), reason=f"no {package}"
    )


needs_gpu, needs_tpu = needs("jax-cuda13-pjrt"), needs("libtpu")


def compiled(program, hardware, **options):
    return traced(program, hardware=hardware, compiler="xla", **options).summary


def sharded_step(platform):
    """A step of one dense layer under FSDP on four devices."""
    mesh = mesh_of(fsdp=4)
    rows = NamedSharding(mesh, P("fsdp"))

    def step(w, x):
        def loss(w):
            return jnp.tanh(lax.with_sharding_constraint(x @ w, rows)).astype(jnp.float32).sum()

        return w - jax.grad(loss)(w)

    arguments = array(1024, 1024, dtype=BF16, on=(mesh, P("fsdp"))), array(8192, 1024, dtype=BF16, on=(mesh, P("fsdp")))
    return jax.export.export(jax.jit(step, out_shardings=rows, donate_argnums=0), platforms=[platform])(*arguments)


@needs_gpu
def test_a_sharded_step_is_compiled_for_an_h100_once(monkeypatch):
    program = sharded_step("cuda")
    summary = compiled(program, "H100")
    assert (summary.devices, summary.fits) == (4, True)
    assert summary.matmul_flops == 2 * 2 * 2048 * 1024 * 1024
    assert {(row.kind, row.axes) for row in summary.collectives} == {
        ("all_gather", ("fsdp",)),
        ("reduce_scatter", ("fsdp",)),
    }
    # The arguments, and at the least the gathered weights and the layer's output.
    assert summary.argument_bytes == 4.5 * MIB and 10.5 * MIB <= summary.peak_memory_bytes < 20 * MIB
    assert summary.step_time_s == pytest.approx(traced(program, hardware="H100").step_time_s, rel=0.25)
    monkeypatch.setattr(compiling, "compile_module", lambda *_: pytest.fail("it was compiled again"))
    assert compiled(program, "H100").peak_memory_bytes == summary.peak_memory_bytes


@needs_gpu
def test_flags_reach_the_compiler():
    program = exported(jnp.matmul, array(512, 512, dtype=BF16), array(512, 512, dtype=BF16))
    summary = compiled(
        program, "A100_SXM_80GB", compiler_flags=["--xla_gpu_enable_triton_gemm=false"], overlap="recipe"
    )
    assert any("cublas" in row.name for row in summary.kernels) and summary.matmul_flops == 2 * 512**3
    with pytest.raises(InputError, match=r"(?s)xla_gpu_go_faster.*--compiler-flag"):
        compiled(program, "H100", compiler_flags=["xla_gpu_go_faster"])


@needs_gpu
def test_a_call_whose_library_is_absent_is_compiled_around():
    program = jax.jit(lambda x: jax.ffi.ffi_call("my_norm", x)(x * 2)).lower(array(512, 512))
    assert [row.target for row in compiled(program, "H100").custom_calls] == ["my_norm"]


@needs_tpu
def test_a_tiny_step_is_compiled_for_a_tpu():
    mesh = mesh_of(tp=4)
    arguments = array(128, 512, dtype=BF16, on=(mesh, P(None, "tp"))), array(512, 128, dtype=BF16, on=(mesh, P("tp")))
    step = jax.jit(jnp.matmul, out_shardings=NamedSharding(mesh, P()))
    summary = compiled(jax.export.export(step, platforms=["tpu"])(*arguments), "TPUv5e", overlap="recipe")
    assert (summary.matmul_flops, summary.fits) == (2 * 128**3, True)
    assert [(row.kind, row.group_size) for row in summary.collectives] == [("all_reduce", 4)]


@needs_tpu
def test_running_out_of_memory_is_an_answer():
    def outer_products(x):
        first, second = lax.optimization_barrier((jnp.outer(x, x), jnp.outer(x, x + 1)))
        return first.sum() + second.sum()

    summary = compiled(exported(outer_products, array(49_152), platforms=["tpu"]), "TPUv5e")
    assert summary.fits is False and summary.step_time_s > 0
    assert summary.peak_memory_bytes == pytest.approx(18 * GIB, rel=0.01)
    assert "compiler-out-of-memory" in {note.code for note in summary.notes}


def test_output_that_cannot_be_read_still_gives_the_compilers_memory(monkeypatch):
    monkeypatch.setattr(compiling, "compiler_identity", lambda platform: {})
    monkeypatch.setattr(compiling, "compile_module", lambda *_: Compiled(b"HloModule m\nENTRY {", CompilerMemory(GIB)))
    program = exported(jnp.negative, array(8), platforms=["cuda"])
    summary = compiled(program, "H100", cache=False)
    assert (summary.peak_memory_bytes, summary.step_time_s) == (GIB, traced(program, hardware="H100").step_time_s)
    assert [note.code for note in summary.notes] == ["compiler-unreadable"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hardware": "MI300X"}, "cannot compile for MI300X.*H100_SXM_80GB"),
        ({"hardware": "H100", "fusion": False}, "--no-fusion"),
        ({"hardware": "H100", "compiler_flags": ["=1"]}, "not NAME=VALUE"),
        ({"hardware": "H100", "compiler_flags": ["xla_a='b"]}, "not NAME=VALUE"),
        ({"hardware": "TPUv5e", "slice_shape": "4 by 4"}, "--slice-shape"),
    ],
)
def test_what_cannot_be_compiled_is_refused(options, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        compiled(exported(jnp.negative, array(8)), **options)


@pytest.mark.skipif(is_installed("libtpu"), reason="it is installed")
def test_a_missing_compiler_names_its_extra():
    with pytest.raises(InputError, match=r"(?s)libtpu.*\[tpu-compiler\]"):
        compiled(exported(jnp.negative, array(8)), "TPUv6e")


def test_flags_are_read_as_recipes_write_them():
    assert parse_flags(["--xla_b=1 --xla_a", "xla_b=2"]) == ("xla_a=true", "xla_b=2")


@pytest.mark.parametrize(
    "message",
    [
        "the total memory required for HLO temporaries (18.00G) exceeds available HBM (15.75G).",
        "Ran out of memory in memory space hbm. Used 18.00G of 15.75G hbm. Exceeded hbm capacity by 2.25G.",
    ],
)
def test_the_size_is_read_from_the_compilers_refusal(message):
    assert exhausted_memory(message) == (18 * GIB, 0, 15.75 * GIB)
    assert exhausted_memory(message.replace("HBM", "VMEM").replace("hbm", "vmem")) is None


def test_each_chip_is_a_preset_and_has_the_slices_that_are_sold():
    assert all(find_hardware(name).name == name for name in chips())
    assert [chips()["TPUv5e"].slice_shape(count) for count in (1, 8, 32, 256)] == [(2, 2), (2, 4), (4, 8), (16, 16)]
    assert [chips()["TPUv5p"].slice_shape(count) for count in (4, 8, 16, 128)] == [
        (2, 2, 1),
        (2, 2, 2),
        (2, 2, 4),
        (4, 4, 8),
    ]
