"""Conducts a study through actbench's own tuning, sequential design and decision, with scores in place of training."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from actbench.analysis.blocks import repairs
from actbench.analysis.results import Analysis
from actbench.analysis.state import StudyState
from actbench.config import Settings
from actbench.config.defaults import DEFAULTS, default_settings
from actbench.records import (
    Arm,
    Cost,
    Curves,
    DataSummary,
    Environment,
    Manifest,
    Profile,
    RunRecord,
    Scores,
    Study,
    TestRecord,
    Trial,
)
from actbench.study.sweep import trial_points
from actbench.tasks.metrics import METRICS, Columns

_MACHINE = Environment(device="simulated", backend="none", dtype="float64", packing="solo", threads=1, versions={})
_COST = Cost(step_seconds=1, step_seconds_low=1, step_seconds_high=1, peak_bytes=1)
_NO_CURVES = Curves()  # Left to its default, every record would make a deep copy.
_SWAP = "swap"
WARMUP = "train.warmup_fraction"


@dataclass(frozen=True)
class Outcome:
    """What one run scored."""

    val: float
    test: Columns
    diverged: bool = False


Train = Callable[[int, int, int], Outcome]
"""Gives a run's outcome from the numbers of its arm, its trial and its seed. The baselines are the first arms."""


def planned(values: Mapping[str, Any], metric: str, candidates: int = 1, baselines: int = 1) -> Manifest:
    """Plan a study of one model. `values` are its settings by dotted key, and the others are the frozen defaults."""
    sections: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (sections.setdefault(section, {}) if section else sections)[name] = value
    settings = Settings.model_validate(sections)
    sizes = dict.fromkeys(("n_train", "n_val", "n_test"), 200)
    data = DataSummary(
        source="", task="", metrics=(metric,), fingerprint="", test_fingerprint="test", constant_val=None, **sizes
    )
    points, arms = trial_points({}, settings.tune, settings.train), []
    for arm in range(baselines + candidates):
        trials = tuple(Trial(key=f"{arm}.{index}", **point._asdict()) for index, point in enumerate(points))
        # Where there is tuning, no finding rests on the untuned runs, so those are left pending.
        swap = Trial(key=f"{arm}.{_SWAP if trials else 0}", learning_rate=settings.train.learning_rate)
        names = {"model": "", "model_key": "", **dict.fromkeys(("activation", "activation_key", "cost_key"), str(arm))}
        counts = dict.fromkeys(("width", "params", "flops", "steps"), 1)
        arms.append(Arm(baseline=arm < baselines, mismatch=0, init="", swap=swap, trials=trials, **names, **counts))
    return Manifest(settings=settings, data=data, arms=tuple(arms))


def design(
    rates: Sequence[float],
    seeds: int,
    margin: float | str,
    metric: str,
    candidates: int = 1,
    settle_at: Sequence[int] = (),
    **tune: object,
) -> Manifest:
    """Plan one baseline and its candidates, tuned on seeds 0 and 1. `tune` has further keys of that section."""
    values = {"seeds": range(2, 2 + seeds), "decision.margin": margin, "decision.settle_at": settle_at}
    tuning = {f"tune.{key}": value for key, value in {"learning_rates": rates, "revision": 2, **tune}.items()}
    return planned(values | tuning, metric, candidates)


class _OnDemand(dict):
    """Records that come into being when they are first read, until `make` is set to None."""

    def __init__(self, make: Callable[[Any], Any] | None) -> None:
        self.make = make

    def get(self, key: Any, default: Any = None) -> Any:
        if self.make and key not in self and (made := self.make(key)):
            self[key] = made
        return super().get(key, default)


def conduct(manifest: Manifest, train: Train, costs: Sequence[Cost] = ()) -> Analysis:
    """Take a study through tuning and one look at the test set. Without `costs`, all arms cost the same."""
    return _looked(_tuned(manifest, train, costs))


def _tuned(manifest: Manifest, train: Train, costs: Sequence[Cost]) -> StudyState:
    """Return a study's state before its look.

    The state is a function of the records, and reads only those of runs that it asks for. So making each record when it
    is first read ends where the driver's rounds of training would, in a single replay.
    """
    metric, outcomes = manifest.metric, {}

    def run(name: str) -> RunRecord | None:
        key, _, seed = name.partition("-")
        if key.endswith(_SWAP):
            return None
        found = outcomes[name] = train(*map(int, key.split(".")), int(seed))
        return RunRecord(
            id=name,
            status="diverged" if found.diverged else "done",
            seed=int(seed),
            learning_rate=rates[key],
            environment=_MACHINE,
            curves=_NO_CURVES,
            val=Scores(metrics={metric: found.val}, n=len(found.test["loss"])),
        )

    def test(key: tuple[str, str]) -> TestRecord:
        found = outcomes[key[1]]
        scores = Scores(metrics={metric: float(METRICS[metric].compute(found.test))}, n=len(found.test["loss"]))
        return TestRecord(scores=scores, diverged=found.diverged)

    rates = {trial.key: trial.learning_rate for arm in manifest.arms for trial in (arm.swap, *arm.trials)}
    by_key = {arm.cost_key: costs[index] if costs else _COST for index, arm in enumerate(manifest.arms)}
    profile = Profile(environment=_MACHINE, memory_method="", costs=by_key)
    return StudyState(
        Study(manifest, _OnDemand(run), profile, (), _OnDemand(test), lambda _, name: outcomes[name].test)
    )


def _looked(before: StudyState) -> Analysis:
    state = StudyState(replace(before.study, looks=(before.current_look,)))
    vars(state).update(tunings=before.tunings, current_look=before.current_look)  # A look changes neither.
    results = Analysis(state)
    state.study.runs.make = state.study.tests.make = None
    return results


class Setting(NamedTuple):
    """What a trial sets. Unlike its number, this stays the same when a repair extends the grid."""

    rate: float
    warmup: float | None


class DefaultDesign:
    """The study that a user gets who sets only the keys in `given`, and runs it with `--test`."""

    def __init__(self, metric: str, given: Mapping[str, Any], candidates: int = 1, baselines: int = 1) -> None:
        values = {**default_settings(DEFAULTS, {"metric": metric, "given": frozenset(given)}), **given}

        @functools.cache
        def manifest(**repaired: Any) -> Manifest:
            return planned(values | repaired, metric, candidates, baselines).model_copy(update={"given": tuple(given)})

        self.manifest = manifest

    def run(self, train: Callable[[int, Setting, int], Outcome], costs: Sequence[Cost] = ()) -> Analysis:
        """Make the repairs that validation calls for, and take the look."""
        train, repaired = functools.cache(train), {}

        def tuned() -> StudyState:
            manifest = self.manifest(**repaired)
            trials = manifest.arms[0].trials or (manifest.arms[0].swap,)
            settings = [Setting(trial.learning_rate, trial.recipe.get(WARMUP)) for trial in trials]
            return _tuned(manifest, lambda arm, number, seed: train(arm, settings[number], seed), costs)

        while changes := repairs(Analysis(state := tuned())):
            repaired.update(changes)
        return _looked(state)
