"""From a capture of a piece's runs to its Measurement."""

import statistics
from collections.abc import Mapping, Sequence

from profilers.measuring.capture.events import read_capture
from profilers.measuring.capture.instructions import Instructions
from profilers.measuring.capture.shares import Shares, apportion, whole_runs
from profilers.measuring.result import MeasuredKernel, Measurement
from profilers.measuring.sampling import Samples


def attribute(raw: bytes, proto: bytes, samples: Samples, lengths: Sequence[float] = ()) -> Measurement:
    """`proto` is the compiled module, and `samples` are the runs that the capture should hold.

    If the `lengths` of other runs are given, they are the result, each divided like the captured ones.
    """
    capture, instructions, settled = read_capture(raw), Instructions(proto), samples.settled()
    runs = whole_runs(capture, instructions.containers({event.op for event in capture.events}))
    lost = max(0, len(samples.seconds) - len(runs)) if capture.events else 0
    # The host's page faults do not slow an accelerator.
    kept = [events for run, events in runs.items() if run in settled or not capture.on_host]
    if not kept:
        return Measurement(tuple(lengths or settled.values()), lost_runs=lost)
    shares = list(map(apportion, kept))
    if lengths and capture.on_host:
        typical = _median_shares(shares)
        divided = [_stretched(typical, length) for length in lengths]
    elif lengths:
        quickest = min(shares, key=lambda run: sum(run.seconds().values()))
        divided = [_with_pauses_fitted(quickest, length) for length in lengths]
    else:
        divided = [run.seconds() for run in shares]
    origins = {op: instructions.origin(op) for op in dict.fromkeys(op for run in divided for op in run)}
    seconds = {op: tuple(run.get(op, 0.0) for run in divided) for op in origins}
    calls = instructions.calls(kept[0])
    kernels = tuple(
        MeasuredKernel(op or "runtime copy", seconds[op], calls.get(op, 1), origin.hero, origin.tags, origin.holds_loop)
        for op, origin in origins.items()
        if not origin.is_placeholder
    )
    totals = tuple(sum(kernel.seconds[run] for kernel in kernels) for run in range(len(divided)))
    placeholders_s = sum(statistics.median(seconds[op]) for op, origin in origins.items() if origin.is_placeholder)
    return Measurement(totals, kernels, lost, placeholders_s)


def _median_shares(runs: Sequence[Shares]) -> dict[str, float]:
    """Each op's usual part of a run. A host's speed changes within a run, so no single one is typical."""
    parts = [_stretched(run.seconds(), 1) for run in runs]
    return {op: statistics.median(run.get(op, 0.0) for run in parts) for op in parts[0]}


def _stretched(seconds: Mapping[str, float], length: float) -> dict[str, float]:
    """On a CPU a step also allocates and frees its buffers, which no event covers."""
    span = sum(seconds.values())
    return {op: part * length / span if span else length / len(seconds) for op, part in seconds.items()}


def _with_pauses_fitted(shares: Shares, length: float) -> dict[str, float]:
    """A CUDA graph shortens the pauses between kernels, and not the kernels."""
    busy, paused = sum(shares.busy.values()), sum(shares.pauses.values())
    if length <= busy or not paused:
        return _stretched(shares.busy, length)
    kept = (length - busy) / paused
    return Shares(shares.busy, {op: pause * kept for op, pause in shares.pauses.items()}).seconds()
