"""The analysis of scores that were trained elsewhere, by the rules of a study as far as they apply."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from statistics import median
from typing import ClassVar

import numpy as np

from actbench.analysis.cells import Cell, ComparisonGroup, Selection, SplitName, StageRun, group_of
from actbench.analysis.comparisons import Comparison, pair, stops_of
from actbench.analysis.course import Completion
from actbench.analysis.decisions import Decision, Reason, Stop, cost_reasons, settle
from actbench.analysis.paired import corrected, welch
from actbench.analysis.results import Analysis
from actbench.config import DecisionSettings, Settings
from actbench.records import (
    Arm,
    Cost,
    DataSummary,
    Environment,
    Look,
    Manifest,
    RunRecord,
    Scores,
    Study,
    TestRecord,
    Trial,
    digest,
)

METRIC = "score"
_ELSEWHERE = Environment(device="", backend="", dtype="", packing="", threads=0, versions={})


@dataclass(frozen=True)
class ScoredRun:
    """One row of the table."""

    model: str
    rung: str | None
    activation: str
    seed: int
    score: float
    diverged: bool = False
    flops: float | None = None
    """Of the whole run."""
    steps: int = 1
    step_seconds: float | None = None


class _Comparison(Comparison):
    @property
    def supported(self) -> bool:
        return self.test.verdict == "better"


@dataclass(frozen=True, eq=False)
class ImportedAnalysis(Analysis):
    """Its rows stand where a study has those that decide: in the tuned stage and on the test split."""

    table: Mapping[str, Sequence[ScoredRun]]
    """Each arm's rows, by the key of its trial."""
    is_imported: ClassVar[bool] = True

    @cached_property
    def look(self) -> Look:
        return Look(test_fingerprint="", metric=METRIC, margin=0, alpha=self.alpha, arms=())

    @property
    def runs(self) -> tuple[StageRun, ...]:
        arms = self.study.manifest.arms
        return tuple(StageRun("tuned", arm, arm.swap, row.seed) for arm in arms for row in self.table[arm.swap.key])

    @cached_property
    def progress(self) -> Completion:
        return Completion({}, 0, len(self.runs), 0)

    @cached_property
    def environments(self) -> tuple[Environment, ...]:
        return ()

    @cached_property
    def groups(self) -> tuple[ComparisonGroup, ...]:
        places = self.study.manifest.places().values()
        return tuple(group_of(self.study, [self._cell(arm) for arm in arms]) for arms in places)

    def changes(self, group: ComparisonGroup) -> tuple[str, ...]:
        return ()

    def compared(self, group: ComparisonGroup, split: SplitName | None = None) -> tuple[Comparison, ...]:
        return tuple(found for decision in self.decisions_of(group) for found in decision.comparisons)

    def _decided(self, group: ComparisonGroup) -> Iterator[Decision]:
        """With interim counts, each candidate is decided among the others as they stood when it stopped."""
        counts = stops_of(self.study, group.cells[0])
        if len(counts) == 1:
            return self._decide(group)
        whole = {id(cell.arm): cell for cell in group.cells}

        def stop(decision: Decision) -> Stop | None:
            return "found" if len(decision.cell.seeds) == len(whole[id(decision.cell.arm)].seeds) else None

        def cells_at(count: int) -> list[Cell]:
            return [self._cell(cell.arm, count) for cell in group.cells]

        stopped = settle(self.study, counts, cells_at, self._decide, stop).decisions or ()
        return (replace(decision, cell=whole[id(decision.cell.arm)]) for decision in stopped)

    def wins(self, group: ComparisonGroup, cell: Cell) -> bool:
        own = [found for decision in self.decisions if decision.cell is cell for found in decision.comparisons]
        return bool(own) and all(found.supported for found in own)

    def _cell(self, arm: Arm, count: int | None = None) -> Cell:
        rows = self.table[arm.swap.key][:count]
        runs = {row.seed: self.study.runs[arm.swap.run_id(row.seed)] for row in rows}
        scores = {seed: self.study.tests["", run.id].scores for seed, run in runs.items()}
        diverged, cost = sum(row.diverged for row in rows), _cost(self.table[arm.swap.key])
        return Cell(arm, "tuned", arm.swap, Selection(), tuple(runs), runs, {"val": {}, "test": scores}, diverged, cost)

    def _decide(self, group: ComparisonGroup) -> Iterator[Decision]:
        family = [self._pair(ours, theirs) for ours, theirs in product(group.candidates, group.baselines)]
        tests = corrected([found.test for found in family], stops_of(self.study, group.cells[0]))
        family = [replace(found, test=test) for found, test in zip(family, tests, strict=True)]
        for cell in group.candidates:
            own = tuple(found for found in family if found.candidate is cell)
            costs = [reason for baseline in group.baselines for reason in cost_reasons(self.study, cell, baseline)]
            failures = [reason for found in own for reason in _failures(found)]
            failures += [reason for reason in costs if reason.kind == "time"]
            doubts = tuple(reason for reason in costs if reason.kind != "time")
            obstacles, flags = ((), doubts) if failures else (doubts, ())
            if len(group.baselines) < len(self.study.manifest.settings.baselines):
                obstacles += (Reason("baseline missing"),)
            yield Decision(cell, "test", "imported", own, obstacles, tuple(failures), flags)

    def _pair(self, candidate: Cell, baseline: Cell) -> Comparison:
        """Pair by seed, unless that would leave no interval where the arms' own seeds give one."""
        found = pair(self.study, candidate, baseline, "test")
        if found.test.pairs >= min(2, len(candidate.seeds), len(baseline.seeds)):
            return _Comparison(**vars(found))
        sign, decision = self.metric_definition.sign, self.study.manifest.settings.decision
        ours, theirs = (sign * np.array(list(cell.values("test", METRIC).values())) for cell in (candidate, baseline))
        test = welch(ours, theirs, decision.margin_at(float(theirs.mean())), self.alpha)
        return _Comparison(candidate, baseline, "test", {}, test)


def _failures(comparison: Comparison) -> Iterator[Reason]:
    """Arms may have different numbers of seeds, so divergence is compared by its share."""
    ours, theirs = comparison.candidate, comparison.baseline
    if comparison.test.verdict != "better":
        yield Reason("verdict", theirs, comparison)
    if ours.diverged * len(theirs.seeds) > theirs.diverged * len(ours.seeds):
        yield Reason("diverges", theirs, comparison, ours.diverged, theirs.diverged)


def _cost(rows: Sequence[ScoredRun]) -> Cost | None:
    """A time that is the same in every row is one measurement, and has no interval."""
    seconds = [row.step_seconds for row in sorted(rows, key=lambda row: row.seed) if row.step_seconds]
    if not seconds:
        return None
    rounds = tuple(seconds) if len(set(seconds)) > 1 else ()
    return Cost(
        step_seconds=median(seconds), step_seconds_low=min(seconds), step_seconds_high=max(seconds), rounds=rounds
    )


def analyse(
    rows: Sequence[ScoredRun],
    source: str,
    baselines: Sequence[str],
    decision: DecisionSettings,
    higher_is_better: bool,
    warnings: Sequence[str] = (),
) -> ImportedAnalysis:
    """The rows are in the order of their rungs, and hold each arm and seed once. The last interim count is the cap."""
    models = list(dict.fromkeys(row.model for row in rows))
    table: dict[str, list[ScoredRun]] = {}
    for row in rows:
        table.setdefault(digest([row.model, row.rung, row.activation]), []).append(row)
    arms, runs, tests = [], {}, {}
    for key, own in table.items():
        first, trial = own[0], Trial(key=key, learning_rate=0)
        flops = median(row.flops or 0 for row in own)
        arms.append(
            Arm(
                model=first.model,
                rung=first.rung,
                activation=first.activation,
                model_index=models.index(first.model),
                model_key=digest(first.model),
                activation_key=digest(first.activation),
                cost_key=key,
                baseline=first.activation in baselines,
                width=None,
                params=0,
                flops=0,
                run_flops=flops or None,
                mismatch=0,
                steps=first.steps,
                init="",
                swap=trial,
                seed_counts=decision.settle_at or (len(own),),
            )
        )
        for row in own:
            name, scores = trial.run_id(row.seed), Scores(metrics={METRIC: row.score}, n=1)
            runs[name] = RunRecord(
                id=name,
                status="diverged" if row.diverged else "done",
                seed=row.seed,
                learning_rate=0,
                environment=_ELSEWHERE,
            )
            tests["", name] = TestRecord(scores=scores, diverged=row.diverged)
    seeds = range(100, 100 + max(decision.settle_at, default=1))  # They only bound the counts: each arm has its own.
    settings = Settings.model_validate({"models": models, "baselines": baselines, "decision": decision, "seeds": seeds})
    data = DataSummary(
        source=source,
        task="imported",
        metrics=(METRIC,),
        own_metrics={METRIC: higher_is_better},
        n_train=0,
        n_val=0,
        n_test=0,
        fingerprint="",
        test_fingerprint="",
        constant_val=None,
    )
    manifest = Manifest(settings=settings, data=data, arms=tuple(arms), warnings=tuple(warnings))
    return ImportedAnalysis(Study(manifest, runs, tests=tests), table)
