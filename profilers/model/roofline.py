"""Times from a model of the hardware, with no device."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from profilers.costs.cost import Cost
from profilers.costs.model import CostModel
from profilers.model.bounds import Bounds
from profilers.model.cpu_lowerings import cpu_lowerings
from profilers.model.fusion.plan import Kernel, KernelPlan, is_modelled_training, launches
from profilers.model.fusion.planner import kernel_plan
from profilers.model.memory import peak_memory
from profilers.model.timers import kernel_timer
from profilers.model.timers.base import KernelTimer
from profilers.model.timers.calibrated import CalibratedTimer
from profilers.protocol import KernelTime, Profile, Settings, Timing
from refine.ir.graph import Graph
from refine.ir.schedule import Schedule
from refine.support.errors import InputError

_PLATFORMS = {"gpu": "cuda", "tpu": "tpu"}


class TimedLaunch(NamedTuple):
    kernel: Kernel
    cost: Cost
    runs: int  # in a step
    bounds: Bounds


class TimedKernels(NamedTuple):
    launches: list[TimedLaunch]
    notes: tuple[str, ...]
    model: str

    def timings(self, schedule: Schedule) -> dict[str, Timing]:
        totals_s: dict[str, float] = defaultdict(float)
        declared = set()
        for kernel, cost, runs, bounds in self.launches:
            region = schedule.region_of(kernel.hero.id)
            totals_s[region] += bounds.time_s * runs
            if cost.basis == "declared":
                declared.add(region)
        return {
            name: Timing(totals_s[name] / count, "declared" if name in declared else "modelled")
            for name, count in schedule.counts.items()
        }


def _paging_s(timer: KernelTimer, graph: Graph, plan: KernelPlan) -> float:
    """For each byte written, its share of the time that a host spends mapping the step's temporaries afresh."""
    if not (isinstance(timer, CalibratedTimer) and timer.curves.fresh_memory):
        return 0.0
    memory = peak_memory(graph, plan)
    written = sum(cost.bytes_written * count for _, cost, count in launches(plan))
    return timer.fresh_memory_s(memory.peak - memory.arguments) / max(written, 1)


def _kernel_time(kernel: Kernel, cost: Cost, count: int, region: str, bounds: Bounds) -> KernelTime:
    return KernelTime(
        name=kernel_name(kernel),
        region=region,
        count=count,
        time_s=bounds.time_s,
        source="declared" if cost.basis == "declared" else "modelled",
        cost=cost,
        scope=kernel.hero.scope,
        line=kernel.hero.source,
        op_ids=tuple([op.id for op in kernel.ops]),
        compute_s=bounds.compute_s,
        memory_s=bounds.memory_s,
        launch_s=bounds.launch_s,
        knee=bounds.knee,
        work=bounds.work,
        error=bounds.error,
    )


def kernel_name(kernel: Kernel) -> str:
    hero = kernel.hero
    if hero.bodies and hero.kind == "fusion":
        heavy = [op for op in hero.bodies[0].ops if op.kind in ("dot_general", "convolution", "reduce", "scatter")]
        return f"{(heavy or hero.bodies[0].ops or [hero])[-1].kind} fusion"
    name = str(hero.attrs.get("kernel_name") or hero.target or hero.kind)
    return name if len(kernel.ops) == 1 else f"{name} fusion"


class Roofline:
    def __init__(self, settings: Settings) -> None:
        if settings.hardware is None:
            raise InputError(
                "The roofline needs hardware to model.", "Name it: --hardware H100 (see hespas-rt hardware)."
            )
        self._hardware, self._fusion = settings.hardware, settings.fusion
        self._last: tuple[Graph, TimedKernels] | None = None

    def platform(self) -> str:
        return self._hardware.platform

    def timed_kernels(self, graph: Graph, costs: CostModel) -> TimedKernels:
        """Times come before any order. The last graph's are kept, since the scheduler and `profile` both ask."""
        if self._last is None or self._last[0] is not graph:
            self._last = graph, self._timed(graph, costs)
        return self._last[1]

    def _timed(self, graph: Graph, costs: CostModel) -> TimedKernels:
        family = self._hardware.family
        timer = kernel_timer(self._hardware, textbook=not self._fusion)
        plan = kernel_plan(graph, costs, self._hardware, self._fusion)
        paging_s = _paging_s(timer, graph, plan)
        timed = []
        for kernel, cost, count in launches(plan):
            bounds = timer.bounds(cost, kernel.ops, kernel.hero)
            if paging_s and cost.time_s is None:
                bounds = replace(bounds, launch_s=bounds.launch_s + paging_s * cost.bytes_written)
            timed.append(TimedLaunch(kernel, cost, count, bounds))
        share = (
            timer.sustained_share(sum(launch.bounds.time_s * launch.runs for launch in timed))
            if is_modelled_training(plan)
            else 1
        )
        if share != 1:
            timed = [launch._replace(bounds=launch.bounds.scaled(flops=share, bandwidth=share)) for launch in timed]
        notes = [] if family == "cpu" else cpu_lowerings(graph, self.platform() or _PLATFORMS[family])
        return TimedKernels(timed, (*timer.notes, *notes), timer.label)

    def profile(self, schedule: Schedule, costs: CostModel) -> Profile:
        timed = self.timed_kernels(schedule.graph, costs)
        kernels = [
            _kernel_time(kernel, cost, count, schedule.region_of(kernel.hero.id), bounds)
            for kernel, cost, count, bounds in timed.launches
        ]
        return Profile(timed.timings(schedule), tuple(kernels), warnings=timed.notes, model=timed.model)
