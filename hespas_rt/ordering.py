"""Says what the target's compiler does to hide communication, and hands the scheduler its times."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from hespas_rt.choices import Choices
from hespas_rt.prepare import Prepared
from profilers.costs.cost import Cost
from profilers.hardware.spec import Hardware
from profilers.hardware.whole_steps import step_fit
from profilers.model.fusion.planner import kernel_plan
from profilers.model.memory import peak_memory
from profilers.model.roofline import TimedKernels
from refine.ir.graph import Comm, Graph, Op, Tensor, nested
from refine.ir.schedule import Collective, Control, Schedule, Step
from refine.scheduling.overlap import Overlap
from refine.scheduling.regions import split
from refine.support.notes import Note
from traces.lowering import step_graph
from traces.step_graph import StepGraph

# Like XLA's own, the scheduler has only a rough idea of the network, so the order is the same on every network and a
# faster one never slows a step. Chips do 1,000 to 3,000 matmul FLOPs while their links carry a byte; guessing a slower
# network only starts collectives a little early.
_FLOPS_A_LINK_BYTE = 4000
_START_S = 10e-6
# Even with no latency-hiding scheduler (gpu_hlo_schedule.cc).
_ASYNCHRONOUS_ON_GPUS = ("all_reduce", "collective_permute")
# PCIe 4 x16, as attained.
_USUAL_HOST_BANDWIDTH = 25e9
_NO_ROOM = Note(
    "no-room-to-pipeline",
    "There is no room for another layer's gathered weights and gradients, so loops' collectives are not pipelined.",
)


def timed_schedule(prepared: Prepared, kernels: TimedKernels, choices: Choices, find_equal: bool) -> Schedule:
    """As in XLA, a loop's collectives are not pipelined where the buffers which that holds would not fit."""
    (graph, module, costs), hardware = prepared, choices.settings.hardware
    assert hardware
    overlap = _overlap(graph, kernels, hardware, choices)
    schedule = split(graph, module, choices.split, overlap, find_equal)
    if not (hardware.memory_bytes and (held := held_by_pipelining(schedule))):
        return schedule
    plan = kernel_plan(graph, costs, hardware, choices.settings.fusion)
    if peak_memory(graph, plan, explain=False, held=held).peak <= hardware.memory_bytes:
        return schedule
    frugal = replace(overlap, pipelines=lambda comm: comm.is_host_transfer)
    return replace(split(graph, module, choices.split, frugal, find_equal), notes=(_NO_ROOM,))


def _overlap(graph: Graph, kernels: TimedKernels, hardware: Hardware, choices: Choices) -> Overlap:
    is_recipe = choices.overlap == "recipe"
    op_times_s: dict[int, float] = defaultdict(float)
    for launch in kernels.launches:
        op_times_s[launch.kernel.hero.id] += launch.bounds.time_s
    # On a GPU, a program that offloads turns the default scheduler off (gpu_hlo_schedule.cc).
    hides_by_default = hardware.latency_hiding and not (hardware.family == "gpu" and _transfers(graph))
    return Overlap(
        latency_hiding=is_recipe or hides_by_default,
        pipelines=lambda comm: is_recipe,
        collective_matmul=is_recipe or hardware.family == "tpu",
        always_asynchronous=_ASYNCHRONOUS_ON_GPUS if hardware.family == "gpu" else (),
        op_times_s=op_times_s,
        latency_s=partial(_rough_time_s, hardware),
    )


def _transfers(graph: Graph) -> bool:
    return any(op.comm and op.comm.is_host_transfer for op in nested(graph.main.ops))


def _rough_time_s(hardware: Hardware, comm: Comm) -> float:
    if comm.is_host_transfer:
        return _START_S + comm.nbytes / _USUAL_HOST_BANDWIDTH * 2
    size = len(comm.groups[0])
    sent = comm.nbytes * {"all_gather": size - 1, "all_reduce": 2}.get(comm.kind, 1)
    return _START_S + sent * _FLOPS_A_LINK_BYTE / hardware.matmul_rate("bf16")[0]


def steps_of(
    schedule: Schedule, times_s: Mapping[str, float], work: Mapping[str, Cost], hardware: Hardware | None
) -> tuple[StepGraph, tuple[str, ...]]:
    """The step graph on this hardware, and what was assumed of it."""
    host_bandwidth, notes = _host_link(schedule.graph, hardware)
    steps = step_graph(schedule, times_s, work, host_bandwidth)
    # It was fitted for our own order, and also stands for what a compiler's leaves exposed.
    contention = step_fit(hardware).contention if hardware and not schedule.graph.scheduled else 0.0
    return replace(steps, contention=contention), (*schedule.notes, *notes)


def _host_link(graph: Graph, hardware: Hardware | None) -> tuple[float, tuple[Note, ...]]:
    """Its bandwidth, and a warning if the step uses it and the hardware does not give it."""
    if hardware and hardware.host_bandwidth:
        return hardware.host_bandwidth * hardware.attainable.link, ()
    sentence = f"No host link is known for this device, so transfers are timed at {_USUAL_HOST_BANDWIDTH / 1e9:g} GB/s."
    note = Note("no-host-link", sentence, "Give host_bandwidth in a hardware file.")
    return _USUAL_HOST_BANDWIDTH, (note,) if _transfers(graph) else ()


def held_by_pipelining(schedule: Schedule) -> dict[int, tuple[Tensor, ...]]:
    """By a loop's id, what it has gathered for its next iteration or has yet to reduce from its last."""
    held: dict[int, tuple[Tensor, ...]] = {}

    def visit(steps: tuple[Step, ...], loop: Op | None) -> None:
        for step in steps:
            if isinstance(step, Control):
                for body in step.bodies:
                    visit(body, step.op)
            elif isinstance(step, Collective) and step.stage and loop:
                tensors = step.outputs if step.stage < 0 else step.inputs
                on_device = tuple(tensor for tensor in tensors if not tensor.space and tensor.size > 1)
                held[loop.id] = held.get(loop.id, ()) + on_device

    visit(schedule.steps, None)
    return held
