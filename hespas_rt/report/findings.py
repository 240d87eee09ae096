"""What takes the time or fills the memory, and what to try, in a sentence or two."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from hespas_rt.report.bounds import COMPUTE, EXPOSED, IDLE, MEMORY, OVERHEAD, UNKNOWN, Judged, Judgement
from hespas_rt.report.names import ShortLines, kernel_kind, unnumbered
from hespas_rt.run.schema import Summary
from hespas_rt.units import counted, percent, seconds, size

K = TypeVar("K")
_LONGEST_NAME = 60
_HELD_BY = {
    COMPUTE: "bound by arithmetic",
    MEMORY: "bound by memory traffic",
    OVERHEAD: "mostly overhead",
    UNKNOWN: "with work that is not known",
}
_FOR_BOUND = {
    COMPUTE: "Try cheaper arithmetic or a narrower type there, or spread it over more devices.",
    MEMORY: "Try a narrower type, or a fused kernel that keeps those values on the chip.",
    OVERHEAD: "Try fewer, larger kernels: a larger batch, or jax.vmap in place of a loop.",
    UNKNOWN: "Give its work with --kernel-costs to see what holds it up.",
}
_FOR_MATMULS = {
    COMPUTE: "Try a narrower type for the operands, less recomputation, or more devices.",
    MEMORY: "These products do little work for each byte: try a larger batch or narrower weights, or fused attention "
    "if they are its scores.",
}
# By a word in the kernel's name.
_FOR_KIND = {
    "sort": "Try jax.lax.top_k or approx_max_k if only the largest are needed, or sort fewer or narrower elements.",
    "scatter": "Try sorted or unique indices, wider rows, or a one-hot matmul if the table is small.",
    "transpose": "Try a layout that needs no transposing.",
}
_FOR_ROLE = {
    "activation": "Try jax.checkpoint or fused attention, or a smaller batch for each device.",
    "weight": "Try sharding the weights over more devices, or a narrower type.",
    "gradient": "Try sharding the weights, and so their gradients, over more devices.",
    "optimiser state": "Try sharding the optimiser's state, a narrower type for it, or keeping it on the host.",
    "gathered copy": "Try scanning the layers, so that the weights are gathered one layer at a time.",
    "cache": "Try a smaller batch or a shorter context, a narrower type, or sharding the cache.",
}
_PLURALS = {
    "activation": "activations",
    "weight": "weights",
    "gradient": "gradients",
    "gathered copy": "gathered copies",
}


class Finding(NamedTuple):
    observation: str
    advice: str


def findings(summary: Summary, judgement: Judgement) -> list[Finding]:
    """The memory comes first if the step may not fit, since then its time is of no use."""
    lines = [*(judged.kernel.line for judged in judgement.kernels), *(row.line for row in summary.peak_buffers)]
    short = ShortLines(lines, summary.program)
    is_tight = summary.memory_capacity_bytes and not summary.fits
    told = [_memory(summary, short)] if is_tight and summary.peak_buffers else []
    parts = judgement.step_parts(summary)
    bound = max(parts, key=parts.__getitem__)
    if bound == EXPOSED and summary.collectives:
        told.append(_communication(summary))
    elif bound == IDLE:
        observation = f"The device runs nothing for {percent(parts[IDLE], summary.step_time_s)} of the step."
        told.append(
            Finding(observation, "Look at the host: loading data, waiting for each result, or many small calls.")
        )
    elif parts[bound]:
        told.append(_compute(summary, judgement, bound, parts[bound], short))
    return told


def _largest(amounts: Iterable[tuple[K, float]]) -> tuple[K, float]:
    totals: dict[K, float] = defaultdict(float)
    for key, amount in amounts:
        totals[key] += amount
    return max(totals.items(), key=lambda item: item[1])


def _cut(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else "..." + name[3 - _LONGEST_NAME :]


def _location(layer: str, line: str) -> str:
    """As ` in mlp at model.py:12`, with whichever is known."""
    return (f" in {_cut(layer)}" if layer else "") + (f" at {_cut(line)}" if line else "")


def _memory(summary: Summary, short: ShortLines) -> Finding:
    role, role_bytes = _largest((row.role, row.bytes) for row in summary.peak_buffers)
    peak, filling = size(summary.peak_memory_bytes), _PLURALS.get(role, role)
    verdict = "may not fit" if summary.fits is None else "does not fit"
    observation = f"The step {verdict}: of its {peak}, {size(role_bytes)} is {filling}"
    # A row with no shape stands for many small buffers.
    named = [row for row in summary.peak_buffers if row.role == role and row.shape and (row.layer or row.line)]
    if named:
        (layer, line), site_bytes = _largest(((unnumbered(row.layer), row.line), row.bytes) for row in named)
        amount = "all" if site_bytes == role_bytes else size(site_bytes)
        observation += f", {amount} of it{_location(layer, short.of(line))}"
    return Finding(f"{observation}.", _FOR_ROLE.get(role, ""))


def _communication(summary: Summary) -> Finding:
    (kind, axes), time_s = _largest(((row.kind, row.axes), row.count * row.time_s) for row in summary.collectives)
    over = f" over {_cut('+'.join(axes))}" if axes else ""
    observation = (
        f"Compute waits for communication for {percent(summary.exposed_comm_time_s, summary.step_time_s)} of the step. "
        f"The largest part of that traffic is {kind}{over}, at {seconds(time_s)}."
    )
    return Finding(observation, "Try more work for each device, another sharding, or faster links.")


def _compute(summary: Summary, judgement: Judgement, bound: str, bound_s: float, short: ShortLines) -> Finding:
    step_s = summary.step_time_s
    held = [judged for judged in judgement.kernels if judged.bound == bound and judged.total_s]
    kind, kind_s = _largest((kernel_kind(judged.kernel.name), judged.total_s) for judged in held) if held else ("", 0.0)
    if not held or (bound == OVERHEAD and kind_s < bound_s / 2):
        launches = counted(round(sum(judged.kernel.count for judged in judgement.kernels)), "kernel")
        observation = f"Launches and other overhead take {percent(bound_s, step_s)} of the step, over {launches}."
        return Finding(observation, _FOR_BOUND[OVERHEAD])
    alike = [judged for judged in held if kernel_kind(judged.kernel.name) == kind]
    (layer, line), site_s = _largest(
        ((unnumbered(judged.kernel.layer), judged.kernel.line), judged.total_s) for judged in alike
    )
    location = _location(layer, short.of(line))
    held_by = "at its declared time" if _is_declared(alike[0]) else _HELD_BY[bound]
    share, site_share = percent(kind_s, step_s), percent(site_s, step_s)
    subject, verb = (f"One {_cut(kind)} kernel", "takes") if len(alike) == 1 else (f"The {_cut(kind)} kernels", "take")
    if not location or site_share == share:
        observation = f"{subject}{location} {verb} {share} of the step, {held_by}."
    else:
        observation = f"{subject} {verb} {share} of the step, {held_by}; those{location} take {site_share}."
    return Finding(observation, _advice(kind, bound, alike[0]))


def _is_declared(judged: Judged) -> bool:
    return judged.kernel.source == "declared" and judged.bound == UNKNOWN


def _advice(kind: str, bound: str, example: Judged) -> str:
    if _is_declared(example):
        return ""
    if example.kernel.matmul_flops and bound in _FOR_MATMULS:
        return _FOR_MATMULS[bound]
    return next((advice for word, advice in _FOR_KIND.items() if word in kind.lower()), _FOR_BOUND[bound])
