"""Short names for kernels, layers and source lines."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache


@lru_cache(maxsize=1 << 12)
def unnumbered(layer: str) -> str:
    """`layer_3/mlp` is `layer_*/mlp`, and the argument `params['layer_3']` is `params['layer_*']`."""
    return re.sub(r"\d+(?=/|$|'?\])", "*", layer)


@lru_cache(maxsize=1 << 12)
def kernel_kind(name: str) -> str:
    """Without the number that XLA gives each kernel, and whether anything was fused with it."""
    return re.sub(r"[._]\d+$", "", name).removesuffix(" fusion")


class ShortLines:
    """Gives a `path:line` the shortest end of its path that no other file among `lines` has."""

    def __init__(self, lines: Iterable[str], program: str) -> None:
        parts = {path: re.split(r"[\\/]", path) for path in {line.rpartition(":")[0] for line in lines if line}}
        namesakes = defaultdict(list)
        for path, steps in parts.items():
            namesakes[steps[-1]].append(path)
        self._short = {}
        for path, steps in parts.items():
            others = [parts[other] for other in namesakes[steps[-1]] if other != path]
            kept = 1
            while kept < len(steps) and any(other[-kept:] == steps[-kept:] for other in others):
                kept += 1
            self._short[path] = "/".join(steps[-kept:])
        # A module with no debug information has only its own lines to point at.
        self._module = None if program.endswith(".py") else program

    def of(self, line: str) -> str:
        path, colon, number = line.rpartition(":")
        return f"module line {number}" if path == self._module else self._short.get(path, path) + colon + number
