"""From an open program to a graph with every count and branch settled, and its costs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hespas_rt.options import ProgramOptions, count_of, limits_of, request_of
from profilers.costs.fill import check_fill
from profilers.costs.model import CostModel, DeclaredCosts
from profilers.costs.settle import settle
from profilers.plug_ins import misspelt_rules
from refine.ir.graph import Graph
from refine.passes.target import Target
from refine.program import Program


class Prepared(NamedTuple):
    graph: Graph
    module: bytes
    costs: CostModel


@dataclass(frozen=True)
class Assumptions:
    """What the user says of the things that a program leaves open. Check them first: a graph can take minutes."""

    trips: int | None
    fill: Mapping[str, float]
    declared_costs: DeclaredCosts | None

    @classmethod
    def of(cls, options: ProgramOptions) -> "Assumptions":
        fill = options.get("fill") or {}
        check_fill(fill)
        return cls(count_of(options, "trips", 0), fill, _declared_costs(options))

    def settle(self, graph: Graph, module: bytes) -> Prepared:
        costs = CostModel(self.declared_costs)
        return Prepared(settle(graph.with_notes(*misspelt_rules(graph)), costs, self.trips, self.fill), module, costs)


def prepare(
    program: Program,
    options: ProgramOptions,
    preferred_platform: str = "",
    target: Target | None = None,
    needs_module: bool = True,
) -> Prepared:
    """For the studies that need no profiler, and so no `Pipeline`."""
    assumptions = Assumptions.of(options)
    request = request_of(options, preferred_platform)._replace(needs_module=needs_module)
    return assumptions.settle(*program.graph(request, target))


def _declared_costs(options: ProgramOptions) -> DeclaredCosts | None:
    if (path := options.get("kernel_costs")) is None:
        return None
    from profilers.costs.custom_calls.costs_file import read_costs_file

    return read_costs_file(Path(path), limits_of(options))
