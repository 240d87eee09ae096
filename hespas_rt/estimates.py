"""A step's time and memory alone: nothing is unrolled, no kernel gets a row, and no file is written."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self, Unpack

from hespas_rt.inputs import open_program
from hespas_rt.options import Options, check_names
from hespas_rt.ordering import held_by_pipelining, steps_of
from hespas_rt.pipeline import Pipeline
from hespas_rt.run.custom_calls import custom_call_warnings
from hespas_rt.run.figures import note_rows
from hespas_rt.run.schema import NoteRow
from hespas_rt.run.totals import matmul_work, memory_verdict
from hespas_rt.run.uncertainty import compute_error, kernel_part, step_time_range
from profilers.costs.cost import Cost
from profilers.model.fusion.plan import is_modelled_training
from profilers.model.fusion.planner import kernel_plan
from profilers.model.memory import peak_memory
from profilers.model.roofline import Roofline, TimedKernels
from profilers.protocol import Profile
from refine.program import Program, front_end_worker
from refine.support.errors import InputError
from refine.support.notes import Note
from traces.simulation.network.catalogue import choose_network
from traces.simulation.step_time import play


@dataclass(frozen=True)
class Estimate:
    """Each field is the key of summary.json with that name, and has the value that `trace` gives it."""

    devices: int
    step_time_s: float
    step_time_range_s: tuple[float, float]
    compute_time_s: float
    comm_time_s: float
    exposed_comm_time_s: float
    peak_memory_bytes: int
    host_memory_bytes: int
    fits: bool | None
    mfu: float | None
    model_mfu: float | None
    notes: tuple[NoteRow, ...]

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(note.text for note in self.notes)


class ExplainedEstimate(NamedTuple):
    estimate: Estimate
    bound_by: str  # what most of the step goes to: compute, memory, launches or network


class Estimator:
    """Makes many estimates with one worker process, which saves starting one for each. Use it from one thread.

    Example:
        with hespas_rt.Estimator() as estimator:
            times = [estimator.estimate(exported, dims={"b": b}, hardware="H100").step_time_s for b in (8, 16)]
    """

    def __init__(self) -> None:
        self._worker = front_end_worker()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._worker.close()

    def estimate(self, program: object, **options: Unpack[Options]) -> Estimate:
        """As `hespas_rt.estimate`."""
        return self.explained(program, options).estimate

    def explained(self, program: object, options: Options) -> ExplainedEstimate:
        """For plans. It is not public."""
        check_names(options)
        if options.get("hardware") is None or options.get("profiler") not in (None, "roofline"):
            raise InputError("An estimate is modelled, so it needs hardware.", "Name it, or measure with trace.")
        with Pipeline(options) as pipeline:
            try:
                with open_program(program, options, worker=self._worker) as opened:
                    return estimate_of(opened, pipeline)
            except BaseException:
                self._worker.close()  # it may owe a reply; the next call starts a new one
                raise


def estimate(program: object, **options: Unpack[Options]) -> Estimate:
    """Model one step's time and peak memory, and nothing else. It is quicker than `trace`, and gives the same figures.

    Args:
        program: As for `trace`.
        **options: As for `trace`. `hardware` is needed.

    Returns:
        An Estimate, with `step_time_s`, `peak_memory_bytes`, `fits` and `warnings` among its fields.

    Raises:
        InputError: The program or an option cannot be used. The message says why, and what to do.

    Example:
        hespas_rt.estimate(exported, dims={"b": 8}, hardware="H100").step_time_s
    """
    with Estimator() as estimator:
        return estimator.estimate(program, **options)


def estimate_of(program: Program, pipeline: Pipeline) -> ExplainedEstimate:
    choices, hardware, roofline = pipeline.choices, pipeline.settings.hardware, pipeline.profiler
    assert hardware and isinstance(roofline, Roofline)
    graph, _, costs = prepared = pipeline.prepare(program)
    schedule = pipeline.schedule(prepared, find_equal=False)
    kernels = roofline.timed_kernels(graph, costs)
    profile = Profile(kernels.timings(schedule))
    times_s = {name: timing.time_s for name, timing in profile.timings.items()}
    limits = pipeline.settings.limits
    network = choose_network(choices.network, hardware, graph.devices, choices.layout(graph), limits)
    steps, link_notes = steps_of(schedule, times_s, defaultdict(Cost), hardware)
    timeline = play(steps, network, limits=limits, most_events=0)
    plan = kernel_plan(graph, costs, hardware, pipeline.settings.fusion)
    memory = peak_memory(graph, plan, explain=False, held=held_by_pipelining(schedule))
    matmuls, step_s = matmul_work(plan, hardware), timeline.step_time_s
    verdict = memory_verdict(memory, hardware)
    warnings = (*graph.warnings, *custom_call_warnings(schedule, costs, profile), *kernels.notes, *verdict.notes)
    notes = note_rows((*warnings, *link_notes, *choices.ignored_flags(), *timeline.warnings))
    choices.check_strict([Note(note.code, note.text) for note in notes])
    parts = (
        kernel_part(cost, bounds.work, bounds.time_s * count, bounds.error)
        for _, cost, count, bounds in kernels.launches
    )
    estimate = Estimate(
        devices=graph.devices,
        step_time_s=step_s,
        step_time_range_s=step_time_range(steps, timeline, compute_error(parts, hardware, is_modelled_training(plan))),
        compute_time_s=timeline.compute_time_s,
        comm_time_s=timeline.comm_time_s,
        exposed_comm_time_s=timeline.exposed_comm_time_s,
        peak_memory_bytes=memory.peak,
        host_memory_bytes=memory.host_peak,
        fits=verdict.fits,
        mfu=matmuls.at_peak_s / step_s if step_s else None,
        model_mfu=matmuls.model_at_peak_s / step_s if step_s else None,
        notes=notes,
    )
    return ExplainedEstimate(estimate, _bound_by(kernels, timeline.exposed_comm_time_s))


def _bound_by(kernels: TimedKernels, exposed_s: float) -> str:
    times_s = {"compute": 0.0, "memory": 0.0, "launches": 0.0, "network": exposed_s}
    for _, _, runs, bounds in kernels.launches:
        times_s["compute" if bounds.compute_s >= bounds.memory_s else "memory"] += bounds.busy_s * runs
        times_s["launches"] += bounds.launch_s * runs
    return max(times_s, key=times_s.__getitem__)
