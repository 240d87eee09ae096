"""Branch and bound over the ways to train a reference model: the most promising are timed, and bound the rest."""

import dataclasses
import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hespas_rt.models import Architecture, TrainingChoices, flops_per_token, parameters, read_config
from hespas_rt.options import FilePath
from hespas_rt.studies.plan_bounds import DTYPES, GUESS_WEIGHTS, STATE_BYTES, StepBounds, TrainingArithmetic, offloaded
from hespas_rt.studies.plan_likeness import are_neighbours, kinds, plainness
from hespas_rt.studies.plan_reference import ReferenceBuilder
from hespas_rt.studies.plan_rows import PlanRow, UntimedCandidate
from hespas_rt.studies.plan_space import checked_pins, sequences_in, shown_choices, training_space
from hespas_rt.studies.plan_study import SURE_SHARE, Study, nearest_to_fitting
from hespas_rt.studies.plan_tasks import EstimateTask
from hespas_rt.studies.search import TaskRunner
from hespas_rt.studies.search_workers import Outcome
from hespas_rt.units import counted, seconds, si, size
from profilers.hardware.spec import Hardware
from refine.support.notes import Note, has_code
from refine.support.progress import progress

DEFAULT_MAX_TIMED = 32
# So many are timed whatever their bounds, so that the best has some to be set against.
FEWEST_TIMED = 8
# A timed step moves the guess's weights as far as a miss of this size, against a change of 1 in a weight, would.
_GUESS_NOISE = 0.04
# A candidate that is guessed to need 10% more memory than there is waits as if it were this many times 10% slower.
_OVERFLOW_PENALTY = 3
# A guess may favour one kind of candidate wrongly, so each that is started makes its like wait as if this much slower.
_REPEAT_PENALTY = 0.01
# This last share of the timed ones are the best one's neighbours, which a guess cannot tell apart.
_CLOSING_IN = 1 / 3
# Hosts differ, and their links are often shared. That matters once transfers take this share of a step.
_HEAVY_OFFLOADING = 0.25


class SearchResult(NamedTuple):
    rows: list[PlanRow]
    untimed: list[UntimedCandidate]
    notes: list[Note]


@dataclass
class _Candidate:
    choices: TrainingChoices
    layout: tuple[object, ...]  # all its choices but recomputation and offloading
    bounds: StepBounds
    least_s: float  # it rises as others of its layout are timed
    working_bytes: float  # a guess at what `bounds` leaves out
    is_started: bool = False

    @property
    def first_rank(self) -> tuple[int, ...]:
        return *plainness(self.choices), self.bounds.memory_bytes


def search_config(
    config: FilePath | Mapping[str, Any],
    study: Study,
    runner: TaskRunner,
    device_counts: Sequence[int],
    sequence: int,
    batch_tokens: int,
    pinned: Mapping[str, object],
    max_timed: int | None,
) -> SearchResult:
    """Each hardware and count of devices has its own search, and so its own best. No `max_timed` times them all."""
    model = read_config(config)
    pins, sequences = checked_pins(pinned, sequence), sequences_in(batch_tokens, sequence)
    result = SearchResult([], [], [])
    for devices in device_counts:
        study.limits.check("devices", devices, f"The plan has {devices:,} devices")
    for devices in device_counts:
        space = training_space(model, devices, sequence, sequences, pins)
        count = len(space.candidates) * len(study.chips) * len(device_counts)
        if max_timed is None:
            study.limits.check("sweep", count, f"An exhaustive search has {count:,} candidates")
        for chip in study.chips:
            for choices, reason in space.refused:
                result.rows.append(PlanRow(choices=choices, hardware=chip.name, devices=devices, failure=reason))
            if space.candidates:
                search = _Search(model, chip, space.candidates, study)
                search.run(runner, max_timed)
                for whole, part in zip(result, search.result(), strict=True):
                    whole.extend(part)  # type: ignore[attr-defined]
    if nearest := nearest_to_fitting(result.rows):
        result.notes.append(study.nothing_fits(nearest, _ways_to_fit(model, nearest, pins)))
    return result


class _Search:
    """On one hardware and count of devices, where every step has the same tokens and the shortest is the best."""

    def __init__(self, model: Architecture, chip: Hardware, space: Sequence[TrainingChoices], study: Study) -> None:
        self._model, self._chip, self._study = model, chip, study
        self._devices = space[0].devices
        self._capacity = chip.memory_bytes or math.inf
        arithmetic = TrainingArithmetic(model, space[0].sequence, chip)
        self._candidates: list[_Candidate] = []
        self._by_layout: dict[tuple[object, ...], list[_Candidate]] = defaultdict(list)
        for choices in space:
            bounds, working_bytes = arithmetic.bounds(choices), arithmetic.guessed_working_bytes(choices)
            layout = (*choices.mesh.values(), choices.microbatch, choices.precision, choices.capacity)
            self._candidates.append(_Candidate(choices, layout, bounds, bounds.step_s, working_bytes))
            self._by_layout[layout].append(self._candidates[-1])
        self._parts_s = np.array([arithmetic.guessed_parts_s(one.choices, one.bounds) for one in self._candidates])
        self._rows: dict[int, PlanRow] = {}  # by the candidate's index
        self._best_s = math.inf
        self._best: TrainingChoices | None = None

    def run(self, runner: TaskRunner, max_timed: int | None) -> None:
        """Results are taken in the order of asking, so that a search which is run again asks for the same."""
        running: deque[tuple[int, EstimateTask, Future[Outcome]]] = deque()
        most = min(max_timed or len(self._candidates), len(self._candidates))
        # One more than there are jobs, so that a core has work while the oldest is waited for.
        width = runner.jobs + 1 if max_timed else most
        while True:
            while len(running) < width and len(self._rows) + len(running) < most:
                index = len(running) + len(self._rows)
                if max_timed:
                    busy_layouts = [self._candidates[started].layout for started, _, _ in running]
                    chosen = self._next(busy_layouts, is_closing_in=index >= (1 - _CLOSING_IN) * most)
                    if chosen is None:
                        break
                    index = chosen
                self._candidates[index].is_started = True
                builder = ReferenceBuilder("training", self._model, self._candidates[index].choices)
                task = EstimateTask(builder, self._chip, self._study.options)
                running.append((index, task, runner.submit(task)))
            if not running:
                return
            best = f", best {seconds(self._best_s)}" if self._best_s < math.inf else ""
            progress(f"{self._devices} x {self._chip.name}: timed {len(self._rows)} of at most {most}{best}")
            index, task, future = running.popleft()
            self._learn(index, task, future.result())

    def _is_open(self, candidate: _Candidate) -> bool:
        return not candidate.is_started and candidate.least_s < self._best_s and self._may_fit(candidate.bounds)

    def _may_fit(self, bounds: StepBounds) -> bool:
        return bounds.memory_bytes <= self._capacity and bounds.host_bytes <= (self._chip.host_memory_bytes or math.inf)

    def _next(self, busy_layouts: Sequence[tuple[object, ...]], is_closing_in: bool) -> int | None:
        """The most promising that could still be the best. A layout that is being timed waits for those bounds."""
        candidates = self._candidates
        waiting = [index for index, candidate in enumerate(candidates) if self._is_open(candidate)]
        if waiting:
            waiting = [index for index in waiting if candidates[index].layout not in busy_layouts]
        elif len(self._rows) + len(busy_layouts) < FEWEST_TIMED:
            waiting = [index for index, candidate in enumerate(candidates) if not candidate.is_started]
        if not waiting:
            return None
        guessed_s = self._guessed_s()
        if not (self._rows or busy_layouts):
            # Most recipes are plain FSDP, and a guess at its memory must not keep that from being tried.
            return min(waiting, key=lambda index: (*candidates[index].first_rank, guessed_s[index]))
        if is_closing_in and (best := self._best):
            waiting = [index for index in waiting if are_neighbours(candidates[index].choices, best)] or waiting
        # By what the timed ones needed beyond their bounds, against what was guessed: in the same layout, or in any.
        misses = {
            candidates[index].layout: (row.peak_memory_bytes - candidates[index].bounds.memory_bytes)
            / candidates[index].working_bytes
            for index, row in self._rows.items()
            if not row.failure
        }
        usual_miss = statistics.median(misses.values()) if misses else 1.0

        started = Counter(kind for one in candidates if one.is_started for kind in kinds(one.choices))

        def promise(index: int) -> tuple[float, float]:
            candidate = candidates[index]
            memory = candidate.bounds.memory_bytes + candidate.working_bytes * misses.get(candidate.layout, usual_miss)
            host_share = candidate.bounds.host_bytes / (self._chip.host_memory_bytes or math.inf)
            overflow = max(memory / self._capacity - 1, host_share - 1, 0)
            repeats = 0 if is_closing_in else sum(started[kind] for kind in kinds(candidate.choices))
            penalty = 1 + _OVERFLOW_PENALTY * overflow + _REPEAT_PENALTY * repeats
            # Far past the capacity, only the nearest to fitting is of interest.
            return max(overflow, 0.1), max(guessed_s[index], candidate.least_s) * penalty

        return min(waiting, key=promise)

    def _guessed_s(self) -> Any:
        """Each candidate's time. The guess is taken to miss the policies of a layout as it missed its quickest."""
        guessed_s = self._parts_s @ self._guess_weights()
        timed = sorted(((row.step_time_s, index) for index, row in self._rows.items() if not row.failure), reverse=True)
        misses_s = {self._candidates[index].layout: time_s - guessed_s[index] for time_s, index in timed}
        return guessed_s + [misses_s.get(candidate.layout, 0.0) for candidate in self._candidates]

    def _guess_weights(self) -> Any:
        """Least squares on the timed steps' relative errors, drawn towards the usual weights."""
        usual = np.array(list(GUESS_WEIGHTS.values()))
        timed = [self._parts_s[index] / row.step_time_s for index, row in self._rows.items() if not row.failure]
        left = np.vstack([*timed, _GUESS_NOISE * np.eye(len(usual))])
        right = np.concatenate([np.ones(len(timed)), _GUESS_NOISE * usual])
        return np.maximum(np.linalg.lstsq(left, right)[0], 0)

    def _learn(self, index: int, task: EstimateTask, outcome: Outcome) -> None:
        timed = self._candidates[index]
        row = self._study.row(shown_choices(timed.choices), task, outcome, self._devices)
        self._rows[index] = row
        if row.failure:
            return
        # From the model's own FLOPs: the program's would count a pipeline's idle ticks and the experts' padding.
        peak = self._devices * self._chip.matmul_rate(DTYPES[timed.choices.precision])[0]
        mfu = flops_per_token(self._model, timed.choices.sequence) * timed.choices.tokens / row.step_time_s / peak
        notes = (*row.notes, *self._offloading_notes(timed.bounds, row))
        self._rows[index] = dataclasses.replace(row, mesh=timed.choices.mesh, model_mfu=mfu, notes=notes)
        if row.is_runnable and row.step_time_s < self._best_s:
            self._best_s, self._best = row.step_time_s, timed.choices
        if has_code(row.notes, "no-room-to-pipeline"):
            return  # a policy that keeps less may have that room, and so be faster
        kept, on_host = set(timed.choices.kept), offloaded(timed.choices)
        for other in self._by_layout[timed.layout]:
            if set(other.choices.kept) <= kept and offloaded(other.choices) >= on_host:
                # It recomputes or offloads more, and can gain only the traffic of the tensors that leave the device.
                recomputing_s = other.bounds.matmuls_s - timed.bounds.matmuls_s
                gain_s = max(timed.bounds.keeping_s - other.bounds.keeping_s - recomputing_s, 0)
                gain_s += other.bounds.offloading_gain_s - timed.bounds.offloading_gain_s
                other.least_s = max(other.least_s, row.step_time_s - gain_s)

    def _offloading_notes(self, bounds: StepBounds, row: PlanRow) -> list[Note]:
        if 2 * bounds.host_s < _HEAVY_OFFLOADING * row.step_time_s:
            return []
        sentence = (
            f"The step keeps {size(row.host_memory_bytes)} on the host for each device, and its time holds only if "
            f"every device has {si(self._chip.host_bandwidth, 'B/s')} to its host at once."
        )
        remedy = "Give your own host_bandwidth in a hardware file, or compare with --offload none,inputs."
        return [Note("heavy-offloading", sentence, remedy)]

    def result(self) -> SearchResult:
        untimed = []
        for candidate in self._candidates:
            if candidate.is_started:
                continue
            reason: Any = "not-reached" if self._is_open(candidate) else "too-slow"
            if not self._may_fit(candidate.bounds):
                reason = "too-large"
            where = shown_choices(candidate.choices), self._chip.name, self._devices
            untimed.append(UntimedCandidate(*where, reason, candidate.least_s, candidate.bounds.memory_bytes))
        notes = []
        if left := [one.least_step_time_s for one in untimed if one.reason == "not-reached"]:
            sentence = (
                f"On {self._devices:,} x {self._chip.name} the search stopped after the {len(self._rows):,} most "
                f"promising candidates. The bounds do not rule out {counted(len(left), 'other')}, though none of those "
                f"can take less than {seconds(min(left))}."
            )
            remedy = "Pin some choices, or raise --max-timed: what was timed is cached."
            notes.append(Note("search-stopped", sentence, remedy))
        return SearchResult(list(self._rows.values()), untimed, notes)


def _ways_to_fit(model: Architecture, nearest: PlanRow, pins: Mapping[str, object]) -> list[str]:
    ways = []
    if freed := [f"--{name}" for name in pins if name not in ("precision", "capacity")]:
        ways.append(f"leaving {', '.join(freed)} to the search")
    devices, room = nearest.devices or 1, SURE_SHARE * (nearest.memory_capacity_bytes or 0)
    # FSDP divides the weights, their gradients and the optimiser's state, and nothing else.
    state = (STATE_BYTES + 4) * parameters(model) * nearest.choices["data"] / devices
    rest = max(nearest.peak_memory_bytes - state, 0)
    if rest < room:
        factor = 2 ** max(math.ceil(math.log2(state / (room - rest))), 1)
        ways.append(f"about {factor * devices:,} devices, with {factor} times the FSDP")
    else:
        ways.append("more devices, to split each layer further, or a shorter --sequence")
    return ways
