"""What would help most: the step timed again with one thing changed.

A kernel's `Bounds` say what it takes on faster hardware, and the step is played again on its network's timer.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from hespas_rt.report.bounds import UNKNOWN, Judged, Judgement
from hespas_rt.run.schema import Summary
from traces.simulation.step_time import play
from traces.timed_step import TimedStep

_NOTABLE_OVERHEAD = 0.1  # of the step


class Change(NamedTuple):
    key: str
    name: str
    step_time_s: float
    estimated: bool = False


def changes(summary: Summary, judgement: Judgement, step: TimedStep) -> list[Change]:
    """The best first."""
    timeline = step.timeline

    def by_region(time_of: Callable[[Judged], float]) -> dict[str, float]:
        times_s: dict[str, float] = defaultdict(float)
        for judged in judgement.kernels:
            times_s[judged.kernel.region] += time_of(judged)
        return times_s

    def saved_on(**faster: float) -> dict[str, float]:
        gain_s = cache(lambda bounds: bounds.busy_s - bounds.scaled(**faster).busy_s)
        return by_region(lambda kernel: kernel.launches * gain_s(kernel.bounds))

    def saving(key: str, name: str, saved_s: dict[str, float]) -> Change:
        """`saved_s` is the time that each region loses in the whole step."""
        regions = [row for row in summary.regions if row.count]
        if timeline.comm_time_s:
            step_s = step.step_time_with(
                {row.name: max(row.time_s - saved_s[row.name] / row.count, 0) for row in regions}
            )
        else:
            step_s = timeline.step_time_s - sum(saved_s[row.name] for row in regions)
        return Change(key, name, step_s, judgement.estimated)

    tried = [
        saving("bandwidth", "Twice the memory bandwidth", saved_on(bandwidth=2)),
        saving("flops", "Twice the FLOP/s", saved_on(flops=2)),
    ]
    held_s = by_region(lambda kernel: kernel.total_s if kernel.bound == UNKNOWN else kernel.busy_s)
    held_s |= judgement.idle_s
    overhead_s = {row.name: max(row.count * row.time_s - held_s[row.name], 0.0) for row in summary.regions}
    if sum(overhead_s.values()) > _NOTABLE_OVERHEAD * timeline.step_time_s:
        tried.append(saving("overhead", "Half the overhead", {name: time_s / 2 for name, time_s in overhead_s.items()}))
    if sum(judgement.idle_s.values()) > _NOTABLE_OVERHEAD * timeline.step_time_s:
        tried.append(saving("idle", "No idle time", defaultdict(float, judgement.idle_s)))
    if timeline.comm_time_s:
        tried += [
            Change("network", "A network twice as fast", _on_faster_network_s(step), timeline.is_observed),
            Change("overlap", "Perfect overlap", max(timeline.compute_time_s, _communicating_s(step))),
        ]
    return sorted(tried, key=lambda change: change.step_time_s)


def _on_faster_network_s(step: TimedStep) -> float:
    """Collectives that were measured take half their time: the model's network may be nothing like theirs."""
    tasks = step.graph.tasks
    halved_s = [task.time_s / 2 if task.comm and not task.comm.is_host_transfer else task.time_s for task in tasks]
    if halved_s == [task.time_s for task in tasks]:
        return step.step_time_with(network_speed=2)
    before = play(step.graph, step.network, most_events=0)
    after = play(step.graph, step.network.faster(2), halved_s, most_events=0)
    return step.timeline.step_time_s * after.step_time_s / before.step_time_s


def _communicating_s(step: TimedStep) -> float:
    """The time of communication alone, which is below its sum where independent networks work at once."""
    timeline, tasks = step.timeline, step.graph.tasks
    alone_s = step.step_time_with({task.name: 0.0 for task in tasks if task.comm is None})
    return min(alone_s, timeline.comm_time_s, timeline.step_time_s)
