"""The cost of any op of one program."""

from collections.abc import Callable, Iterable

from profilers.costs import contractions, convolutions, elementwise, movement, reductions
from profilers.costs.cost import Cost, total
from profilers.costs.custom_calls.lookup import custom_call_cost
from profilers.costs.fused import fusion_cost
from profilers.costs.table import RULES, declared_by, streamed, user_rule
from refine.ir.graph import CUSTOM_CALL, FUSION, Op, executed
from refine.support.notes import Note

DeclaredCosts = Callable[[Op], Cost | None]

# Importing these fills the table.
_RULE_MODULES = (contractions, convolutions, elementwise, movement, reductions)


class CostModel:
    """Gives the work in the ops of one graph, and looks each up once. A profiler is handed one with its schedule.

    Args:
        declared: The user's costs file. It gives a custom call's cost, or None.

    Example:
        costs(op).matmul_flops, costs.total(region.ops).bytes
    """

    def __init__(self, declared: DeclaredCosts | None = None) -> None:
        self.declared = declared
        self._known: dict[int, tuple[Op, Cost]] = {}

    def __call__(self, op: Op) -> Cost:
        """The cost of one run. A loop or conditional itself is free; `total` counts what is in it."""
        if known := self._known.get(op.id):
            first, cost = known
            # Ids are unique only within a graph. An op that fusion gave other operands still has its own results.
            if first is op or (first.results is op.results and first.attrs is op.attrs and first.name == op.name):
                return cost
        cost = self._look_up(op)
        self._known[op.id] = op, cost
        return cost

    def total(self, ops: Iterable[Op]) -> Cost:
        """With loops counted out, and nothing fused that was not already."""
        return total((self(op), count) for op, count in executed(tuple(ops)))

    def _look_up(self, op: Op) -> Cost:
        if op.comm:
            return Cost()
        if op.name == CUSTOM_CALL:
            return custom_call_cost(op, self.declared)
        if op.name == FUSION:
            return fusion_cost(op, self)
        built_in = RULES.get(op.name)
        if users_rule := user_rule(op):
            return declared_by(users_rule, op, op.name, built_in(op).matmul_dtype if built_in else "")
        if built_in:
            return built_in(op)
        sentence = f"No cost rule knows {op.name}; it is charged for its operands and results only."
        return streamed(op)._replace(warnings=(Note("unknown-op", sentence, "Register a cost_rule."),))
