"""The one way through: a program, its work, a time for each kernel, an order, regions, a timeline, a run."""

from typing import Protocol, Self, runtime_checkable

from hespas_rt.choices import Choices
from hespas_rt.compiling import compiled_graph
from hespas_rt.options import Options
from hespas_rt.ordering import timed_schedule
from hespas_rt.prepare import Prepared
from hespas_rt.run.build import Profiled, build_run
from hespas_rt.run.folder import check_trace_size
from hespas_rt.run.result import Run
from profilers.costs.model import CostModel
from profilers.fallback import completed
from profilers.hardware.catalogue import preset_for_device
from profilers.hardware.spec import Hardware
from profilers.measuring.profiler import Measurer
from profilers.model.roofline import Roofline
from profilers.plug_ins import make_profiler, run_profiler
from profilers.protocol import Profile
from refine.ir.graph import Graph
from refine.ir.schedule import Schedule, occurrences
from refine.program import Program
from refine.scheduling.regions import split
from refine.support.notes import Note
from refine.support.progress import progress
from traces.simulation.network.catalogue import choose_network


@runtime_checkable
class _Closable(Protocol):
    def close(self) -> None: ...


@runtime_checkable
class _OnAPlatform(Protocol):
    def platform(self) -> str: ...


class Pipeline:
    """Holds the profiler, so that its worker gets ready while the program loads.

    With `as_written`, no compiler is imitated: collectives stay as the program has them.
    """

    def __init__(self, options: Options, as_written: bool = False) -> None:
        self.choices = Choices.of(options, as_written)
        self.settings = self.choices.settings
        self._ignored = self.choices.ignored_flags()
        self.profiler = make_profiler(self.choices.profiler, self.settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if isinstance(self.profiler, _Closable):
            self.profiler.close()

    def run(self, program: Program) -> Run:
        prepared = self.prepare(program)
        return self.time(self.schedule(prepared), prepared.costs)

    def prepare(self, program: Program) -> Prepared:
        return self.choices.assumptions.settle(*self._graph(program))

    def _graph(self, program: Program) -> tuple[Graph, bytes]:
        choices, request = self.choices, self.choices.request
        if choices.compiler == "xla":
            return compiled_graph(program, choices), b""
        if len(program.platforms) > 1 and isinstance(self.profiler, _OnAPlatform):
            request = request._replace(preferred_platform=self.profiler.platform())
        graph, module = program.graph(request, choices.target)
        if isinstance(self.profiler, Measurer):
            platforms = (request.platform.strip().lower(),) if request.platform else program.platforms
            counts_loops = choices.assumptions.trips is None
            graph = self.profiler.adopt(graph, module, platforms, program.example_arguments, counts_loops)
        return graph, module

    def schedule(self, prepared: Prepared, find_equal: bool = True) -> Schedule:
        graph, target = prepared.graph, self.choices.target
        if isinstance(self.profiler, Roofline) and target.is_accelerator and not target.as_written:
            kernels = self.profiler.timed_kernels(graph, prepared.costs)
            schedule = timed_schedule(prepared, kernels, self.choices, find_equal)
        else:  # there are no times yet, or no compiler to imitate
            schedule = split(graph, prepared.module, self.choices.split, find_equal=find_equal)
        if self.choices.traces:  # refuse before anything is measured
            nodes = sum(count for _, count in occurrences(schedule.steps))
            check_trace_size(schedule.graph.name, nodes, self.settings.limits)
        return schedule

    def time(self, schedule: Schedule, costs: CostModel) -> Run:
        choices, graph = self.choices, schedule.graph
        layout = choices.layout(graph)
        if choices.network is not None:  # refuse a wrong one before anything is measured
            choose_network(choices.network, None, graph.devices, layout, self.settings.limits)
        progress(f"Timing {len(schedule.regions):,} regions with {choices.profiler_name}")
        profile = run_profiler(choices.profiler, self.profiler, schedule, costs)
        if not isinstance(self.profiler, Roofline):
            profile = completed(profile, schedule, costs, self.settings)
        hardware, notes = self._hardware(profile)
        network = choose_network(choices.network, hardware, graph.devices, layout, self.settings.limits)
        run = build_run(Profiled(schedule, costs, profile, hardware, (*notes, *self._ignored)), network, choices)
        choices.check_strict([Note(note.code, note.text) for note in run.summary.notes])
        return run

    def _hardware(self, profile: Profile) -> tuple[Hardware | None, tuple[Note, ...]]:
        """Whose links, memory and power the run is judged by."""
        kind, asked = profile.device.get("kind"), self.settings.hardware or profile.hardware
        preset = preset_for_device(kind) if kind else None
        if asked is None or not kind or (preset and preset.name == asked.name):
            return asked or preset, ()
        sentence = f"Compute was measured on {kind}, but the links, memory and power are those of {asked.name}."
        return asked, (Note("other-hardware", sentence),)
