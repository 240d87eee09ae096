"""The HTML report, its first screen for a notebook, and the timeline for Perfetto. See docs/report.md."""

from pathlib import PurePath

from hespas_rt.report.bounds import Judgement, judge
from hespas_rt.report.data import report_data
from hespas_rt.report.headline import headline
from hespas_rt.report.kernel_slices import RegionSlices, kernel_slices
from hespas_rt.report.llo import llo_facts
from hespas_rt.report.page import render
from hespas_rt.run.schema import Summary
from refine.support.progress import progress
from traces.export.timeline import timeline_json
from traces.timed_step import TimedStep


def notebook_html(summary: Summary) -> str:
    return render("notebook.html", summary=summary, headline=headline(summary, judge(summary)))


def run_pages(summary: Summary, step: TimedStep) -> dict[str, str]:
    """The text of a run folder's report and timeline, by file name."""
    progress("Writing the report")
    judgement, graph = judge(summary), step.graph
    slices = kernel_slices(summary, judgement)
    return {
        "timeline.json": timeline_json(graph.tasks, graph.devices, step.timeline, slices),
        "report.html": _report(summary, step, judgement, slices),
    }


def report_html(summary: Summary, step: TimedStep) -> str:
    judgement = judge(summary)
    return _report(summary, step, judgement, kernel_slices(summary, judgement))


def _report(summary: Summary, step: TimedStep, judgement: Judgement, slices: RegionSlices) -> str:
    return render(
        "report.html",
        name=PurePath(summary.program).name or summary.program,
        summary=summary,
        llo_facts=llo_facts,
        headline=headline(summary, judgement),
        data=report_data(summary, judgement, step, slices),
    )
