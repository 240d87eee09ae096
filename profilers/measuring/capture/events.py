"""The op events of a capture, on CPU, GPU and TPU."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from profilers.measuring.capture.host_ends import HostThread
from profilers.measuring.capture.xplane import Plane, XSpace, text

RUN_MARK = "hespas_run"
# XLA's name for the kernels of a CUDA graph, whatever ops they came from (openxla/xprof issues 2544 and 3070).
COMMAND_BUFFER = "command_buffer"
# It encloses the ops that one of a CPU's threads runs in a row.
_EXECUTION = "ThunkExecutor::Execute"


class Event(NamedTuple):
    """One kernel's run. Times are picoseconds. On a GPU one HLO op may be several events."""

    start: int
    end: int
    op: str  # the HLO instruction's name; empty for a copy that the runtime made
    program: str
    device: str
    launched: int  # when the host asked for it, where that is known
    scope: str = ""
    kernel: str = ""  # on a GPU, the name of the function that ran
    finished: bool = True  # false when its end was not recorded
    stream: str = ""
    run: str = ""  # tells the runs of a program apart, where the capture does
    line: str = ""  # `file.py:line`, which a TPU records
    category: str = ""  # on a TPU, the kind of op

    @property
    def duration(self) -> int:
        return self.end - self.start


class Capture(NamedTuple):
    events: list[Event]  # in order of their starts
    runs: list[tuple[int, int]]  # a TPU's module events, or else the host's marks
    programs: dict[str, bytes]  # HloProtos by program id, if they were recorded
    program_names: dict[str, str]
    platform: str  # `cpu`, `cuda`, `rocm` or `tpu`
    marked_steps: int  # by jax.profiler.StepTraceAnnotation
    planes: list[Plane]  # the devices'
    complaints: list[str]  # the profiler's own, as of dropped events
    program_ids: Mapping[str, str] = {}  # by name, once events and `programs` go by names

    @property
    def on_host(self) -> bool:
        return self.platform == "cpu"


@dataclass
class _HostSide:
    events: list[Event] = field(default_factory=list)
    marks: list[tuple[int, int]] = field(default_factory=list)
    launches: dict[object, int] = field(default_factory=dict)  # by correlation id
    steps: set[object] = field(default_factory=set)
    program_names: dict[str, str] = field(default_factory=dict)  # as events give them
    calls_hip: bool = False


def read_capture(data: bytes) -> Capture:
    """Raises protobuf's DecodeError for bytes that are not an XSpace."""
    space = XSpace.FromString(data)
    planes = [Plane(plane) for plane in space.planes]
    host = _HostSide()
    for plane in planes:
        if plane.name.startswith("/host:"):
            _read_host(plane, host)
    gpus = [plane for plane in planes if plane.name.startswith("/device:GPU:")]
    tpus = [plane for plane in planes if plane.name.startswith("/device:TPU:") and "SparseCore" not in plane.name]
    on_gpus = [event for plane in gpus for event in _gpu_events(plane, host)]
    on_tpus = [event for plane in tpus for event in _tpu_events(plane)]
    modules = [(start, end) for plane in tpus for start, end, _ in plane.events_on("XLA Modules")]
    is_amd = host.calls_hip or any("AMD" in str(plane.own_stats.get("device_vendor")) for plane in gpus)
    programs, names = _programs(planes)
    return Capture(
        events=sorted(on_gpus + on_tpus or host.events),
        runs=sorted(modules or host.marks),
        programs=programs,
        program_names=host.program_names | _tpu_program_names(tpus) | names,
        platform="tpu" if on_tpus else "cpu" if not on_gpus else "rocm" if is_amd else "cuda",
        marked_steps=len(host.steps),
        planes=gpus + tpus,
        complaints=[text(complaint) for complaint in (*space.errors, *space.warnings)],
    )


def _programs(planes: list[Plane]) -> tuple[dict[str, bytes], dict[str, str]]:
    protos, names = {}, {}
    for plane in planes:
        if plane.name != "/host:metadata":
            continue
        for key, title in plane.event_names.items():
            if isinstance(proto := plane.stats(plane.event_metadata[key]).get("Hlo Proto"), bytes):
                program, name = _id_and_name(title)
                protos[program], names[program] = proto, name
    return protos, names


def _tpu_program_names(tpus: list[Plane]) -> dict[str, str]:
    return dict(_id_and_name(plane.name_of(event)) for plane in tpus for _, _, event in plane.events_on("XLA Modules"))


def _id_and_name(title: str) -> tuple[str, str]:
    """From a title like `jit_step(17)`."""
    name, _, program = title.rstrip(")").rpartition("(")
    return program, name


def _read_host(plane: Plane, host: _HostSide) -> None:
    """Ops land on any thread. One that runs asynchronously covers only its launch, and `end: <op>` closes it."""
    ops: list[tuple[int, int, Any]] = []
    ends: dict[object, tuple[int, HostThread]] = {}
    for line in plane.lines:
        own_ops, own_ends, executions = [], {}, []
        for start, end, event in plane.events(line):
            title = plane.name_of(event)
            if title == RUN_MARK:
                host.marks.append((start, end))
            elif title == _EXECUTION:
                executions.append((start, end, ""))
            if not event.stats:
                continue
            stats = plane.stats(event)
            if title.startswith("end: "):
                own_ends[stats.get("_c")] = end
            elif "correlation_id" in stats:
                host.launches[stats["correlation_id"]] = start
                host.calls_hip |= title.startswith("hip")
            elif "hlo_op" in stats:
                own_ops.append((start, end, stats))
                host.program_names[str(stats.get("program_id", ""))] = str(stats.get("hlo_module") or "")
            elif "step_num" in stats:
                host.steps.add((title, stats["step_num"]))
        thread = HostThread([(start, end, _ordinal(stats)) for start, end, stats in own_ops] + executions)
        ends |= {key: (mark, thread) for key, mark in own_ends.items()}
        ops += own_ops
    for start, end, stats in ops:
        if stats.get("_p") in ends:
            mark, thread = ends[stats.get("_p")]
            end = max(end, thread.true_end(mark, end, _ordinal(stats)))
        host.events.append(
            Event(
                start=start,
                end=end,
                op=str(stats["hlo_op"]),
                program=str(stats.get("program_id", "")),
                device=_ordinal(stats),
                launched=start,
                finished="_p" not in stats or stats["_p"] in ends,
                run=str(stats.get("run_id", "")),
            )
        )


def _ordinal(stats: Mapping[str, Any]) -> str:
    return str(stats.get("device_ordinal", 0))


def _gpu_events(plane: Plane, host: _HostSide) -> Iterator[Event]:
    """Only streams: XProf adds lines of its own that repeat their events."""
    for line in plane.lines:
        if not line.name.startswith("Stream"):
            continue
        for start, end, event in plane.events(line):
            stats = plane.stats(event)
            host.program_names[str(stats.get("program_id", ""))] = str(stats.get("hlo_module") or "")
            yield Event(
                start=start,
                end=end,
                op=str(stats.get("hlo_op") or ""),
                program=str(stats.get("program_id", "")),
                device=plane.name,
                launched=host.launches.get(stats.get("correlation_id"), start),
                scope=str(stats.get("name") or ""),
                kernel=plane.name_of(event),
                stream=line.name,
            )


def _tpu_events(plane: Plane) -> Iterator[Event]:
    """`Async XLA Ops` overlaps this line, so it is left out. An event's name is its op's whole HLO text."""
    described = {key: plane.stats(metadata) for key, metadata in plane.event_metadata.items()}
    modules = sorted((start for start, _, _ in plane.events_on("XLA Modules")), reverse=True)
    run = ""
    for shown_start, shown_end, event in sorted(plane.events_on("XLA Ops"), key=lambda entry: entry[0]):
        while modules and modules[-1] <= shown_start:
            run = str(modules.pop())
        # The event's own times are stretched to fit the host's clock, by a tenth in one capture.
        clock, stats = plane.stats(event), described.get(event.metadata_id, {})
        start = _whole(clock.get("device_offset_ps"), shown_start)
        yield Event(
            start=start,
            end=start + max(0, _whole(clock.get("device_duration_ps"), shown_end - shown_start)),
            op=tpu_op_name(plane.name_of(event)),
            program=str(stats.get("program_id", "")),
            device=plane.name,
            launched=shown_start,
            scope=str(stats.get("tf_op") or "").rstrip(":"),
            run=run,
            line=str(stats.get("source") or ""),
            category=str(stats.get("hlo_category") or ""),
        )


def tpu_op_name(event_name: str) -> str:
    return event_name.partition(" ")[0].lstrip("%")


def _whole(stat: Any, default: int) -> int:
    return stat if isinstance(stat, int) else default
