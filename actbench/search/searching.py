"""Runs a search by successive halving, from the first proposals to the finalists.

The search needs no checkpoint of its own. Its proposals are determined by the seed and by the scores of earlier runs,
so after an interruption it replays them from the runs in the folder, and trains only those that are missing.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.monitoring

from actbench.analysis.edges import comparable
from actbench.config import Config, Settings
from actbench.config.defaults import departures
from actbench.config.settings import TuneSettings
from actbench.data import Dataset
from actbench.errors import ActbenchError, InputError, concerning
from actbench.executors import machines_for
from actbench.formulas.grammar import Grammar
from actbench.lab import check
from actbench.models import resolve_model
from actbench.records import digest
from actbench.records.search import Finalist, Rung, ScoredCandidate, Search, StrategyResult
from actbench.resolve import resolve
from actbench.search.confirm import confirming_config
from actbench.search.proposing import Proposal, Proposer, Screen
from actbench.store import StudyFolder
from actbench.store.search import SearchFolder
from actbench.study.arms import in_steps, stretched
from actbench.study.backlog import backlog
from actbench.study.facts import with_data, with_defaults
from actbench.study.plan import Plan
from actbench.study.progress import Progress
from actbench.study.proposals import grammar_of, plan_proposals, with_candidates
from actbench.study.stages import switch_to, train_backlog
from actbench.study.suitability import check_kind, with_own_gates
from actbench.study.sweep import resolve_candidates
from actbench.target import Target
from actbench.translation import Imports

_EVALUATIONS = 4
"""Validation evaluations per run. A study's default of twenty would take longer than a short run's training."""
_STACKED = 10
"""The most seeds that a rung's plan lists. It trains none of them, but their number sets the size of its stacks."""


def schedule(settings: Settings) -> list[Rung]:
    """Return the rungs with the most candidates whose runs fit one strategy's share of `search.runs`.

    The last rung trains for `train.steps` on all of `search.seeds`. Earlier ones are shorter and use the first seed.
    """
    search = settings.search
    share = search.runs // len(search.strategies)

    def starting_with(size: int) -> list[Rung]:
        return [
            Rung(
                steps=math.ceil(settings.train.steps / search.reduction ** (search.rungs - 1 - index)),
                seeds=search.seeds if index == search.rungs - 1 else search.seeds[:1],
                size=math.ceil(size / search.reduction**index),
            )
            for index in range(search.rungs)
        ]

    def cost(size: int) -> int:
        return sum(rung.size * len(rung.seeds) for rung in starting_with(size))

    if cost(1) > share:
        least = cost(1) * len(search.strategies)
        raise InputError(f"search.runs is {search.runs}, and these rungs, seeds and strategies need at least {least}")
    return starting_with(next(size for size in range(share, 0, -1) if cost(size) <= share))


def plan_rung(config: Config, rung: Rung, folder: StudyFolder) -> Plan:
    """Plan a rung's training on the first model. `with_candidates` adds the candidates later."""
    settings, revision = config.settings, config.settings.tune.revision
    train = stretched(settings.train, rung.steps).model_copy(update={"eval_every": -(-rung.steps // _EVALUATIONS)})
    changes = {
        "models": settings.models[:1],
        "ablations": {},
        "ladder": {},
        "train": train,
        "tune": TuneSettings.model_validate({"learning_rates": (), "seeds": rung.seeds, "revision": revision}),
        "seeds": settings.seeds[:_STACKED],
        "decision": settings.decision.model_copy(update={"settle_at": ()}),
        "probes": settings.probes.model_copy(update={"enabled": False}),
    }
    return plan_proposals(replace(config, script=None).fixed(**changes), folder)


_COMPILING = ("/jax/core/compile/jaxpr_to_mlir_module_duration", "/jax/core/compile/backend_compile_duration")


class Score(NamedTuple):
    """A candidate's result at one rung.

    Tuples sort best first: by diverged runs, then the metric, then the loss. `shortfall` is the mean metric, signed so
    that lower is better.
    """

    diverged: int
    shortfall: float
    loss: float
    mean: float


class Trainer:
    def __init__(self, folder: SearchFolder, grammar: Grammar, first: Plan, executor: str, progress: Progress) -> None:
        self._folder, self._grammar, self._progress = folder, grammar, progress
        self._machines = machines_for(executor, first, folder.rungs, progress)
        self.spent = folder.spent()
        self._compile_seconds: list[float] = []
        self._counted_to = time.monotonic()

    @contextlib.contextmanager
    def working(self, since: float) -> Iterator[None]:
        """A context for training, which tracks the time spent from `since` and saves it even after an interruption.

        The caller must hold the folder's lock.
        """

        def note(event: str, duration_secs: float, **_: Any) -> None:
            self._compile_seconds += [duration_secs] * (event in _COMPILING)

        self.spent, self._counted_to = self._folder.spent(), since
        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            with self._machines.working():
                yield
        finally:
            jax.monitoring.unregister_event_duration_listener(note)
            self.count()

    def count(self, **changes: Any) -> None:
        """Add the time since the last call to the record of the search's cost, apply `changes`, and save it."""
        now, compiled, self._compile_seconds = time.monotonic(), self._compile_seconds, []
        changes["seconds"] = self.spent.seconds + now - self._counted_to
        changes["compile_seconds"] = self.spent.compile_seconds + sum(compiled)
        self.spent, self._counted_to = self.spent.model_copy(update=changes), now
        self._folder.write_spent(self.spent)

    def scores(self, rung: Plan, functions: Sequence[Proposal], still_to_do: tuple[int, int]) -> dict[Proposal, Score]:
        """Score the candidates at this rung, training any runs that the folder lacks.

        `still_to_do` is the number of runs and of steps left in the whole search, for the progress display.
        """
        plan = with_candidates(rung, [self._grammar.knobs(function.genes) for function in functions])
        manifest, folder = plan.manifest, self._folder.rungs
        (arm,), seeds, revision = manifest.arms, manifest.settings.tune.seeds, manifest.settings.tune.revision
        ids = [[trial.run_id(seed) for seed in seeds] for trial in arm.trials]
        # The cost is saved before training, so that an interrupted batch is counted too.
        self.count(
            formulas=tuple(dict.fromkeys([*self.spent.formulas, *(function.formula for function in functions)])),
            steps=self.spent.steps | {run_id: arm.steps for own in ids for run_id in own},
            seeds=tuple(sorted({*self.spent.seeds, *seeds})),
        )
        if backlog(folder, manifest).due:
            switch_to(plan, folder, self._machines)
            self._progress.expect(*still_to_do)
            train_backlog(self._machines, plan, folder, Progress())  # The search announces its own stages and totals.
        runs = folder.read(manifest).runs
        found = {}
        for function, own in zip(functions, ids, strict=True):
            records = [runs[run_id] for run_id in own]
            mean, loss = (
                comparable(math.fsum(run.val.metrics[name] for run in records if run.val) / len(own), revision)
                for name in (manifest.metric, "loss")
            )
            diverged = sum(record.status == "diverged" for record in records)
            found[function] = Score(diverged, -manifest.metric_definition.sign * mean, loss, mean)
        return found


REVISION = 1
"""Increase this when a code change makes the same config propose or promote different candidates."""


def search(config: Config, folder: SearchFolder, progress: Progress, executor: str = "local") -> Search:
    """Run or resume the search, and write the config of the study that tests its finalists."""
    started = time.monotonic()
    folder.check_usable()
    config, dataset = with_data(with_defaults(config, folder.rungs), Target.local())
    halving = _Halving(config, dataset, folder, progress, executor)
    with folder.rungs.lock():
        found = folder.result()
        if found and found.key == halving.key and folder.config.exists():
            return found
        with halving.trainer.working(started):
            finalists = halving.run()
        folder.rungs.discard_finished_checkpoints()
        found = halving.record(finalists)
        folder.write_result(found, confirming_config(config, halving.baselines, found, folder.path))
    return found


class _Halving:
    """One pass of successive halving. The constructor validates the config, and writes nothing."""

    def __init__(
        self, config: Config, dataset: Dataset, folder: SearchFolder, progress: Progress, executor: str
    ) -> None:
        self._progress = progress
        settings = config.settings
        self._settings = own = settings.search
        for key, seeds in (("seeds", settings.seeds), ("tune.seeds", settings.tune.seeds)):
            if shared := sorted(set(seeds) & {*own.seeds, *folder.spent().seeds}):
                raise InputError(
                    f"{key} and search.seeds overlap in {shared[:5]}. Finalists are judged on fresh seeds."
                )
        grammar = grammar_of(own)
        candidates = resolve_candidates(settings, Imports(config.root, config.imports))
        with concerning(f"models: {settings.models[0]}"):
            model = resolve_model(settings.models[0], None, config.root, config.defaults, dataset.training.task.name)
            check_kind(model, dataset)
            stepped = config.fixed(train=in_steps(settings.train, model, dataset.for_context(model.context).training))
        self.baselines = [each for each in with_own_gates(candidates, [model], settings)[0] if each.baseline]
        self._rungs = schedule(stepped.settings)
        self._plans = [plan_rung(stepped, rung, folder.rungs) for rung in self._rungs]
        written = {
            k: v for k, v in departures(settings.dotted()).items() if not k.startswith(("cluster.", "execution."))
        }
        self.key = digest([REVISION, written, [plan.arms[0].record.swap.key for plan in self._plans]])
        screen = Screen(grammar, filter(None, (baseline.assignment.sole for baseline in self.baselines)))
        self._proposers = [Proposer(strategy, own, grammar.choices, screen.judge) for strategy in own.strategies]
        self.trainer = Trainer(folder, grammar, self._plans[0], executor, progress)
        self._scores: list[dict[Proposal, Score]] = [{} for _ in self._rungs]
        self._reached: list[list[list[Proposal]]] = []
        """The candidates that reached each rung, indexed by rung and then by strategy, and sorted best first."""
        self._warnings = list(self._plans[0].manifest.warnings)
        if len(settings.models) > 1:
            self._warnings.append(f"The search trains {settings.models[0]} only. The confirming study has every model.")

    def run(self) -> list[Finalist]:
        for warning in self._warnings:
            self._progress.warn(warning)
        candidates = self._propose()
        for index, scores in enumerate(self._scores):
            if index:
                self._announce(index)
                candidates = [ranked[: self._rungs[index].size] for ranked in self._reached[-1]]
                self._train(index, candidates)
            self._reached.append([sorted(own, key=scores.__getitem__) for own in candidates])
        self._progress.stage("checking the finalists")
        if finalists := list(itertools.islice(self._finalists(), self._settings.finalists)):
            return finalists
        raise ActbenchError(
            "the search has no finalist: every candidate was screened out, diverged or failed the checker. "
            "Lower train.learning_rate, or widen search.unary and search.binary."
        )

    def _announce(self, index: int) -> None:
        rung = self._rungs[index]
        self._progress.stage(f"rung {index + 1} of {len(self._rungs)}: {rung.steps:,} steps")

    def _propose(self) -> list[list[Proposal]]:
        """Propose and train the first rung in batches, since evolution needs one batch's scores to propose the next."""
        self._announce(0)
        size, rank = self._rungs[0].size, self._scores[0].__getitem__
        while True:
            started, spent = time.monotonic(), self.trainer.spent
            batches = [proposer.next_batch(size - len(proposer.members), rank) for proposer in self._proposers]
            proposed = max(sum(proposer.proposed for proposer in self._proposers), spent.proposed.get(self._stream, 0))
            self.trainer.count(
                screening_seconds=spent.screening_seconds + time.monotonic() - started,
                proposed=spent.proposed | {self._stream: proposed},
            )
            if not any(batches):
                break
            self._train(0, batches)
        self._warnings += [
            f"The grammar gave {proposer.strategy} only {len(proposer.members)} of the {size} candidates planned."
            for proposer in self._proposers
            if proposer.exhausted
        ]
        return [list(proposer.members) for proposer in self._proposers]

    @property
    def _stream(self) -> str:
        """A key for the sequence of proposals, so that replayed ones are not counted twice.

        It leaves out `search.runs`, because a larger budget continues the same sequence.
        """
        proposing = self._settings.model_dump(mode="json", exclude={"runs", "finalists"})
        return digest([proposing, self._plans[0].arms[0].record.swap.key])

    def _train(self, index: int, candidates: list[list[Proposal]]) -> None:
        scores = self._scores[index]
        if functions := [one for one in dict.fromkeys(itertools.chain(*candidates)) if one not in scores]:
            left = [
                ((rung.size * len(self._proposers) - len(done)) * len(rung.seeds), rung.steps)
                for rung, done in zip(self._rungs[index:], self._scores[index:], strict=True)
            ]
            still_to_do = sum(runs for runs, _ in left), sum(runs * steps for runs, steps in left)
            scores |= self.trainer.scores(self._plans[index], functions, still_to_do)

    def _candidate(self, function: Proposal, rungs: int) -> ScoredCandidate:
        scores = [scores[function] for scores in self._scores[:rungs]]
        return ScoredCandidate(
            formula=function.formula, scores=[s.mean for s in scores], diverged=scores[-1].diverged > 0
        )

    def _finalists(self) -> Iterator[Finalist]:
        """Yield the last rung's best candidates that did not diverge and that pass all of `actbench check`.

        The strategies take turns, so that the confirming study compares them too.
        """
        seen: set[Proposal] = set()

        def of(strategy: str, ranked: list[Proposal]) -> Iterator[Finalist]:
            places = itertools.count(1)
            for function in ranked:
                candidate = self._candidate(function, len(self._rungs))
                if function in seen or candidate.diverged:
                    continue
                seen.add(function)
                findings = check(resolve(f'formula("{function.formula}")')).findings
                if faults := [finding.what for finding in findings if finding.level == "fault"]:
                    self._warnings.append(f"{function.formula} is no finalist, since {faults[0]}.")
                else:
                    name = f"{strategy}_{next(places)}"
                    text = f'formula("{function.formula}", name="{name}")'
                    yield Finalist(name=name, activation=text, candidate=candidate)

        queues = [of(*pair) for pair in zip(self._settings.strategies, self._reached[-1], strict=True)]
        while queues:
            queue = queues.pop(0)
            if finalist := next(queue, None):
                queues.append(queue)
                yield finalist

    def _strategy_result(self, index: int) -> StrategyResult:
        proposer, reached = self._proposers[index], [own[index] for own in self._reached]
        heights: dict[Proposal, int] = {}
        for height in range(len(reached), 0, -1):
            heights |= {function: height for function in reached[height - 1] if function not in heights}
        runs = [len(own) * len(rung.seeds) for own, rung in zip(reached, self._rungs, strict=True)]
        return StrategyResult(
            strategy=proposer.strategy,
            proposed=proposer.proposed,
            removed=dict(sorted(proposer.removed.items())),
            runs=sum(runs),
            steps=sum(count * rung.steps for count, rung in zip(runs, self._rungs, strict=True)),
            candidates=tuple(self._candidate(*pair) for pair in heights.items()),
        )

    def record(self, finalists: list[Finalist]) -> Search:
        plan: Plan = self._plans[0]
        spent = self.trainer.spent
        return Search(
            key=self.key,
            source=plan.manifest.data.source,
            model=plan.manifest.arms[0].model,
            metric=plan.manifest.metric,
            own_metrics=plan.manifest.data.own_metrics,
            rungs=tuple(self._rungs),
            strands=tuple(map(self._strategy_result, range(len(self._proposers)))),
            finalists=tuple(finalists),
            cost=spent.summary,
            screening_seconds=spent.screening_seconds,
            compile_seconds=spent.compile_seconds,
            warnings=tuple(self._warnings),
        )
