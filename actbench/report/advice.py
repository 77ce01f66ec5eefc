"""The command that takes a study nearer to an answer, and the warning before a look that could decide nothing.

Commands name the study folder, which stands for the config that it last ran, so earlier overrides stay in force.
"""

import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence

from actbench.analysis.decisions import Decision
from actbench.analysis.luck import luck, needs_tuning_seeds
from actbench.analysis.results import Analysis
from actbench.config import Settings
from actbench.config.defaults import DEFAULTS
from actbench.config.fields import MAX_RUNS
from actbench.config.settings import MOST_EXTENSIONS
from actbench.records import Study
from actbench.study.progress import Progress

_MOST_TUNING_SEEDS, _MOST_SUGGESTED_SEEDS = 64, 200


def next_command(results: Analysis, decision: Decision) -> str | None:
    """Return the command that could settle this candidate, or None if there is none or the study cannot go on.

    Before the look, all candidates get one command, because a look that one is ready for is spent for all.
    """
    study, state = results.study, results.state
    if study is None or state is None or study.folder is None:
        return None
    if not results.table.is_complete:
        return _command(study, "run", {}, test=state.asked is not None)
    if results.split == "val":
        changes = dict(fix for found in results.decisions for _, fix in _blocks(study, found) if fix)
        if any(map(_wants_seeds, results.decisions)) and not study.manifest.settings.decision.settle_at:
            changes |= _more_seeds(study.manifest.settings, study.manifest.settings.seeds)
        if changes or _lacks_cost(results.decisions):
            return _fixing(study, changes, results.decisions)
        return _command(study, "test", {}) if study.manifest.data.test_fingerprint else None
    if changes := _second_look(study, decision):
        return _fixing(study, changes, [decision], test=True)
    return _command(study, "profile", {}) if decision.finding == "unsettled" and _lacks_cost([decision]) else None


def is_second_look(results: Analysis, decision: Decision) -> bool:
    """Whether the candidate's next command would open the test set again."""
    is_tested = results.split == "test" and results.table.is_complete
    return bool(is_tested and results.study and _second_look(results.study, decision))


def may_look(progress: Progress, study: Study) -> bool:
    """Whether to take a look. If validation shows that it could decide nothing, the user is asked first."""
    doubts = before_look(study)
    return doubts is None or progress.confirm(doubts, "Look at the test set all the same?")


def before_look(study: Study) -> str | None:
    """Say what validation already shows to stand against any win, and how to fix it. Return None if nothing does."""
    results = Analysis(study)
    decisions = [found for found in results.decisions if found.standing == "provisional"]
    blocks = [block for found in decisions for block in _blocks(study, found)]
    causes = [cause for cause, _ in blocks]
    causes += ["step time or peak memory is not measured"] * _lacks_cost(decisions)
    if not causes:
        return None
    command = study.folder and _fixing(study, dict(fix for _, fix in blocks if fix), decisions)
    return (
        f"Some findings cannot be decided as the study stands: {'; '.join(dict.fromkeys(causes))}. A look counts "
        "all the same, and a later change to the question makes its findings exploratory."
    ) + (f"\nFix it first with: {command}" if command else "")


def _lacks_cost(decisions: Sequence[Decision]) -> bool:
    return any("unmeasured" in found.kinds for found in decisions)


def _blocks(study: Study, decision: Decision) -> Iterator[tuple[str, tuple[str, str] | None]]:
    """Yield each obstacle that no test score can remove, with the config key and value that would."""
    settings, tune = study.manifest.settings, study.manifest.settings.tune
    wider = ("tune.extend", str(tune.extend + 4)) if tune.extend + 4 <= MOST_EXTENSIONS else None
    for reason in decision.obstacles:
        name = reason.baseline.arm.name if reason.baseline else ""
        if reason.kind == "edge":
            yield f"{name}'s best learning rate is on the grid's edge", wider
        elif reason.kind == "baseline invalid":
            yield f"every trial of {name} diverged", wider
        elif reason.kind == "time unsettled":
            yield f"{decision.cell.arm.name}'s step time is too near its limit to say", ("budget.match", "time")
        elif reason.kind == "untuned" and study.manifest.data.n_val:
            rates = DEFAULTS["all"]["tune.learning_rates"]
            yield "nothing was tuned", ("tune.learning_rates", ",".join(map(str, rates)))
            if not tune.seeds or set(tune.seeds) & set(settings.seeds):
                yield "nothing was tuned", ("tune.seeds", _spelled(_fresh(settings, 2)))
    if len(settings.seeds) == 1:
        yield from (("one seed gives no interval", fix) for fix in _more_seeds(settings, settings.seeds).items())
    if decision.cell.stage == "tuned" and (needed := _tuning_seeds_needed(decision)):
        cause = f"luck in tuning could give {decision.cell.arm.name}'s lead"
        cause += f" on rung {decision.cell.arm.rung}" * bool(decision.cell.arm.rung)
        yield cause, ("tune.max_seeds", str(max(needed, 2 * tune.seed_counts[-1])))


def _tuning_seeds_needed(decision: Decision) -> int | None:
    """Count the tuning seeds that would shrink the luck in tuning below the candidate's lead, if that blocks it."""
    comparisons, most = decision.comparisons, decision.cell.stops[-1]
    if not (comparisons and needs_tuning_seeds(comparisons)):
        return None
    seeds = have = comparisons[0].baseline.selection.seeds
    while any((found.test.difference or 0) <= (luck(found, most, seeds) or 0) for found in comparisons):
        if (seeds := 2 * seeds) > _MOST_TUNING_SEEDS:
            return None
    return seeds if seeds > have else None


def _wants_seeds(decision: Decision) -> bool:
    is_open = decision.finding == "unsettled" and decision.stop != "out of reach" and not decision.lacks_examples
    return is_open and not decision.cell.arm.rung and bool(decision.kinds & {"verdict", "examples"})


def _second_look(study: Study, decision: Decision) -> dict[str, str]:
    """Return the changes to the config that could still settle a candidate after the look."""
    settings = study.manifest.settings
    if decision.finding == "too costly" and decision.kinds == {"time"}:
        return {"budget.match": "time"}
    if decision.finding != "unsettled" or decision.lacks_examples:
        return {}
    changes = dict(fix for _, fix in _blocks(study, decision) if fix)
    return changes | (_more_seeds(settings, ()) if _wants_seeds(decision) else {})


def _more_seeds(settings: Settings, kept: Sequence[int]) -> dict[str, str]:
    """Propose a sequential design that starts with as many seeds as the study has, and may take four times as many."""
    first = max(len(settings.seeds), 5)
    arms = len(settings.models) * len(settings.activations) * (1 + len(settings.ablations))
    if settings.ladder or 4 * first > min(_MOST_SUGGESTED_SEEDS, MAX_RUNS // 4 // arms):
        return {}
    seeds = [*kept, *_fresh(settings, 4 * first - len(kept))]
    return {"seeds": _spelled(seeds), "decision.settle_at": f"{first},{2 * first}"}


def _fresh(settings: Settings, count: int) -> list[int]:
    taken = {*settings.tuning_seeds, *settings.searched.seeds}
    return list(itertools.islice((s for s in itertools.count(max(settings.seeds) + 1) if s not in taken), count))


def _spelled(seeds: list[int]) -> str:
    is_range = len(seeds) > 2 and seeds == list(range(seeds[0], seeds[-1] + 1))
    return f"range({seeds[0]},{seeds[-1] + 1})" if is_range else ",".join(map(str, seeds))


def _fixing(study: Study, changes: Mapping[str, str], decisions: Sequence[Decision], test: bool = False) -> str | None:
    if not changes:
        return _command(study, "profile", {}) if _lacks_cost(decisions) else None
    profiled = {} if study.manifest.settings.profile.enabled else {"profile.enabled": "true"}
    return _command(study, "run", {**changes, **profiled}, test)


def _command(study: Study, name: str, changes: Mapping[str, str], test: bool = False) -> str:
    folder = study.folder or ""
    overrides = [part for key, value in changes.items() for part in ("--set", f"{key}={value}")]
    return shlex.join(["actbench", name, "./" * folder.startswith("-") + folder, *overrides, *["--test"] * test])
