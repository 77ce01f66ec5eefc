"""Whether a table's runs make a comparison, and what a reader has to know about their gaps."""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import product
from statistics import median

from actbench.analysis.imported import ScoredRun
from actbench.config import DecisionSettings
from actbench.data.tables.sheet import column_key
from actbench.errors import InputError, unknown
from actbench.specs import split_list

_MOST_NAMED = 5
Group = dict[str, list[ScoredRun]]


def checked(
    rows: Sequence[ScoredRun], baselines: Sequence[str], decision: DecisionSettings
) -> tuple[list[ScoredRun], list[str], list[str]]:
    """The rows with each model's rungs from small to large, the baselines' names, and the warnings."""
    names = list(dict.fromkeys(row.activation for row in rows))
    named = list(
        dict.fromkeys(part for text in map(str, baselines) for part in ([text] if text in names else split_list(text)))
    )
    for name in named:
        if name not in names:
            raise InputError(f"the table does not hold the baseline: {unknown('activation', name, names)}")
    if not named or set(named) == set(names):
        raise InputError(f"a comparison needs a baseline and another activation, and the table has {', '.join(names)}")
    groups: dict[tuple[str, str | None], Group] = {}
    for row in rows:
        groups.setdefault((row.model, row.rung), {}).setdefault(row.activation, []).append(row)
    models = list(dict.fromkeys(row.model for row in rows))
    for model, name in product(models, named):
        if not any(name in group for (own, _), group in groups.items() if own == model):
            raise InputError(f"the table does not hold the baseline {name} for the model {model}")
    warnings = list(_spellings(rows))
    if rows[0].rung and not all(row.flops for row in rows):
        warnings.append(
            "Speed-ups need every run's training FLOPs in a flops column, so each rung has its findings only."
        )
    elif rows[0].rung:
        groups = dict(sorted(groups.items(), key=lambda item: (models.index(item[0][0]), _flops(item[1], named))))
        if any(row.step_seconds for row in rows) and all(row.steps == 1 for row in rows):
            warnings.append(
                "Time speed-ups take the arms of a rung to have equal steps. A steps column says otherwise."
            )
    for place, group in groups.items():
        where = f" in {' '.join(filter(None, place))}" if any(place) else ""
        _check_counts(group, named, decision.settle_at, where)
        warnings += _gaps(group, named, bool(decision.settle_at), where)
    return [row for group in groups.values() for own in group.values() for row in own], named, warnings


def _spellings(rows: Sequence[ScoredRun]) -> Iterator[str]:
    for column in ("activation", "model", "rung"):
        alike: dict[str, list[str]] = {}
        for name in filter(None, dict.fromkeys(getattr(row, column) for row in rows)):
            alike.setdefault(column_key(unicodedata.normalize("NFKC", name)).strip("."), []).append(name)
        for first, second, *_ in (names for names in alike.values() if len(names) > 1):
            yield f"The {column}s {first!r} and {second!r} are kept apart. If they are one, spell them alike."


def _flops(group: Group, baselines: Sequence[str]) -> float:
    own = next((group[name] for name in baselines if name in group), next(iter(group.values())))
    return median(row.flops or 0 for row in own)


def _check_counts(group: Group, baselines: Sequence[str], counts: Sequence[int], where: str) -> None:
    """A sequential design has stopped each candidate at one of its counts, on the first of the baselines' seeds."""
    for name, own in group.items() if counts else ():
        if len(own) not in counts:
            raise InputError(
                f"{name} has {len(own)} seeds{where}, and the design stops at {list(counts)}, its cap last"
            )
        for baseline in (baseline for baseline in baselines if name not in baselines and baseline in group):
            if [row.seed for row in own] != [row.seed for row in group[baseline][: len(own)]]:
                raise InputError(f"with interim counts, {name}'s seeds{where} must be {baseline}'s first, in order")


def _gaps(group: Group, baselines: Sequence[str], is_sequential: bool, where: str) -> Iterator[str]:
    seeds = {name: {row.seed for row in own} for name, own in group.items()}
    for name, baseline in product(group, baselines):
        if name not in baselines and baseline in group and not is_sequential:
            shared, alone = seeds[name] & seeds[baseline], sorted(seeds[name] ^ seeds[baseline])
            if len(shared) > 1 and alone:
                listed = ", ".join(map(str, alone[:_MOST_NAMED])) + ", ..." * (len(alone) > _MOST_NAMED)
                yield (
                    f"{name} and {baseline}{where} are paired on {len(shared)} seeds, and only one has {listed}. "
                    "A run that diverged belongs in the table, and seeds that were added until a verdict appeared need "
                    "--settle-at."
                )
    for name, own in group.items():
        flops = [row.flops for row in own if row.flops and row.rung]
        if flops and max(flops) > 1.01 * min(flops):
            yield f"The runs of {name}{where} differ in their FLOPs, and their median is used."
    if 0 < sum(any(row.step_seconds for row in own) for own in group.values()) < len(group):
        yield f"Some arms{where} have no step time, so their cost was not checked."
