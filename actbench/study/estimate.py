"""Estimates the wall time that is left of a study on this machine, from a few timed steps of its programs.

There are three parts. `work_left` bounds the runs that each arm still needs. `Estimator` times as many programs as is
cheap, and gives the others a pace in proportion to their FLOPs. `Estimator.seconds` then adds up any amount of work.

Arms are timed for about two seconds, or for 1% of a long study up to 30 seconds, with as many runs side by side as the
study will have. A model whose step would take over a second, or that may not fit, is never run: its time follows from
its FLOPs. Rates that a repair adds beyond `tune.extend` are not counted.
"""

import contextlib
import math
import operator
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

from actbench import activity
from actbench.analysis.extents import extents
from actbench.analysis.scores import grouped
from actbench.records import Arm, Manifest
from actbench.records.study import RungCost, TimeEstimate
from actbench.runtime import fixed_settings
from actbench.store import StudyFolder
from actbench.study.arms import PlannedArm
from actbench.study.backlog import Backlog
from actbench.study.plan import Plan
from actbench.study.profiling import is_profiled
from actbench.training import cost, loop, pace, packing, probes
from actbench.training.evaluation import evaluation_batch_size, scored_examples, statistics_examples, validated_examples
from actbench.training.pace import Pace
from actbench.training.program import Program
from actbench.training.programs import Programs
from actbench.training.workload import Job

_TIMING_SHARE, _TIMING_SECONDS = 0.01, (2.0, 30.0)
"""A further program is timed while timing has taken under this share of the least time, kept within these seconds."""
_FURTHEST_SCALING = 16
"""A timed pace is scaled up by at most this factor. A far smaller model's step is mostly overhead, and tells little."""

# These were measured on an AMD EPYC, with scripts/benchmarks/estimates.py. They matter only where runs are short.
_SECONDS_PER_VALIDATION = 0.0004
"""Python's part of one validation and of the chunk of steps before it."""
_SECONDS_PER_RECORD = 0.003
"""Writing a run's record or its test scores, and reading them for each decision."""
_SECONDS_TO_REPORT = 1.0
_USUAL_STARTUP_SECONDS = 5.0
"""A longer start may have filled the cache, as tokenising does, so that the next command does not repeat it."""
_COMPILING_WITH_PROBES = 1.3
"""The time to compile an arm's programs with its probes, over that without them."""
_MOST_COMPILING_AT_ONCE = 4
"""One arm's compilations keep two cores busy. Tracing holds Python's lock, so more cores soon stop helping."""


@dataclass(frozen=True)
class ArmWork:
    """The work that one arm needs."""

    runs: int = 0
    reported: int = 0
    """How many of the runs are probed."""
    tested: int = 0
    """The number of runs to score on the test split."""
    rounds: int = 0
    """How many times in turn the driver hands out runs, and waits for all of them before it knows the next."""
    saved_packs: float = 0.0
    """The training that checkpoints hold, in units of a whole pack's."""
    stops_soonest: bool = False
    """Whether each run is taken to end at the first step at which `train.patience` could stop it."""

    def __add__(self, other: "ArmWork") -> "ArmWork":
        return ArmWork(*map(operator.add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Work:
    """The work that a study needs."""

    arms: Sequence[ArmWork]
    """The work that each arm needs, in the manifest's order."""
    profile_series: int = 0
    """How many series of rounds the profile takes."""


class Bounds(NamedTuple):
    least: Work
    most_without_test: Work
    most: Work


def work_left(plan: Plan, folder: StudyFolder, left: Backlog) -> Bounds:
    """Bound the work that the folder lacks."""
    manifest, state = plan.manifest, left.state
    known, due = (grouped(runs, lambda run: id(run.arm)) for runs in (state.runs, left.due))
    has_looked = state.shown_look is not None and not state.progress.untested
    arms = []
    for arm in manifest.arms:
        own, lacking = known.get(id(arm), []), {run.id for run in due.get(id(arm), [])}
        least, untested, look = _new_work(manifest, arm)
        if state.tunings[arm.group_key].finished and arm.timing != "pending":
            least = untested = replace(least, runs=len(lacking))
        else:
            held = len({run.id for run in own} - lacking)
            least, untested = (replace(each, runs=max(len(lacking), each.runs - held)) for each in (least, untested))
        # A look that was interrupted has added seeds already.
        added = max(0, len({run.seed for run in own if run.stage != "tune"}) - manifest.seed_counts(arm)[0])
        most = untested if has_looked else untested + replace(look, runs=max(0, look.runs - added))
        saved = _saved_steps(folder, lacking) / arm.steps
        arms.append([replace(each, saved_packs=saved) for each in (least, untested, most)])
    return _bounds(manifest, arms, manifest.settings.profile.enabled and not is_profiled(plan, folder))


def whole_work(manifest: Manifest) -> Bounds:
    """Bound the work of the study in a new folder."""
    arms = [(least, most, most + look) for least, most, look in (_new_work(manifest, arm) for arm in manifest.arms)]
    return _bounds(manifest, arms, manifest.settings.profile.enabled)


def _bounds(manifest: Manifest, arms: Sequence[Sequence[ArmWork]], profiles: bool) -> Bounds:
    longest = cost.MOST_SERIES if manifest.settings.decision.max_time_ratio else 1
    arms = [(replace(least, stops_soonest=True), *others) for least, *others in arms]
    bounds = zip(zip(*arms, strict=True), (1, longest, longest), strict=True)
    return Bounds(*(Work(each, profiles * series) for each, series in bounds))


def _new_work(manifest: Manifest, arm: Arm) -> tuple[ArmWork, ArmWork, ArmWork]:
    """Return an arm's least and most work in a new folder, and then the most that the test look adds to it."""
    tune, counts = manifest.settings.tune, manifest.seed_counts(arm)
    least, most = extents(manifest, [arm], test=False)
    further = extents(manifest, [arm])[1].runs - most.runs
    reported = counts[0] * (2 if arm.trials else 1)
    # Each end of the grid may grow alone, and each count of tuning seeds is followed by its winner's runs.
    rounds = 2 * (tune.extend + len(tune.seed_counts)) if arm.trials else 1
    seeds = min(further, counts[-1] - counts[0])  # The other further runs are a repair's tuning.
    tested = reported + seeds if manifest.data.test_fingerprint else 0
    return (
        ArmWork(least.runs, counts[0], rounds=1),
        ArmWork(most.runs, reported, rounds=rounds),
        ArmWork(further, seeds, tested, rounds=len(counts) - 1),
    )


def _saved_steps(folder: StudyFolder, run_ids: set[str]) -> int:
    """Return the steps that the latest checkpoints of these runs' packs hold together."""
    saved = (name.partition("/") for name in folder.saved_steps(run_ids)) if run_ids else ()
    return sum(max(int(step) for _, _, step in pack) for pack in grouped(saved, lambda parts: parts[0]).values())


@dataclass(eq=False)
class Subject:
    """An arm, with the program of its swap stage, which stands for all its runs."""

    arm: Arm
    program: Program
    job: Job
    programs: int
    """The number of programs that the arm's trials compile."""
    test_examples: int
    side_by_side: int = 1
    """The number of packs that have a core, or a share of the device, at the same time."""
    timed: Pace | None = None
    peak_bytes: int | None = None
    """The memory of one run, if that is known without compiling the program."""


class Estimator:
    """Turns an amount of work into seconds on the plan's target.

    Args:
        plan: The study's plan.
        programs: The study's programs. Training compiles none again that was timed here.

    Attributes:
        subjects: The plan's arms in order. `time_programs` gives them their paces, unless a forecast does.
    """

    def __init__(self, plan: Plan, programs: Programs) -> None:
        self._manifest, self._target = plan.manifest, plan.target
        self.subjects = [_subject(arm, programs) for arm in plan.arms]
        settings = plan.manifest.settings
        for rung in grouped(self.subjects, lambda subject: subject.arm.rung).values():
            packed = [(each.program.workload, (each.program.stack_size, each.program.devices)) for each in rung]
            packs = sum(math.ceil(settings.runs_per_arm / each.program.lanes) for each in rung)
            cores = plan.target.cores if plan.target.is_cpu else packs
            for subject in rung:
                subject.side_by_side = min(packing.workers(packed, settings.execution, plan.target), packs, cores)

    @fixed_settings()
    def time_programs(self, bounds: Bounds) -> None:
        """Time the first arm of each comparison group, and then the other arms, the dearest first, while that is cheap.

        The first arm on each rung of a ladder is always timed if it can be, since the plan shows each rung's cost.
        """
        began, firsts = time.perf_counter(), self._firsts()
        is_busy = {
            subject: bool(work.runs or work.tested or bounds.most.profile_series)
            for subject, work in zip(self.subjects, bounds.most.arms, strict=True)
        }
        for subject in sorted(is_busy, key=lambda s: (s not in firsts, -pace.effort(s.program) * s.arm.steps)):
            if not (subject.arm.rung and subject in firsts):
                if not is_busy[subject]:
                    continue
                if any(other.timed for other in self.subjects):
                    allowed = _TIMING_SHARE * self.seconds(bounds.least)
                    if time.perf_counter() - began > min(max(allowed, _TIMING_SECONDS[0]), _TIMING_SECONDS[1]):
                        return
            # An estimate must not stop a study. Training meets the same error, and reports it.
            with contextlib.suppress(Exception), activity.doing("timing a few steps"):
                if pace.can_time(subject.program):
                    subject.timed = pace.measure(subject.program, subject.job, subject.side_by_side)

    @fixed_settings()
    def estimate(self, bounds: Bounds, startup: float = 0.0) -> TimeEstimate:
        """Return the time of the least and the most work. `startup` is the time to import JAX and to plan."""
        least = self.seconds(bounds.least) + min(startup, _USUAL_STARTUP_SECONDS)
        untested, most = (self.seconds(work, afresh=True) + startup for work in bounds[1:])
        untimed = (
            subject.arm.setting
            for subject, work in zip(self.subjects, bounds.most.arms, strict=True)
            if work.runs and not self._nearest_timed(subject)
        )
        return TimeEstimate(
            least_seconds=least,
            most_seconds_without_test=untested,
            most_seconds=most,
            device=self._target.name,
            cores=self._target.cores if self._target.is_cpu else None,
            untimed=tuple(dict.fromkeys(untimed)),
        )

    @fixed_settings()
    def rungs(self) -> tuple[RungCost, ...]:
        """Return the cost of each rung of a ladder. It compiles the step of a rung that was too large to time."""
        return tuple(self._rung_cost(subject) for subject in self._firsts() if subject.arm.rung)

    def seconds(self, work: Work, afresh: bool = False) -> float:
        """Return the wall seconds of this work. With `afresh`, the cache is taken to have no compiled program."""
        return sum(self.parts(work, afresh).values())

    def parts(self, work: Work, afresh: bool = False) -> dict[str, float]:
        """Return the same seconds by what they are spent on."""
        pending = [subject for subject in self.subjects if subject.arm.timing == "pending"]
        measuring = self._measuring(self.subjects, work.profile_series) + self._measuring(pending, cost.MOST_SERIES)
        of_arms = self._of_arms(work.arms, afresh, bool(work.profile_series))
        return {**of_arms, "profile": measuring, "report": _SECONDS_TO_REPORT}

    def _of_arms(self, arms: Sequence[ArmWork], afresh: bool, profiles: bool = False) -> dict[str, float]:
        """Return the seconds to compile, train and test. A ladder's rungs train one after the other."""
        pairs = list(zip(self.subjects, arms, strict=True))
        parts: dict[str, float] = defaultdict(float)
        for rung in grouped(pairs, lambda pair: pair[0].arm.rung).values():
            for name, seconds in self._training(rung).items():
                parts[name] += seconds
        compiling = []
        for subject, work in pairs:
            each, packs = self._pace(subject), math.ceil(work.tested / subject.program.lanes)
            parts["test"] += packs * subject.test_examples * each.example + work.tested * _SECONDS_PER_RECORD
            programs = subject.programs if work.runs else int(bool(work.tested or profiles))
            # Matched time changes an arm's steps, which are a constant of its program.
            programs += bool(work.runs) and subject.arm.timing == "pending"
            compiling += [each.compiling_afresh if afresh else each.compiling] * programs
        at_once = min(max(1, self._target.cores // 2), _MOST_COMPILING_AT_ONCE)
        with_probes = _COMPILING_WITH_PROBES if self._manifest.settings.probes.enabled else 1
        return {**parts, "compiling": with_probes * max([sum(compiling) / at_once, *compiling])}

    def _training(self, together: Sequence[tuple[Subject, ArmWork]]) -> dict[str, float]:
        """Return the seconds to train arms that share the machine."""
        parts: dict[str, float] = defaultdict(float)
        in_python = longest = 0.0
        for subject, work in together:
            lanes, rounds = subject.program.lanes, min(work.rounds, work.runs)
            packs = max(math.ceil(work.runs / lanes), rounds)  # A stack is padded, so each round takes a whole one.
            of_pack, validations = self._of_pack(subject, work.stops_soonest)
            for name, seconds in of_pack.items():
                parts[name] += max(0, packs - work.saved_packs) * seconds
            parts["probes"] += min(packs, math.ceil(work.reported / lanes)) * self._probing(subject)
            host = packs * validations * _SECONDS_PER_VALIDATION + work.runs * _SECONDS_PER_RECORD
            parts["records"] += host / subject.side_by_side
            in_python += host
            longest = max(longest, (rounds - work.saved_packs) * subject.side_by_side * sum(of_pack.values()))
        # More cores help neither Python's part nor a round that has too few runs for them.
        return {**parts, "idle": max(0.0, max(in_python, longest) - sum(parts.values()))}

    def _measuring(self, subjects: Sequence[Subject], series: int) -> float:
        """Return the seconds to time these arms, each alone, as the profile does."""
        seconds = 0.0
        for subject in {subject.arm.cost_key: subject for subject in subjects if series}.values():
            each, batch = self._pace(subject), subject.program.workload.train.batch_size
            start, step, forward = (
                subject.side_by_side * part for part in (each.start, each.step, each.example * batch)
            )
            seconds += cost.measuring_seconds(self._target, start, step, forward, series)
        return seconds

    def _of_pack(self, subject: Subject, stops_soonest: bool = False) -> tuple[dict[str, float], int]:
        """Return the seconds for which one pack takes up the machine, and the number of its validations."""
        workload, each = subject.program.workload, self._pace(subject)
        train, steps = workload.train, float(subject.arm.steps)
        if subject.arm.timing == "pending":
            first = self._manifest.baselines(self._manifest.groups()[subject.arm.group_key])[0]
            steps *= self._pace(next(other for other in self.subjects if other.arm is first)).step / each.step
        validations = 1 + math.ceil(train.steps / train.eval_interval)
        if stops_soonest and train.patience:
            validations = min(validations, train.patience + 2)
            steps = min(steps, (train.patience + 1) * train.eval_interval)
        size = evaluation_batch_size(workload)
        # Each pass is padded to whole batches. The sample of training examples is scored first and last.
        passes = (
            (validations, validated_examples(workload)),
            (1, scored_examples(workload)),
            (2, len(workload.data.sample)),
        )
        examples = sum(count * math.ceil(rows / size) * size for count, rows in passes)
        examples += (validations + 1) * statistics_examples(workload)
        return {"training": each.start + steps * each.step, "evaluation": examples * each.example}, validations

    def _probing(self, subject: Subject) -> float:
        if not self._manifest.settings.probes.enabled:
            return 0.0
        workload, each = subject.program.workload, self._pace(subject)
        most = probes.MOST_WINDOWS if workload.data.task.name == "language" else probes.MOST_EXAMPLES
        # The first and last weights get a backward pass, and the selected ones several forward passes.
        backward = 2 * len(workload.data.sample) / workload.train.batch_size * each.step
        examples = min(most, validated_examples(workload))
        over_training = loop.MOST_PEAKS * min(examples, evaluation_batch_size(workload))
        return each.start + backward + ((4 + len(probes.LEVELS)) * examples + over_training) * each.example

    def _pace(self, subject: Subject) -> Pace:
        if nearest := self._nearest_timed(subject):
            assert nearest.timed
            return nearest.timed.scaled(nearest.program, subject.program)
        known = next((other.timed for other in self.subjects if other.timed), Pace(0, 0))
        by_flops = pace.by_flops(subject.program)
        return replace(by_flops, compiling=known.compiling, compiling_afresh=known.compiling_afresh)

    def _nearest_timed(self, subject: Subject) -> Subject | None:
        """Return the timed arm that tells the most about this one: itself, one of its group, or one of its size."""

        def factor(other: Subject) -> float:
            return pace.effort(subject.program) / pace.effort(other.program)

        def distance(other: Subject) -> tuple[bool, bool, float]:
            return other is not subject, other.arm.group_key != subject.arm.group_key, abs(math.log(factor(other)))

        timed = (other for other in self.subjects if other.timed and factor(other) <= _FURTHEST_SCALING)
        return min(timed, key=distance, default=None)

    def _firsts(self) -> list[Subject]:
        return [group[0] for group in grouped(self.subjects, lambda subject: subject.arm.group_key).values()]

    def _rung_cost(self, first: Subject) -> RungCost:
        key, program = first.arm.group_key, first.program
        idle = (ArmWork(),) * 3
        works = [_new_work(self._manifest, arm) if arm.group_key == key else idle for arm in self._manifest.arms]
        least = sum(self._of_arms([least for least, _, _ in works], afresh=False).values())
        most = sum(self._of_arms([most + look for _, most, look in works], afresh=True).values())
        if (peak := first.peak_bytes) is None:
            # Only the compiler knows what remat and fusion save. Compiling allocates none of the model's arrays.
            with contextlib.suppress(Exception), activity.doing(f"compiling rung {first.arm.rung}"):
                reserved = cost.step_bytes(program, first.job)
                peak = reserved and reserved // max(1, program.lanes // program.devices)
        measured = bool(first.timed) and self._target.card is None
        return RungCost(group_key=key, least_seconds=least, most_seconds=most, peak_bytes=peak, measured=measured)


def _subject(arm: PlannedArm, programs: Programs) -> Subject:
    workload, job = arm.job(arm.record.swap, 0)
    workloads = {workload, *(arm.job(trial, 0)[0] for trial in arm.record.trials if not trial.spare)}
    return Subject(arm.record, programs.of(workload), job, len(workloads), len(arm.dataset.test or ()))


def time_left(
    plan: Plan, folder: StudyFolder, left: Backlog, programs: Programs, startup: float = 0.0, by_rung: bool = False
) -> TimeEstimate:
    """Time a few steps, and estimate the rest of the study. Nothing is written into the folder."""
    bounds, estimator = work_left(plan, folder, left), Estimator(plan, programs)
    estimator.time_programs(bounds)
    found = estimator.estimate(bounds, startup)
    return found.model_copy(update={"rungs": estimator.rungs()}) if by_rung else found
