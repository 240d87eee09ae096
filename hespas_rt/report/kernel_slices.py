"""The kernels inside one occurrence of each region, for the timelines."""

from collections import defaultdict

from hespas_rt.report.bounds import Judged, Judgement, judge
from hespas_rt.report.names import kernel_kind, unnumbered
from hespas_rt.run.schema import Summary
from traces.export.timeline import Slice

RegionSlices = dict[str, list[Slice]]


def kernel_slices(summary: Summary, judgement: Judgement | None = None) -> RegionSlices:
    """By region, in launch order. Equal regions share a name and a time, so their like kernels share a slice."""
    counts = {row.name: row.count for row in summary.regions}
    alike: dict[str, dict[object, list[Judged]]] = defaultdict(dict)
    kernels = sorted((judgement or judge(summary)).kernels, key=lambda judged: judged.kernel.order)
    for index, judged in enumerate(kernels):
        kernel = judged.kernel
        if judged.total_s and (count := counts.get(kernel.region)):
            likeness = (kernel_kind(kernel.name), unnumbered(kernel.layer), kernel.backward, kernel.flops, kernel.bytes)
            alike[kernel.region].setdefault(likeness if kernel.count < count else index, []).append(judged)
    return {region: [_slice(group, counts[region]) for group in groups.values()] for region, groups in alike.items()}


def _slice(group: list[Judged], occurrences: int) -> Slice:
    first = group[0].kernel
    time_s, launches, layer, line = group[0].total_s, first.count, first.layer, first.line
    for other in group[1:]:
        time_s += other.total_s
        launches += other.kernel.count
        if other.kernel.layer != layer:
            pairs = zip(layer.split("/"), other.kernel.layer.split("/"), strict=True)
            layer = "/".join(ours if ours == theirs else unnumbered(ours) for ours, theirs in pairs)
        if other.kernel.line != line:
            line = ""
    return Slice(first.name, time_s / occurrences, launches / occurrences, layer, line, first.backward, group[0].bound)
