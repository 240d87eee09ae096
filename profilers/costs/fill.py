"""How much of a buffer is in use, where data decides that: the names that --fill takes, and what an op is told."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from refine.ir.graph import Op
from refine.support.errors import InputError, suggest
from refine.support.notes import Note

EXPERTS, CACHE, SEQUENCES = "experts", "cache", "sequences"
BUFFERS = (EXPERTS, CACHE, SEQUENCES)


class Filled(NamedTuple):
    """How full one op's buffer is. `settle` puts it on the op, where the cost rules read it."""

    share: float = 1.0
    origin: Literal["constant", "given", "assumed"] = "assumed"
    sizes: tuple[int, ...] = ()  # the groups' rows or the sequences' lengths, where they are constants
    tables: tuple[tuple[int, ...], ...] = ()  # a TPU kernel's leading integer operands, flattened
    device: int | None = None  # whose tables they are, if they differ between devices

    def rows_and_groups(self, rows: int, groups: int) -> tuple[int, int]:
        """Those of a grouped matmul that are in use. Routing is balanced, unless the sizes are constants."""
        if self.sizes:
            return round(self.share * rows), round(groups * sum(map(bool, self.sizes)) / len(self.sizes))
        used = max(1, round(self.share * rows))
        return used, min(used, groups)


_FULL = Filled()


def filled(op: Op) -> Filled:
    return op.attrs.get("filled") or _FULL


def with_filled(op: Op, how_full: Filled) -> Op:
    return op.with_attrs(filled=how_full)


def routing_notes(op: Op) -> tuple[Note, ...]:
    """What was assumed of a grouped matmul."""
    how_full = filled(op)
    if how_full.origin != "assumed":
        return ()
    sentence = (
        "The sizes of a grouped matmul's groups depend on data. Routing is taken to be balanced, with "
        f"{100 * how_full.share:.3g}% of the buffer's rows in use."
    )
    return (Note("assumed-routing", sentence, f"Give the share with --fill {EXPERTS}=SHARE."),)


def check_fill(fill: Mapping[str, float]) -> None:
    if not isinstance(fill, Mapping):
        raise InputError(f"fill is {fill!r}, not a mapping.", 'Write it like fill={"cache": 0.5}.')
    for name, share in fill.items():
        if name not in BUFFERS:
            hint = suggest(str(name), BUFFERS)
            raise InputError(f"--fill has no buffer called '{name}'.", f"{hint} It takes {', '.join(BUFFERS)}.".strip())
        if isinstance(share, bool) or not isinstance(share, int | float) or math.isnan(share) or not 0 < share <= 1:
            raise InputError(f"--fill {name} is {share!r}.", f"Give a share above 0 and up to 1, as {name}=0.25.")
