"""Measuring on this CPU. No test judges a speed: they check what was run, and where its time was booked."""

import hashlib
import json
import statistics

import jax
import jax.numpy as jnp
import pytest
import read_back
from helpers import _worker, array, command, exported, mesh_of, per_device, traced
from jax import lax
from jax.sharding import PartitionSpec as P

from hespas_rt import InputError
from hespas_rt.pipeline import Pipeline
from profilers.measuring.pjrt.device import PjrtBackend
from refine.program import Program

SLOW_S = 0.02


def measured(program, **options):
    return traced(program, profiler="pjrt", **{"budget": 0.2, **options})


def mine(x):
    return jax.ffi.ffi_call("mine", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def with_ffi(function, *arguments):
    return exported(function, *arguments, disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("mine")])


def sandwich():
    return with_ffi(lambda x: jnp.tanh(mine(x @ x)), array(64, 64))


def sources(run):
    return {row.name.partition(".")[0]: row.source for row in run.regions}


def assumptions(run):
    """The warnings' codes, without those that a busy machine brings."""
    return {note.code for note in run.notes} - {"scattered-times", "few-runs", "lost-runs", "wall-time"}


def sharded_layers():
    def step(x, weights):
        def layer(x, w):
            with jax.named_scope("mlp"):
                y = jnp.tanh(x @ lax.all_gather(w, "d", tiled=True))
            y = lax.all_to_all(y, "d", 1, 0, tiled=True).reshape(x.shape)
            return lax.ppermute(y * 2, "d", [(rank, (rank + 1) % 4) for rank in range(4)]), None

        return lax.psum_scatter(lax.scan(layer, x, weights)[0] + 1, "d", tiled=True)

    step = per_device(step, mesh_of(d=4), (P("d"), P(None, "d")), P("d"))
    return exported(step, array(1024, 256), array(3, 256, 256))


def test_a_sharded_loop_is_measured_whole_and_its_parts_add_up(tmp_path):
    run = measured(sharded_layers())
    found = run.summary
    assert {row.source for row in run.regions} == {"measured"}
    assert found.statistics["pieces"] == 1 and found.statistics["unattributed_share"] < 0.05
    totals = [sum(each) for each in zip(*([row.count * s for s in row.samples] for row in run.regions), strict=True)]
    assert found.compute_time_s == pytest.approx(statistics.median(totals))
    (matmul,) = [row for row in run.kernels if row.matmul_flops]
    assert (matmul.count, matmul.matmul_flops, matmul.layer) == (3, 2 * 256**3, "mlp")
    assert "test_pjrt.py:" in matmul.line and matmul.flops_per_s > 0 and matmul.bytes_per_s > 0
    assert found.device["jaxlib"] == jax.__version__
    run.save(tmp_path / "run")
    read_back.check(tmp_path / "run")
    (capture,) = (tmp_path / "run").rglob("*.xplane.pb")
    assert jax.profiler.ProfileData.from_file(str(capture)).find_plane_with_name("/host:CPU")


def test_time_goes_to_the_region_that_spent_it_also_in_a_loop(handler):
    def step(x):
        return lax.fori_loop(0, 3, lambda _, x: jnp.tanh(mine(x @ x)), x)

    run = measured(with_ffi(step, array(16, 16)), ffi_libraries=handler("Slow"))
    dearest = run.regions[0]
    assert (dearest.name.partition(".")[0], dearest.count, dearest.source) == ("mine", 3, "measured")
    assert dearest.time_s >= SLOW_S
    assert (run.kernels[0].name, run.kernels[0].count) == ("mine", 3)
    assert [(row.target, row.basis) for row in run.summary.custom_calls] == [("mine", "measured")]


def test_open_loops_and_branches_run_as_they_were_costed(handler):
    def step(x):
        # On any data, this loop would never end and this branch never be taken.
        def body(x):
            return lax.cond(jnp.isnan(x[0]), lambda: mine(jnp.sin(x)), lambda: x)

        return lax.while_loop(lambda x: ~jnp.isnan(x[1]), body, x)

    run = measured(with_ffi(step, array(16)), ffi_libraries=handler("Slow"), trips=2)
    assert run.kernels[0].count == 2 and run.compute_time_s >= 2 * SLOW_S


def test_a_very_long_loop_is_scaled_up_with_a_warning():
    run = measured(exported(lambda x: lax.fori_loop(0, 10**9, lambda _, x: jnp.tanh(x @ x), x), array(64, 64)))
    assert run.summary.matmul_flops == 10**9 * 2 * 64**3
    assert run.compute_time_s > run.summary.matmul_flops / 1e14
    assert any("first iterations" in warning for warning in run.warnings)


def test_isolate_times_each_region_alone_and_says_so():
    run = measured(sharded_layers(), isolate=True, in_process=True)
    assert run.summary.statistics["pieces"] == len(run.regions) > 2
    assert any("timed alone" in warning for warning in run.warnings)


def test_lapack_is_measured_and_a_callback_refused():
    def step(x):
        return jax.pure_callback(abs, array(32, 32), jnp.linalg.cholesky(x))

    run = measured(jax.jit(step).lower(array(32, 32)))
    bases = {row.target.split("_")[0]: row.basis for row in run.summary.custom_calls}
    assert bases == {"lapack": "measured", "xla": "unknown"}
    assert any("Python callback" in warning for warning in run.warnings)


@pytest.mark.parametrize(
    ("symbol", "words"), [(None, "mine"), ("Killed", "killed, perhaps for lack of memory"), ("Hang", "took over")]
)
def test_a_region_that_cannot_run_costs_only_its_own_measurement(handler, symbol, words):
    options = {"limits": {"seconds": 4}} if symbol == "Hang" else {}
    run = measured(sandwich(), ffi_libraries=symbol and handler(symbol), **options)
    assert sources(run) == {"dot_general": "measured", "mine": "modelled", "tanh": "measured"}
    assert any("could not be measured" in warning and words in warning for warning in run.warnings)


def test_a_region_too_large_for_memory_costs_only_its_own_measurement():
    def step(small, huge):
        return lax.psum(small @ small, "d").sum() + jnp.tanh(lax.psum(huge, "d")).sum()

    run = measured(exported(per_device(step, mesh_of(d=2), P(), P()), array(64, 64), array(2**19, 2**19)))
    assert sources(run)["dot_general"] == "measured" and run.regions[0].source == "modelled"
    assert any("GiB of memory" in warning for warning in run.warnings)


class TestCache:
    @pytest.fixture
    def compiles(self, monkeypatch):
        """How often a program has been compiled in this process."""
        seen, original = [], PjrtBackend.compile
        monkeypatch.setattr(PjrtBackend, "compile", lambda self: (seen.append(1), original(self))[1])
        return seen

    def test_a_second_run_compiles_nothing(self, compiles):
        first, second = (measured(sharded_layers(), in_process=True) for _ in range(2))
        assert len(compiles) == 1
        assert {row.source for row in second.regions} == {"cached"}
        assert second.step_time_s == first.step_time_s

    def test_any_change_is_measured_again(self, compiles):
        def run(factor=2.0, size=8, **options):
            return measured(exported(lambda x: x * factor, array(size)), in_process=True, **options)

        changes = [{}, {"factor": 3.0}, {"size": 9}, {"compiler_flags": ["xla_cpu_enable_fast_math=true"]}]
        assert {run(**change).regions[0].source for change in [*changes, {"cache": False}]} == {"measured"}
        assert len(compiles) == 5

    def test_a_damaged_entry_is_measured_again(self, cache):
        program = exported(jnp.tanh, array(8))
        measured(program, in_process=True)
        (entry,) = (cache / "measurements").iterdir()
        entry.write_bytes(entry.read_bytes().replace(b"e-0", b"e+0", 1))
        assert measured(program, in_process=True).regions[0].source == "measured"

    def test_an_entry_of_the_first_format_is_a_hit(self, cache, compiles):
        program = exported(lambda x, w: jnp.sort(x @ w), array(32, 32), array(32, 32))
        first = measured(program, in_process=True)
        (entry,) = (cache / "measurements").iterdir()
        value = json.loads(entry.read_bytes().split(b"\n")[1])["value"]
        kernels = [[*list(kernel.values())[:-1], list(kernel["work"].values())] for kernel in value["kernels"]]
        content = json.dumps({"format": 1, "key": entry.name, "value": [value["runs"], kernels, 0, 0.0, ""]}) + "\n"
        entry.write_text(f"{hashlib.sha256(content.encode()).hexdigest()}\n{content}")
        second = measured(program, in_process=True)
        assert (len(compiles), second.compute_time_s) == (1, first.compute_time_s)
        assert sum(kernel.matmul_flops for kernel in second.kernels) == 2 * 32**3
        assert {note.code for note in second.notes} - {note.code for note in first.notes} == {"old-measurement"}

    def test_an_interrupted_run_resumes(self, monkeypatch):
        runs, original = [], PjrtBackend.run

        def interrupted(self, *arguments):
            if len(runs) == 2:
                raise KeyboardInterrupt
            runs.append(1)
            return original(self, *arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(PjrtBackend, "run", interrupted)
            measured(sharded_layers(), isolate=True, in_process=True)
        found = [row.source for row in measured(sharded_layers(), isolate=True, in_process=True).regions]
        assert found.count("cached") == 2 and "measured" in found


def test_with_no_op_events_wall_time_is_used_and_said(monkeypatch):
    from profilers.measuring.capture import events

    monkeypatch.setattr(events, "_read_host", lambda *_: None)
    run = measured(sharded_layers(), in_process=True)
    assert any("wall time" in warning for warning in run.warnings)
    assert all(row.time_s >= 0 for row in run.regions) and run.compute_time_s > 0


def test_a_device_or_plugin_that_is_not_there_is_refused(tmp_path):
    (tmp_path / "plugin.so").write_text("not a library")
    cases = [{"device": "rocm"}, {"plugin": tmp_path / "absent.so"}, {"plugin": tmp_path / "plugin.so"}]
    for options in cases:
        with pytest.raises(InputError, match=str(next(iter(options.values())))):
            measured(exported(jnp.tanh, array(8)), **options)


def test_validate_sets_the_prediction_beside_a_real_run(handler, tmp_path):
    def step(x):
        return lax.psum(mine(x), "d")

    (tmp_path / "step").write_bytes(with_ffi(per_device(step, mesh_of(d=2), P("d"), P()), array(16)).serialize())
    flags = "--ffi-library", *handler("Slow"), "--budget", "0.2", "--json"
    found = json.loads(command("validate", tmp_path / "step", *flags).stdout)
    assert found["format"] == 1 and found["virtual_devices"] and min(found["prediction_s"], found["truth_s"]) >= SLOW_S
    assert found["error"] == pytest.approx(found["prediction_s"] / statistics.median(found["truth_samples"]) - 1)


class TestOwnArrays:
    def trace(self, function, *arguments, **options):
        with Pipeline({"budget": 0.2, "in_process": True, **options}) as pipeline:
            return pipeline.run(Program(jax.jit(function), worker=_worker(), inputs=arguments))

    @staticmethod
    def halve(x, w):
        """Down to 1, with a matmul for each halving, and a second one in the first branch."""

        def body(carry):
            x, w = carry
            return x / 2, lax.cond(x > 0, lambda: jnp.tanh(w @ w), lambda: w @ w @ w)

        return lax.while_loop(lambda carry: carry[0] > 1, body, (x, w))

    @pytest.mark.parametrize("halvings", [3, 20])
    def test_a_loop_runs_its_true_count_and_a_conditional_its_true_branch(self, halvings):
        run = self.trace(self.halve, jnp.float32(2**halvings), jnp.eye(64))
        assert run.summary.matmul_flops == halvings * 2 * 64**3 and not assumptions(run)

    def test_an_inner_loop_gets_its_mean_count_with_a_warning(self):
        def step(xs, w):
            return lax.scan(lambda w, x: (self.halve(x, w)[1], None), w, xs)[0]

        run = self.trace(step, jnp.array([4.0, 8.0, 128.0, 2.0]), jnp.eye(64))
        assert run.summary.matmul_flops == 4 * 3 * 2 * 64**3
        assert any("3.2 times on average" in warning for warning in run.warnings)

    def test_a_stated_count_wins(self):
        run = self.trace(self.halve, jnp.float32(8), jnp.eye(64), trips=5)
        assert run.summary.matmul_flops == 5 * 2 * 2 * 64**3

    def test_the_device_gets_its_own_shard_and_other_values_miss_the_cache(self, monkeypatch):
        seen, step = [], PjrtBackend.step
        monkeypatch.setattr(PjrtBackend, "step", lambda self: (seen.append(self._arguments[0].tolist()), step(self))[1])
        for first in (0.0, 10.0):
            x = jax.device_put(first + jnp.arange(8.0), jax.NamedSharding(mesh_of(d=4), P("d")))
            assert self.trace(jnp.sin, x).regions[0].source == "measured" and seen[-1] == [first, first + 1]


def test_an_export_for_another_platform_is_measured_with_a_warning():
    run = measured(exported(jnp.tanh, array(8), platforms=["cuda"]), in_process=True)
    assert assumptions(run) == {"other-platform"}
