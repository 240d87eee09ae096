"""A recorded run as a run folder, replayed on another network or projected to another chip."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from hespas_rt.choices import Choices
from hespas_rt.options import FilePath, Options
from hespas_rt.run.captured import PROFILER, CapturedStep, Projection, captured_run
from hespas_rt.run.captured_trace import captured_trace
from hespas_rt.run.folder import check_trace_size
from hespas_rt.run.result import Run
from hespas_rt.units import counted
from profilers.calibration.nominal import nominal_cpu
from profilers.costs.model import CostModel
from profilers.hardware.catalogue import find_hardware, find_preset
from profilers.hardware.spec import Hardware
from profilers.measuring.capture.files import CaptureFiles, open_files
from profilers.measuring.capture.launches import executions
from profilers.measuring.capture.recording import OpenedCapture, OpKey, read_recording
from profilers.measuring.capture.steps import MeanStep, mean_step
from profilers.model.bounds import Bounds
from profilers.model.timers import kernel_timer
from refine.ir.graph import Comm
from refine.support.errors import InputError
from refine.support.notes import Note
from refine.support.worker import Worker
from traces.simulation.network.catalogue import choose_network
from traces.simulation.network.spec import DeviceLayout, Network
from traces.simulation.network.timers import collective_timer

# The options that a capture has a use for. It has settled the rest.
_USED = {"hardware", "network", "device", "devices", "kernel_costs", "limits", "slices", "slice_shape"}
_USED |= {"strict", "traces", "tokens", "price"}
_DEFAULTS = {"split": "overlap", "overlap": "default", "compiler": "model", "fusion": True, "cache": True}
_MUCH_UNKNOWN = 0.02
_LARGEST_GUESS = 1 << 40


def trace_capture(source: FilePath | CaptureFiles, options: Options, worker: Worker | None = None) -> Run:
    """The step that a capture repeats, as `hespas_rt.trace` gives it.

    Args:
        source: An `.xplane.pb` file, or the folder that `jax.profiler.trace` wrote.
        options: `network` replays the step, `hardware` projects it, and `device` names the chip that it ran on.
        worker: A front end to borrow.

    Returns:
        A run whose timeline is the observed one, unless it was replayed or projected.

    Example:
        trace_capture("logs", {"hardware": "B200"}).step_time_s
    """
    choices = Choices.of(options)
    captured = read_step(source, options, worker)
    if choices.traces:
        check_trace_size("The capture's step", len(captured.traced.trace.nodes), choices.settings.limits)
    target = choices.settings.hardware
    if target is not None and target != captured.hardware:
        run = captured_run(captured, choices, _projection(captured, target, choices))
    else:
        run = captured_run(captured, choices)
        if choices.network is not None:
            run = run.on_network(choices.network)
    choices.check_strict([Note(note.code, note.text) for note in run.notes])
    return run


def on_hardware(
    run: Run,
    hardware: FilePath,
    network: FilePath | None = None,
    slices: int | None = None,
    slice_shape: str | None = None,
) -> Run:
    """A captured run on another chip. Its folder keeps the capture, which is read again."""
    if run.summary.profiler != PROFILER or not run.captures:
        raise InputError(
            f"--hardware projects a run that was made from a capture, and this one is from {run.summary.profiler}.",
            "Model the program there: hespas-rt trace PROGRAM --hardware NAME -o DIR",
        )
    summary, layout = run.summary, run.step.network.layout
    files = CaptureFiles("The run's capture", {f"Capture {host}": content for host, content in enumerate(run.captures)})
    recorded_on = summary.device.get("kind", "")
    options: Options = {
        "hardware": hardware,
        "network": network,
        "device": recorded_on if find_preset(recorded_on) else None,
        "devices": summary.devices,
        "slices": slices or layout.slices,
        "slice_shape": slice_shape,
        "limits": asdict(run.limits),
        "tokens": summary.tokens,
        "price": summary.price,
    }
    return trace_capture(files, options)


def read_step(source: FilePath | CaptureFiles, options: Options, worker: Worker | None = None) -> CapturedStep:
    choices = Choices.of(options)
    limits, asked_devices = choices.settings.limits, choices.request.devices
    named_chip = find_hardware(choices.settings.device, limits) if choices.settings.device else None
    files = source if isinstance(source, CaptureFiles) else open_files(Path(source), limits)
    costs = CostModel(choices.assumptions.declared_costs)
    recording = read_recording(files, costs, limits, asked_devices, worker)
    by_device = {device: executions(runs, recording.instructions) for device, runs in recording.runs.items()}
    mean = mean_step(by_device, recording.capture.marked_steps)
    programs = list(dict.fromkeys(run.event.program for run in mean.runs))
    graphs = [recording.graphs[name] for name in programs if name in recording.graphs]
    devices = max(len(by_device), *(graph.devices for graph in graphs), 1)
    if asked_devices is not None and asked_devices != devices and (graphs or asked_devices < devices):
        raise InputError(f"--devices is {asked_devices}, but the capture is of a job on {devices}.", "Leave it out.")
    devices = asked_devices or devices
    limits.check("devices", devices, f"{files.name} is of {devices:,} devices")
    widest = max(graphs, key=lambda graph: graph.devices, default=None)
    layout = choices.layout(widest._replace(devices=devices)) if widest else DeviceLayout(slices=choices.slices)
    hardware = named_chip or recording.chip.preset
    network = choose_network(None, hardware, devices, layout, limits)
    traced = captured_trace(recording, mean, devices, _guesser(network, devices))
    notes = [*recording.notes, *mean.notes, *recording.flops_notes(), *_hlo_notes(recording, mean, programs)]
    if traced.has_guessed_collectives:
        sentence = (
            "Some collectives are known only by name. Each is taken to join all devices, with the bytes that "
            f"{network.name} would move in its observed time."
        )
        notes.append(Note("guessed-collectives", sentence))
    if traced.has_collectives_in_flight and choices.network is None and choices.settings.hardware is None:
        sentence = (
            "The capture shows only when an asynchronous collective starts and when it is waited for, so the "
            "communication time is that in which any was in flight: an upper bound. The exposed time is exact."
        )
        notes.append(Note("collectives-in-flight", sentence))
    if devices > len(by_device):
        sentence = (
            f"The capture holds {len(by_device)} of the job's {devices} devices; the others are given their step."
        )
        notes.append(Note("some-devices", sentence))
    if hardware is None and not recording.capture.on_host:
        sentence = f"There is no preset for {recording.chip.kind}, so the run has no utilisation and no peak rates."
        notes.append(Note("unknown-chip", sentence, "Name its preset or hardware file with --device."))
    notes += _ignored_options(options)
    return CapturedStep(recording, mean, traced, hardware, network, tuple(files.contents.values()), tuple(notes))


def recorded_hardware(captured: CapturedStep) -> tuple[Hardware, tuple[Note, ...]]:
    """The model of the chip that a capture ran on."""
    if captured.hardware:
        return captured.hardware, ()
    if not captured.recording.capture.on_host:
        raise InputError(
            f"The capture is of {captured.recording.chip.kind}, for which there is no preset to start from.",
            "Name its preset or hardware file with --device.",
        )
    sentence = "The capture does not say which CPU it ran on, so this machine's nominal rates are taken for it."
    return nominal_cpu(), (Note("assumed-cpu", sentence, "Give that machine's hardware file with --device."),)


def _projection(captured: CapturedStep, target: Hardware, choices: Choices) -> Projection:
    """Each kernel's time is scaled by the ratio of the two chips' models, so that what both get wrong cancels."""
    recording, (source, assumed) = captured.recording, recorded_hardware(captured)
    here, there = kernel_timer(source), kernel_timer(target)
    times_s, counts = captured.kernel_times_s(), captured.counts()
    totals_s = {key: times_s[key] * counts[task] for task, key in captured.traced.ops.items()}
    ratios: dict[OpKey, float] = {}
    bounds: dict[OpKey, Bounds] = {}
    for key in totals_s:
        if recording.crosses_to_host(key):
            has_rates = source.host_bandwidth and target.host_bandwidth
            ratios[key] = (source.host_bandwidth or 1) / (target.host_bandwidth or 1) if has_rates else 1.0
        elif (before := recording.modelled(key, here)) and (after := recording.modelled(key, there)) and before.time_s:
            ratios[key], bounds[key] = after.time_s / before.time_s, after
    known_s = sum(totals_s[key] for key in ratios)
    usual = sum(totals_s[key] * ratio for key, ratio in ratios.items()) / known_s if known_s else None
    sentence = f"The times were measured on {source.name} and scaled to {target.name}, kernel by kernel."
    if source.family != target.family:
        sentence += " Its compiler would make other kernels, so this is rough."
    notes = [Note("projected", sentence), *assumed, *there.notes]
    if (unknown := 1 - known_s / (sum(totals_s.values()) or 1)) > _MUCH_UNKNOWN:
        how = "as the others are on average" if usual else "by the ratio of the memory bandwidths"
        sentence = f"The work of {unknown:.0%} of the kernels' time is not known, so it is scaled {how}."
        notes.append(Note("unknown-work", sentence, "Describe custom calls with --kernel-costs."))
    rest = dict.fromkeys(totals_s.keys() - ratios.keys(), usual or source.memory_bandwidth / target.memory_bandwidth)
    devices, limits = captured.traced.trace.devices, choices.settings.limits
    network = choose_network(choices.network, target, devices, captured.network.layout, limits)
    return Projection(target, network, ratios | rest, bounds, there.label, tuple(notes))


def _guesser(network: Network, devices: int) -> Callable[[str, float], Comm]:
    def guess(kind: str, time_s: float) -> Comm:
        ring = tuple((rank, (rank + 1) % devices) for rank in range(devices))
        comm = Comm(kind, devices, (tuple(range(devices)),), ring if kind == "collective_permute" else ())
        timer, low, high = collective_timer(network, devices), devices, _LARGEST_GUESS
        while high > 1.01 * low + 1:
            middle = round((low * high) ** 0.5)
            low, high = (middle, high) if timer.duration(comm._replace(nbytes=middle)) < time_s else (low, middle)
        return comm._replace(nbytes=low - low % devices)

    return guess


def _hlo_notes(recording: OpenedCapture, mean: MeanStep, programs: list[str]) -> list[Note]:
    notes = []
    if unread := [name for name in programs if name in recording.unread]:
        which = unread[0] if len(unread) == 1 else counted(len(unread), "program")
        sentence = (
            f"There is no HLO for {which} ({recording.unread[unread[0]]}). Its kernels follow the order of their "
            "streams instead of their data, and their FLOPs, bytes and memory are not counted."
        )
        notes.append(Note("no-hlo", sentence, "Capture with ProfileOptions.enable_hlo_proto, which is the default."))
    keys = dict.fromkeys((run.event.program, run.event.op) for run in mean.runs)
    ops = [op for key in keys if key in recording.facts for op in recording.facts[key].compute_ops]
    if unknown := sorted({op.kernel_name or op.target for op in ops if recording.costs(op).basis == "unknown"} - {""}):
        sentence = (
            f"The FLOPs of {', '.join(unknown)} are not known, and are left out of the step's and its utilisation."
        )
        notes.append(Note("unknown-flops", sentence, "Describe custom calls with --kernel-costs."))
    return notes


def _ignored_options(options: Options) -> list[Note]:
    def is_set(name: str, value: object) -> bool:
        return value not in (None, _DEFAULTS[name]) if name in _DEFAULTS else bool(value)

    ignored = [name for name, value in options.items() if name not in _USED and is_set(name, value)]
    return [Note("ignored-flag", f"The option {name} has no effect on a capture.") for name in ignored]
