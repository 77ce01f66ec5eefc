"""What stands in the way of a finding whatever the test scores are, and the settings that may remove it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from pydantic import JsonValue

from actbench.analysis.changes import model_key, models_of
from actbench.analysis.decisions import Decision
from actbench.analysis.luck import tuning_seeds_needed
from actbench.analysis.results import Analysis
from actbench.analysis.scores import Cell
from actbench.config import Settings
from actbench.config.defaults import KEYS, layered
from actbench.config.loading import validate
from actbench.config.recipe import rounded
from actbench.config.section import flattened
from actbench.config.settings import MOST_EXTENSIONS, REPAIRED_TUNING_SEEDS
from actbench.errors import InputError
from actbench.records import Look, Manifest

Changes = Mapping[str, JsonValue]
"""New values of config keys."""
_FAR = 12
"""The `tune.extend` that is tried before the highest. A grid stops extending by itself, so a high one costs nothing."""


@dataclass(frozen=True)
class Block:
    """One thing that keeps a candidate from a finding.

    Attributes:
        cause: What it is, as a clause.
        fix: The settings that may remove it. It is empty if there are none.
        remedy: Set if it spends a look for nothing: what the user can do once `tune.extend` is at its limit.
    """

    cause: str
    fix: Changes = field(default_factory=dict)
    remedy: str | None = None


def blocks(manifest: Manifest, decision: Decision) -> Iterator[Block]:
    """Yield what stands in this candidate's way in the study's tuning and its limit on step time."""
    settings, name = manifest.settings, decision.cell.arm.name
    for reason in decision.obstacles:
        if reason.baseline and reason.kind in ("edge", "own edge"):
            yield from _edges(settings, reason.baseline)
        elif reason.baseline and reason.kind == "baseline invalid":
            remedy = "Check it with `actbench probe`, or name another baseline"
            yield Block(f"every trial of {reason.baseline.arm.label} diverged", _wider(settings), remedy)
        elif reason.kind == "time unsettled":
            yield Block(f"{name}'s step time is too near its limit to say", {"budget.match": "time"})
        elif reason.kind == "untuned" and manifest.data.n_val and decision.on_scores in ("wins", None):
            yield Block("nothing was tuned, so no candidate can win", _some_tuning(settings))
    if needed := tuning_seeds_needed(decision.comparisons, REPAIRED_TUNING_SEEDS):
        cause = f"luck in tuning could explain the score of {decision.cell.arm.label}"
        yield Block(cause, _more_tuning_seeds(settings, needed))


def repairs(results: Analysis) -> Changes:
    """Return the changes that a study makes to itself before a look, in the keys that the user left alone.

    Any edge counts here, because the test scores may point another way than the validation scores do.
    """
    if results.study is None or keeps_design(results):
        return {}
    manifest, decisions = results.study.manifest, results.decisions
    found = [block for decision in decisions for block in blocks(manifest, decision)]
    cells = (cell for group in results.last_groups if group.candidates for cell in group.cells if not cell.arm.fault)
    found += [block for cell in cells for block in _edges(manifest.settings, cell)]
    limits = {"tune.extend", "tune.max_seeds"} - set(manifest.given)
    changes = joined([block for block in found if block.fix.keys() <= limits])
    return changes if is_valid(manifest.settings, changes) else {}


def keeps_design(results: Analysis) -> bool:
    """Whether a study must not repair itself.

    One that is tuned by release 0.2.0's rules keeps its design. So does one in which a model still stands as a look
    saw it, since a raised limit applies to all models and would make that one's findings exploratory.
    """
    study, state = results.study, results.state
    if not (study and state) or study.manifest.settings.tune.revision == 1:
        return True
    return any(state.changes.get(model_key(group.arm)) == () for group in results.last_groups if group.candidates)


def moved_defaults(results: Analysis) -> dict[str, tuple[JsonValue, JsonValue]]:
    """Return the defaults that an added model, rung or ablation has moved since the looks, with both their values.

    A default follows the whole config, so an addition can change how the tested models are trained. This is empty if
    the user has changed their question in any other way.
    """
    study, state = results.study, results.state
    if not (study and state and study.looks and (now := state.current_look)):
        return {}

    def arms(look: Look) -> set[frozenset[tuple[object, ...]]]:
        named = attrgetter("ablation", "rung", "model", "activation", "baseline")
        return {frozenset(map(named, model.swapped)) for model in models_of(look).values()}

    if not all(look.config and arms(look) <= arms(now) for look in study.looks) or arms(study.looks[-1]) == arms(now):
        return {}
    *before, values = ({**(look.config or {}), **look.rules} for look in (*study.looks, now))
    moved = {key: (was, values.get(key)) for each in before for key, was in each.items() if was != values.get(key)}
    is_shared = all(each.get(key) == was for each in before for key, (was, _) in moved.items())
    return moved if is_shared and moved.keys() <= set(KEYS) - set(study.manifest.given) else {}


def joined(found: list[Block]) -> dict[str, JsonValue]:
    """Return the fixes of all these blocks. Where two raise the same limit, the higher one serves both."""
    changes: dict[str, JsonValue] = {}
    for key, value in (item for block in found for item in block.fix.items()):
        before = changes.get(key)
        changes[key] = max(before, value) if isinstance(before, int) and isinstance(value, int) else value
    return changes


def is_valid(settings: Settings, changes: Changes) -> bool:
    """Whether the changed settings are accepted. They may pass the limit on a study's runs."""
    try:
        validate(layered(settings.dotted(), changes))
    except InputError:
        return False
    return True


def _edges(settings: Settings, cell: Cell) -> Iterator[Block]:
    selection, label = cell.selection, cell.arm.label
    if selection.edge and selection.winner:
        side = "only" if selection.edge == "only" else f"{selection.edge} one"
        cause = f"the best learning rate of {label}, {selection.winner.learning_rate:g}, is the {side} tried"
        yield Block(cause, _wider(settings), "Give tune.learning_rates that lie around its best rate")
    for key, end in selection.range_ends:
        cause = f"the best {key} of {label} is the {end} one tried"
        if settings.tune.revision == 1:
            yield Block(cause, {"tune.extend": max(_FAR, settings.tune.extend), "tune.revision": 2})
        else:
            yield Block(cause, _wider(settings), "Give tune.recipe a range that lies around its best value")


def _more_tuning_seeds(settings: Settings, count: int) -> Changes:
    """Return the settings under which tuning may go up to this many seeds, for any finding that needs them."""
    changes = {"tune.max_seeds": count} if count > settings.tune.seed_counts[-1] else {}
    return changes | ({"tune.revision": 2} if settings.tune.revision == 1 else {})


def _wider(settings: Settings) -> Changes:
    return next(({"tune.extend": most} for most in (_FAR, MOST_EXTENSIONS) if most > settings.tune.extend), {})


def _some_tuning(settings: Settings) -> Changes:
    """Return a grid around the study's one rate, which extends by itself. There is none if a rung has its own."""
    variants = (*settings.ladder.values(), *settings.ablations.values())
    if any("tune.learning_rates" in flattened(overrides) for overrides in variants):
        return {}
    rate, tune = settings.train.learning_rate, settings.tune
    changes: dict[str, JsonValue] = {"tune.learning_rates": [rounded(factor * rate) for factor in (0.3, 1, 3)]}
    if not tune.seeds or set(tune.seeds) & set(settings.seeds):
        changes["tune.seeds"] = [*settings.unused_seeds(2)]
    return changes | ({} if tune.extend else {"tune.extend": _FAR})
