"""What the report's scripts draw from. Tables go by column, and each piece of text is stored once."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from hespas_rt.report.bounds import BOUND_NAMES, Judgement
from hespas_rt.report.kernel_slices import RegionSlices
from hespas_rt.report.memory_curve import memory_over_time
from hespas_rt.report.names import ShortLines
from hespas_rt.report.what_if import changes
from hespas_rt.run.schema import Summary
from traces.export.timeline import Slice
from traces.timed_step import TimedStep
from traces.trace import Task

_WORK = ("count", "time_s", "source", "flops", "bytes")
_CALL = ("name", "target", "count", "time_s", "basis", "work_basis", "matmul_flops", "vector_flops", "integer_ops")
_FIGURES = {
    *("program", "devices", "step_time_s", "compute_time_s", "exposed_comm_time_s"),
    *("peak_memory_bytes", "argument_bytes", "memory_capacity_bytes", "memory_curve"),
}


def report_data(summary: Summary, judgement: Judgement, step: TimedStep, slices: RegionSlices) -> dict[str, Any]:
    kernels = [judged.kernel for judged in judgement.kernels]
    lines = [*(kernel.line for kernel in kernels), *(row.line for row in summary.peak_buffers)]
    short = ShortLines(lines, summary.program)
    tables = {
        "regions": _fields(summary.regions, "name", *_WORK),
        "kernels": _fields(kernels, "name", "region", "layer", "line", "backward", *_WORK)
        | _fields(judgement.kernels, "total_s", "bound"),
        "collectives": _collectives(summary, step),
        "calls": _fields(summary.custom_calls, *_CALL, "bytes"),
        "buffers": _fields(summary.peak_buffers, "bytes", "shape", "layer", "line", "role"),
    }
    return {
        "summary": summary.model_dump(include=_FIGURES),
        "roofs": judgement.roofs._asdict(),
        "estimated": judgement.estimated,
        "idle": judgement.idle_s,
        "observed": step.timeline.is_observed,
        "boundNames": BOUND_NAMES,
        "shortLines": {line: short.of(line) for line in dict.fromkeys(lines) if line},
        "changes": [change._asdict() for change in changes(summary, judgement, step)],
        "tables": tables | _timeline_tables(judgement, step, slices),
    }


def _timeline_tables(judgement: Judgement, step: TimedStep, slices: RegionSlices) -> dict[str, Any]:
    timeline, tasks = step.timeline, step.graph.tasks
    slice_rows = [(region, *part) for region, parts in slices.items() for part in parts]
    changes_s, in_use = memory_over_time(judgement, step)
    return {
        "nodes": {"task": _packed(timeline.task_ids), "start": _packed(timeline.starts), "end": _packed(timeline.ends)},
        "exposed": _columns(("start", "end"), timeline.exposed_spans(tasks)),
        "skips": _columns(("start", "end", "trips"), timeline.skips),
        "tasks": _columns(("name", "kind", "axes", "bytes", "group_size", "is_host"), list(map(_task_row, tasks))),
        "slices": _columns(("region", *Slice._fields), slice_rows),
        "memory": {"start": _packed(changes_s), "bytes": _packed(in_use)},
    }


def _task_row(task: Task) -> tuple[object, ...]:
    if (comm := task.comm) is None:
        return task.name, "", "", 0, 0, False
    return task.name, comm.kind, "+".join(comm.axes), comm.nbytes, comm.group_size, comm.is_host_transfer


def _collectives(summary: Summary, step: TimedStep) -> dict[str, Any]:
    tasks = step.graph.tasks
    exposed_s: dict[object, float] = defaultdict(float)
    for task, time_s in zip(tasks, step.timeline.exposed_by_task(tasks), strict=True):
        if comm := task.comm:
            exposed_s[comm.kind, comm.nbytes, comm.group_size, comm.axes] += time_s
    # Collectives that run at once are exposed at once, and share that time.
    shrink = min(1.0, summary.exposed_comm_time_s / (sum(exposed_s.values()) or 1.0))
    rows = [
        ("+".join(row.axes), shrink * exposed_s.pop((row.kind, row.operand_bytes, row.group_size, row.axes), 0.0))
        for row in summary.collectives
    ]
    listed = _fields(summary.collectives, "kind", "operand_bytes", "group_size", "count", "time_s", "source")
    return listed | _columns(("axes", "exposed_s"), rows)


def _fields(rows: Iterable[object], *names: str) -> dict[str, Any]:
    return _columns(names, list(map(attrgetter(*names), rows)))


def _columns(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> dict[str, Any]:
    return {name: _column([row[index] for row in rows]) for index, name in enumerate(names)}


def _column(values: list[Any]) -> dict[str, Any]:
    if not (values and isinstance(values[0], str)):
        return _packed(values)
    indices = {text: index for index, text in enumerate(dict.fromkeys(values))}
    return {"texts": list(indices), "indices": [indices[text] for text in values]}


def _packed(numbers: Any) -> dict[str, Any]:
    """Far quicker to write and to read than digits. None becomes NaN."""
    return {"doubles": base64.b64encode(np.asarray(numbers, "<f8").tobytes()).decode()}
