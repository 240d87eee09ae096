"""Plans from a config. benchmarks/plan.py has the checks that take minutes."""

import math

import pytest
from helpers import ROOT

import hespas_rt
from hespas_rt.models import TrainingChoices, read_config
from hespas_rt.report.plan_page import FrontierPoint, frontier_of
from hespas_rt.studies import plan_search
from hespas_rt.studies.plan_bounds import TrainingArithmetic
from hespas_rt.studies.plan_space import training_space
from profilers.hardware.catalogue import find_hardware

CONFIGS = ROOT / "examples" / "configs"
LLAMA_8B, LLAMA_70B = CONFIGS / "llama-3.1-8b.json", CONFIGS / "llama-3-70b.json"


def test_the_space_fills_the_devices_and_the_batch_and_says_what_it_cannot_have():
    space = training_space(read_config(CONFIGS / "mixtral-8x7b.json"), 48, 4096, 96, {"tensor": [1, 2, 3]})
    assert {(math.prod(one.mesh.values()), one.tokens) for one in space.candidates} == {(48, 96 * 4096)}
    assert len(set(space.candidates)) == len(space.candidates)
    for name in ("data", "fsdp", "tensor", "context", "expert", "pipeline", "microbatch", "remat", "offload"):
        assert len({getattr(one, name) for one in space.candidates}) > 1, name
    assert space.refused == [({"tensor": 3}, "tensor=3 does not divide the 32 heads.")]


def test_the_pruned_search_finds_the_exhaustive_best_and_no_bound_is_above_an_estimate(monkeypatch):
    settings = {"hardware": "H100", "devices": 8, "sequence": 8192, "batch_tokens": 32 * 8192, "jobs": 1}
    settings |= {"data": 1, "context": 1, "pipeline": 1, "tensor": 1, "microbatch": 4, "offload": "none"}
    settings |= {"remat": ["none", "qkv+context", "qkv", "full"]}
    exhaustive = hespas_rt.plan_training(LLAMA_8B, **settings, exhaustive=True)
    assert [row.fits for row in exhaustive.rows] == [True, True, True, False]
    arithmetic = TrainingArithmetic(read_config(LLAMA_8B), 8192, find_hardware("H100"))
    for row in exhaustive.rows:
        bounds = arithmetic.bounds(TrainingChoices(sequence=8192, **row.choices))
        assert row.step_time_s / 2 < bounds.step_s <= row.step_time_s
        assert row.peak_memory_bytes / 2 < bounds.memory_bytes <= row.peak_memory_bytes
    # Six FLOPs for each parameter outside the embedding, and causal attention's.
    flops = 6 * (8.03e9 - 128256 * 4096) + 6 * 32 * 8192 * 4096
    assert exhaustive.best.model_mfu == pytest.approx(flops * exhaustive.best.tokens_per_s / 8 / 989.4e12, rel=1e-3)

    monkeypatch.setattr(plan_search, "FEWEST_TIMED", 1)
    pruned = hespas_rt.plan_training(LLAMA_8B, **settings)
    assert pruned.rows == (exhaustive.best, exhaustive.rows[2]) and pruned.best.is_cached
    assert {one.choices["remat"]: one.reason for one in pruned.untimed} == {"none": "too-large", "qkv": "too-slow"}


def test_when_nothing_fits_the_nearest_keeps_its_times_and_the_way_out_is_named():
    settings = {"devices": 8, "sequence": 2048, "batch_tokens": 8 * 2048, "fsdp": 8, "remat": "full", "offload": "none"}
    plan = hespas_rt.plan_training(LLAMA_70B, hardware="H100", jobs=1, **settings)
    [row], [note] = plan.rows, plan.notes
    assert plan.best is None and row.fits is False and row.step_time_s > 0
    # 16 bytes for each of 70.6e9 parameters fill 13.3 of these devices.
    assert note.code == "nothing-fits" and ("about 16 devices" in note or "about 32 devices" in note)


def test_serving_follows_the_bytes_and_targets_filter_the_rows():
    settings = {"hardware": "H100", "tp": [1, 3], "batch": [1, 32, 1024], "prompt": 768, "generate": 256, "jobs": 1}
    plan = hespas_rt.plan_serving(LLAMA_8B, **settings, price=3.6)
    batched, alone, too_large, *failed = plan.rows
    assert [row.choices["batch"] for row in (batched, alone, too_large)] == [32, 1, 1024]
    assert too_large.fits is False and all("does not divide" in row.failure for row in failed)
    sequence_bytes = 1024 * 32 * 2 * 8 * 128 * 2
    assert batched.kv_cache_bytes == 32 * sequence_bytes and alone.weight_bytes == pytest.approx(2 * 8.03e9, rel=1e-3)
    assert 1 < alone.tpot_s / (15e9 / 3350e9) < 2 and 1 < alone.ttft_s / (2 * 7e9 * 768 / 989.4e12) < 3
    assert batched.tokens_per_s == pytest.approx(32 / batched.tpot_s)
    assert batched.million_tokens_cost_usd == pytest.approx(1e3 / batched.tokens_per_s)
    assert alone.largest_batch == pytest.approx((0.9 * 84.9e9 - 16.06e9) / sequence_bytes, rel=0.02)
    assert "steady-batch" in [note.code for note in plan.notes]

    quick = hespas_rt.plan_serving(LLAMA_8B, **settings, max_tpot=1.001 * alone.tpot_s)
    assert quick.best.choices["batch"] == 1 and [row.choices["batch"] for row in quick.missed] == [32, 1024]
    hopeless = hespas_rt.plan_serving(LLAMA_8B, **settings, max_ttft=1e-6)
    assert hopeless.best is None and hopeless.notes[-1].code == "targets-missed"


def test_the_frontier_has_what_fits_and_is_not_beaten():
    places = [(1, 1, True), (1, 2, True), (2, 2, True), (3, 5, False), (4, 3, True)]
    points = [FrontierPoint(x, y, "", (), fits, False) for x, y, fits in places]
    assert [(point.x, point.y) for point in frontier_of(points)] == [(1, 2), (4, 3)]
