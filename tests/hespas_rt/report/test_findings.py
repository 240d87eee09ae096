"""What the first screen and the terminal say, and where the memory stands on the timeline."""

import jax
import jax.numpy as jnp
import pytest
from helpers import array, exported, mesh_of, per_device, traced
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import hespas_rt
from hespas_rt.cli.run_summary import show_summary
from hespas_rt.report import report_html
from hespas_rt.report.bounds import judge
from hespas_rt.report.findings import findings
from hespas_rt.report.memory_curve import memory_over_time
from hespas_rt.report.names import ShortLines
from hespas_rt.report.what_if import changes
from hespas_rt.run.schema import LloRow
from hespas_rt.studies.compare import compare
from hespas_rt.units import dollars, joules, percent, seconds

MIB = 2**20


def said(run):
    return " ".join(part for finding in findings(run.summary, judge(run.summary)) for part in finding)


@pytest.fixture(scope="module")
def waiting():
    def step(x):
        total = jax.lax.psum(jnp.tanh(x), "data")
        return jnp.tile(total, 4)

    return traced(exported(per_device(step, mesh_of(data=8), P(), P()), array(64 * MIB)), tokens=1000, price=3.6)


def test_each_kind_of_step_gets_its_own_advice(waiting):
    assert "Compute waits for communication" in said(waiting) and "all_reduce over data" in said(waiting)
    tiny = exported(lambda x: jax.lax.scan(lambda x, _: (x @ x, None), x, length=100)[0], array(2, 2))
    assert "fewer, larger kernels" in said(traced(tiny))
    assert "narrower type for the operands" in said(traced(exported(jnp.matmul, array(8192, 8192), array(8192, 8192))))
    assert "larger batch" in said(traced(exported(jnp.matmul, array(8, 16384), array(16384, 16384))))
    assert said(traced(exported(lambda x: x, array(4)))) == ""


def test_the_terminal_gives_the_range_the_tokens_and_the_cost(waiting, capsys):
    show_summary(waiting.summary.model_copy(update={"step_time_range_s": (1, 2), "host_memory_bytes": MIB}))
    lines = capsys.readouterr().out.splitlines()
    text, step_s = " ".join(" ".join(lines).split()), waiting.step_time_s
    assert max(map(len, lines)) <= 80
    assert f"Step time {seconds(step_s)} (likely 1 s to 2 s)" in text and "1 MiB on the host" in text
    assert f"Tokens {1000 / step_s:,.0f} a second" in text
    assert f"Cost {dollars(8 * step_s / 1000)} a step, {dollars(8 * step_s * 1000)} for a billion tokens" in text
    assert said(waiting) in text


def test_memory_changes_when_its_kernel_starts_and_not_during_the_wait_before(waiting):
    first, second = sorted((row for row in waiting.kernels if row.time_s > 1e-5), key=lambda row: row.order)
    kernels = [first.model_copy(update={"memory_bytes": 1}), second.model_copy(update={"memory_bytes": 2})]
    times_s, in_use = memory_over_time(judge(waiting.summary.model_copy(update={"kernels": kernels})), waiting.step)
    assert in_use == [1, 2]
    assert times_s == pytest.approx([0, waiting.step_time_s - second.time_s])
    # The timeline's order decides, and not the program's, from which a scheduler departs.
    swapped = [kernel.model_copy(update={"order": -kernel.order}) for kernel in kernels]
    assert memory_over_time(judge(waiting.summary.model_copy(update={"kernels": swapped})), waiting.step)[1] == [1, 2]


@given(st.sets(st.lists(st.sampled_from(["a", "b", "model.py"]), min_size=1, max_size=4).map("/".join), max_size=8))
def test_two_files_never_look_the_same(paths):
    lines = [f"{path}:1" for path in paths]
    short = dict(zip(lines, map(ShortLines(lines, "program.mlir").of, lines), strict=True))
    assert len(set(short.values())) == len(paths)
    assert all(line.endswith(name) for line, name in short.items())


def test_small_and_large_amounts_stay_readable():
    assert list(map(dollars, (0.0000123, 0.5, 12.345, 12345.6))) == ["$0.0000123", "$0.5", "$12.35", "$12,346"]
    assert list(map(joules, (1.5e-9, 0.25, 2400))) == ["1.5 nJ", "250 mJ", "2.4 kJ"]


def test_a_captures_gaps_are_idle_time_and_not_kernels(shared, capsys):
    run = hespas_rt.trace(shared / "outside" / "captures" / "gpu_amd_conv_tracelens.xplane.pb")
    idle_s, judgement = run.summary.statistics["idle_s"], judge(run.summary)
    assert said(run).startswith(f"The device runs nothing for {percent(idle_s, run.step_time_s)} of the step")
    assert sum(judgement.step_parts(run.summary).values()) == pytest.approx(run.step_time_s)
    best = changes(run.summary, judgement, run.step)[0]
    assert (best.name, best.step_time_s) == ("No idle time", pytest.approx(run.step_time_s - idle_s))
    compared_s = sum(pair.first for pair in compare(run.summary, run.summary).parts.values())
    assert idle_s < compared_s <= run.step_time_s
    llo = LloRow(utilisation={"XLU": 0, "MXU": 0.75}, stages_s={}, spills=3, fills=None)
    calls = [run.summary.custom_calls[0].model_copy(update={"llo": llo})]
    summary = run.summary.model_copy(update={"custom_calls": calls, "peak_memory_bytes": 0})
    show_summary(summary)
    printed = " ".join(capsys.readouterr().out.split())
    assert "Peak memory not known" in printed and "on 8 devices" in printed
    assert "Units MXU 75.0%, XLU 0.0% Registers 3 spills" in printed
    assert "MXU 75.0%" in report_html(summary, run.step)
