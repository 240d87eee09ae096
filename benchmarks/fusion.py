"""The default model against XLA's own GPU and TPU compilers: peak memory, traffic, step time and collectives.

    python benchmarks/fusion.py [--hardware H100,TPUv5e,TPUv6e] [PROGRAM ...]

It needs the extras gpu-compiler and tpu-compiler. The first run compiles for about 40 CPU-minutes, nearly all of them
for the TPUs; later ones read the cache. Both sides are timed by the same kernel and network models, so the step time
judges only the fusions, the collectives and their order.
"""

import argparse
import statistics
from typing import NamedTuple

from fusion_programs import HELD_OUT, STUDIED

import hespas_rt
from hespas_rt.run.schema import Summary
from profilers.hardware.catalogue import find_hardware


class Figures(NamedTuple):
    memory: float
    traffic: float
    step: float
    collectives: float


def figures(summary: Summary) -> Figures:
    collectives = sum(row.count for row in summary.collectives)
    return Figures(summary.peak_memory_bytes, summary.bytes, summary.step_time_s, collectives)


def errors(model: Figures, compiler: Figures) -> Figures:
    return Figures(*((ours - theirs) / (theirs or 1) for ours, theirs in zip(model, compiler, strict=True)))


def compare(name: str, hardware: str) -> Figures:
    program = (STUDIED | HELD_OUT)[name](find_hardware(hardware).platform)
    model, compiler = (
        figures(hespas_rt.trace(program, hardware=hardware, compiler=choice, limits={"seconds": 3600}).summary)
        for choice in ("model", "xla")
    )
    error = errors(model, compiler)
    truths = (
        f"{compiler.memory / 2**20:,.0f} MiB",
        f"{compiler.traffic / 2**20:,.0f} MiB",
        f"{compiler.step * 1e3:.3g} ms",
        f"{compiler.collectives}",
    )
    cells = " | ".join(f"{truth}, {miss:+.0%}" for truth, miss in zip(truths, error, strict=True))
    print(f"| {name} | {hardware} | {'blind' if name in HELD_OUT else 'studied'} | {cells} |", flush=True)
    return error


def print_spread(title: str, rows: list[Figures]) -> None:
    if rows:
        columns = [[abs(error) for error in column] for column in zip(*rows, strict=True)]
        cells = " | ".join(f"{statistics.median(column):.0%}, {max(column):.0%}" for column in columns)
        print(f"| {title} | {len(rows)} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", nargs="*", default=[*STUDIED, *HELD_OUT])
    parser.add_argument("--hardware", default="H100,TPUv5e,TPUv6e")
    arguments = parser.parse_args()
    chips, columns = arguments.hardware.split(","), "Peak memory | Traffic | Step time | Collectives"
    print(f"| Program | Hardware | | {columns} |\n|---|---|---|--:|--:|--:|--:|")
    rows = {(name, chip): compare(name, chip) for chip in chips for name in arguments.programs}
    print(f"\n| Median, worst | Rows | {columns} |\n|---|--:|--:|--:|--:|--:|")
    for chip in chips:
        print_spread(chip, [row for (_, hardware), row in rows.items() if hardware == chip])
    print_spread("Blind", [row for (name, _), row in rows.items() if name in HELD_OUT])
    print_spread("All", list(rows.values()))


if __name__ == "__main__":
    main()
