"""Reading captures: made-up ones whose answers are known, and real GPU and TPU ones against XProf."""

import json

import jax
import jax.numpy as jnp
import pytest
from helpers import command
from hypothesis import given
from hypothesis import strategies as st
from made_up_captures import marks, space

from hespas_rt import InputError
from profilers.measuring.capture.events import Event, read_capture
from profilers.measuring.capture.shares import apportion
from profilers.measuring.capture.table import capture_table
from profilers.measuring.pjrt.attribution import attribute
from profilers.measuring.sampling import Samples
from refine.support.limits import DEFAULT_LIMITS


def measured(planes, runs):
    found = attribute(space(planes), b"", Samples([50e-6] * runs, [0] * runs))
    return found, {kernel.name: kernel.seconds for kernel in found.kernels}


def test_an_asynchronous_op_ends_at_its_end_event():
    ops = [("dot", 10, 1, {"hlo_op": "dot", "_p": 7}), ("end: dot", 38, 2, {"_c": 7})]
    assert measured({"/host:CPU": {"python": marks(1), "pool": ops}}, 1)[0].runs == pytest.approx((30e-6,))


@pytest.mark.parametrize("mark_at", [700, 900])
def test_an_end_mark_that_comes_after_the_ops_that_waited_takes_none_of_their_time(mark_at):
    launch = [("tanh", 0, 10, {"hlo_op": "tanh", "_p": 7})]
    waiting = [("dot", 100, 400, {"hlo_op": "dot"}), ("sort", 500, 200, {"hlo_op": "sort"})]
    around = [("ThunkExecutor::Execute", 99, mark_at - 99, {}), ("end: tanh", mark_at, 1, {"_c": 7})]
    events = read_capture(space({"/host:CPU": {"first": launch, "second": waiting + around}})).events
    assert [(event.op, event.duration // 10**6) for event in events] == [("tanh", 100), ("dot", 400), ("sort", 200)]


@pytest.mark.parametrize(("other", "mark_at"), [({}, 900), ({"device_ordinal": 1}, 500)])
def test_an_op_goes_on_beside_those_that_did_not_wait_for_it(other, mark_at):
    launch = [("all-reduce", 0, 10, {"hlo_op": "all-reduce", "_p": 7})]
    beside = [("dot", 100, 400, {"hlo_op": "dot", **other}), ("end: all-reduce", mark_at, 0, {"_c": 7})]
    assert read_capture(space({"/host:CPU": {"first": launch, "second": beside}})).events[0].end == mark_at * 10**6


def test_a_disturbed_run_does_not_decide_how_a_hosts_time_is_divided():
    lengths = [(10, 30), (20, 15), (20, 60)]  # the second is the quickest
    ops = [
        (name, 100 * run + start, length, {"hlo_op": name})
        for run, (a, b) in enumerate(lengths)
        for name, start, length in (("a", 1, a), ("b", 1 + a, b))
    ]
    found = attribute(space({"/host:CPU": {"python": marks(3) + ops}}), b"", Samples([1.0] * 3, [0] * 3), [4.0])
    assert [kernel.seconds[0] for kernel in found.kernels] == pytest.approx([1, 3])


def test_runs_that_are_missing_or_cut_short_are_counted_and_left_out():
    ops = [(name, 100 * run + at, 10, {"hlo_op": name}) for run in range(4) for name, at in (("a", 5), ("b", 15))]
    found, _ = measured({"/host:CPU": {"python": marks(4) + ops[:-1]}}, 6)
    assert found.runs == pytest.approx((20e-6,) * 3) and found.lost_runs == 3


def test_with_no_op_events_the_clock_is_used():
    found, kernels = measured({"/host:CPU": {"python": marks(3)}}, 3)
    assert found.runs == (50e-6,) * 3 and not kernels


def test_gpu_kernels_belong_to_the_run_that_launched_them():
    launches = [("launch", 1 + place, 1, {"correlation_id": place}) for place in range(3)]
    # The device runs late, and the fusion is two kernels on two streams. XProf's own line repeats one.
    first = [
        ("gemm", 110, 20, {"hlo_op": "dot", "correlation_id": 0}),
        ("k1", 130, 5, {"hlo_op": "f", "correlation_id": 1}),
    ]
    second = [("k2", 135, 5, {"hlo_op": "f", "correlation_id": 2})]
    device = {"Stream #1": first, "Stream #2": second, "XLA Ops": first}
    _, kernels = measured({"/host:CPU": {"python": marks(2) + launches}, "/device:GPU:0": device}, 2)
    assert kernels == {"dot": pytest.approx((20e-6,)), "f": pytest.approx((10e-6,))}


def test_a_tpus_asynchronous_line_is_not_added():
    device = {
        "XLA Modules": [("region(1)", 0, 40, {})],
        "XLA Ops": [("%fusion.1 = f32[8] fusion()", 0, 30, {}), ("%copy-done = f32[8] copy-done()", 30, 2, {})],
        "Async XLA Ops": [("%copy-start = f32[8] copy-start()", 0, 32, {"hlo_op": "copy-start"})],
    }
    found, kernels = measured({"/device:TPU:0": device}, 1)
    assert found.runs == pytest.approx((32e-6,)) and set(kernels) == {"fusion.1", "copy-done"}


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 30), st.sampled_from("abc")), min_size=1, max_size=12))
def test_shares_add_up_to_the_run_however_ops_overlap(ops):
    events = [Event(start, start + length, name, "", "", start) for start, length, name in ops]
    shares = apportion(events).seconds()
    assert sum(shares.values()) * 1e12 == pytest.approx(max(e.end for e in events) - min(e.start for e in events))
    assert min(shares.values()) >= 0


def test_a_capture_that_cannot_be_tabled_says_why(tmp_path):
    path, whole = tmp_path / "x.xplane.pb", space({"/host:CPU": {"python": marks(3)}})
    for content, words in ((whole, "no op events"), (whole[:-7], "cut short")):
        path.write_bytes(content)
        with pytest.raises(InputError, match=words):
            capture_table(path, DEFAULT_LIMITS)


def test_analyze_reads_what_jax_captured(tmp_path):
    step, x = jax.jit(jnp.matmul), jnp.ones((128, 128))
    step(x, x).block_until_ready()
    with jax.profiler.trace(tmp_path):
        for _ in range(3):
            step(x, x).block_until_ready()
    (row,) = json.loads(command("analyze", next(tmp_path.rglob("*.xplane.pb")), "--json").stdout)["kernels"]
    assert row["count"] == 3
    assert row["flops_per_s"] * row["time_s"] == pytest.approx(2 * 128**3)
