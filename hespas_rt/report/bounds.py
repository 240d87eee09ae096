"""What holds each kernel up: its arithmetic, its memory traffic, or neither."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from hespas_rt.run.schema import KernelRow, RegionRow, Summary
from profilers.hardware.catalogue import preset_for_device
from profilers.model.bounds import Bounds

COMPUTE, MEMORY, OVERHEAD, UNKNOWN, IDLE, EXPOSED = "compute", "memory", "overhead", "unknown", "idle", "exposed"
BOUND_NAMES = {
    COMPUTE: "Arithmetic",
    MEMORY: "Memory traffic",
    OVERHEAD: "Overhead",
    UNKNOWN: "Not known",
    IDLE: "Idle device",
    EXPOSED: "Exposed communication",
}
# A measured kernel at this share of a roof or more is taken to be held by it throughout. Below, the rest is overhead.
_NEAR_ROOF = 0.25
# With less matmul work than this for each byte, a kernel shows what the memory can do and not what the arithmetic can.
_DENSE_FLOPS_PER_BYTE = 8
# The quickest kernels run from cache, so those with less of the time than this do not set a roof if others can.
_TELLING_SHARE = 0.01
_FIGURES = attrgetter("time_s", "compute_s", "memory_s", "launch_s", "knee", "work", "error", "flops", "bytes")


class Roofs(NamedTuple):
    flops_per_s: float | None
    bytes_per_s: float | None
    attained: bool  # the best rates of this run take the place of peaks that are not known


class Judged(NamedTuple):
    """A kernel, the bounds of one launch, and its launches and times in the whole step."""

    kernel: KernelRow
    bounds: Bounds
    launches: float  # fewer than its count, if it ran beside others
    bound: str
    total_s: float
    busy_s: float  # without the overhead


class Judgement(NamedTuple):
    kernels: list[Judged]
    roofs: Roofs
    estimated: bool  # some times are not the model's own, and were judged by their rates
    idle_s: dict[str, float]  # in the whole step, by the regions of a capture in which the device ran nothing

    def step_parts(self, summary: Summary) -> dict[str, float]:
        """The step time by what holds it up. Gaps between kernels are overhead."""
        parts = dict.fromkeys((COMPUTE, MEMORY, UNKNOWN), 0.0)
        for judged in self.kernels:
            if judged.bound == UNKNOWN:
                parts[UNKNOWN] += judged.total_s
            else:
                parts[_longer(judged.bounds)] += judged.busy_s
        parts[IDLE] = sum(self.idle_s.values())
        rest = summary.compute_time_s - sum(parts.values())
        return {**parts, OVERHEAD: max(rest, 0.0), EXPOSED: summary.exposed_comm_time_s}


def judge(summary: Summary) -> Judgement:
    """A region that lists no kernels is judged as one, except in a capture, where it is a gap between kernels."""
    listed_s: dict[str, float] = defaultdict(float)
    for kernel in summary.kernels:
        listed_s[kernel.region] += kernel.count * kernel.time_s
    bare = [row for row in summary.regions if row.time_s and row.name not in listed_s]
    idle_s = {row.name: row.count * row.time_s for row in bare} if "idle_s" in summary.statistics else {}
    kernels = [*summary.kernels, *(_as_kernel(row) for row in bare if row.name not in idle_s)]
    # Kernels that ran side by side add up to more than their region, and are shrunk to fit it.
    shrink = {
        row.name: min(1.0, row.count * row.time_s / listed_s[row.name])
        for row in summary.regions
        if listed_s.get(row.name)
    }
    roofs = _roofs(summary, kernels)
    judged = []
    known: dict[object, tuple[Bounds, str]] = {}  # most kernels of a large step have equals
    for kernel in kernels:
        if (figures := _FIGURES(kernel)) not in known:
            bounds = Bounds.of(kernel) or _estimated_bounds(kernel, roofs)
            known[figures] = bounds, _bound(bounds)
        (bounds, bound), launches = known[figures], kernel.count * shrink.get(kernel.region, 1.0)
        judged.append(Judged(kernel, bounds, launches, bound, launches * kernel.time_s, launches * bounds.busy_s))
    return Judgement(judged, roofs, any(kernel.compute_s is None for kernel in kernels), idle_s)


def _as_kernel(region: RegionRow) -> KernelRow:
    return KernelRow(
        **region.model_dump(exclude={"samples"}),
        region=region.name,
        order=0,
        flops_per_s=region.flops / region.time_s,
        bytes_per_s=region.bytes / region.time_s,
        layer="",
        backward=False,
        line="",
        compute_s=None,
        memory_s=None,
    )


def _has_own_peaks(summary: Summary) -> bool:
    """A run that was measured on one device may have been lent the links, memory and peaks of another."""
    if "kind" not in summary.device:
        return True
    preset = preset_for_device(summary.device["kind"])
    return preset is not None and preset.memory_bandwidth == summary.peak_bytes_per_s


def _roofs(summary: Summary, kernels: Sequence[KernelRow]) -> Roofs:
    if summary.peak_matmul_flops_per_s and summary.peak_bytes_per_s and _has_own_peaks(summary):
        return Roofs(summary.peak_matmul_flops_per_s, summary.peak_bytes_per_s, attained=False)

    def is_dense(kernel: KernelRow) -> bool:
        return (kernel.matmul_flops or 0) > _DENSE_FLOPS_PER_BYTE * (kernel.bytes or 0)

    def best(rates: Iterable[tuple[KernelRow, float | None]]) -> float | None:
        least_s = _TELLING_SHARE * summary.compute_time_s
        ranked = [(min(kernel.count * kernel.time_s, least_s), rate) for kernel, rate in rates if rate]
        return max(ranked)[1] if ranked else None

    return Roofs(
        best((kernel, kernel.flops_per_s) for kernel in kernels if is_dense(kernel)),
        best((kernel, kernel.bytes_per_s) for kernel in kernels if not is_dense(kernel)),
        attained=True,
    )


def _estimated_bounds(kernel: KernelRow, roofs: Roofs) -> Bounds:
    """Of a kernel that no timer modelled, from how near its rates come to the roofs."""
    compute_s = (kernel.flops or 0) / roofs.flops_per_s if roofs.flops_per_s else 0.0
    memory_s = (kernel.bytes or 0) / roofs.bytes_per_s if roofs.bytes_per_s else 0.0
    at_roofs = Bounds(compute_s, memory_s, 0.0)
    stretch = min(kernel.time_s / at_roofs.busy_s, 1 / _NEAR_ROOF) if at_roofs.busy_s else 0.0
    return Bounds(compute_s * stretch, memory_s * stretch, max(kernel.time_s - at_roofs.busy_s * stretch, 0.0))


def _longer(bounds: Bounds) -> str:
    return COMPUTE if bounds.compute_s > bounds.memory_s else MEMORY


def _bound(bounds: Bounds) -> str:
    if not bounds.busy_s:
        return UNKNOWN
    return OVERHEAD if bounds.busy_s < bounds.launch_s else _longer(bounds)
