"""Chooses each arm's setting on a validation column, and measures how much luck that choice may have had.

The score column never ranks settings. It gives only the size of the noise, and a check of the validation column's
direction.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import pairwise
from statistics import NormalDist, fmean, median

import numpy as np

from actbench.analysis.paired import is_in_range
from actbench.analysis.scores import Choice, Edge, Setting, grouped
from actbench.errors import InputError
from actbench.judging import names
from actbench.judging.columns import Columns, Value
from actbench.judging.options import FixableError
from actbench.judging.settings import ArmKey, Entry

_CLOSE = 3
"""A setting within this many standard errors of the chosen one could have won on other seeds."""
_CLEAR_CORRELATION = 0.5
_BySeed = Mapping[int | str, float]


@dataclass(eq=False)
class _Tried:
    """The runs of one arm at one setting."""

    values: tuple[Value, ...]
    entries: list[Entry] = field(default_factory=list)
    """The finished runs."""
    val: dict[int | str, float] = field(default_factory=dict)
    """The validation scores by seed, signed so that higher is better. A run that diverged has minus infinity."""
    test: dict[int | str, float] = field(default_factory=dict)
    """The finite scores of the runs that did not diverge."""
    lost: int = 0
    """The runs that diverged, or logged no number at all."""
    unfinished: int = 0
    is_pruned: bool = False

    @property
    def finite(self) -> dict[int | str, float]:
        return {seed: value for seed, value in self.val.items() if math.isfinite(value)}

    @property
    def is_known(self) -> bool:
        """Whether the table shows how good the setting is. Pruning says that it is poor, and a crash says nothing."""
        return bool(self.entries) or self.is_pruned


def selected(
    columns: Columns, entries: Sequence[Entry], marked: np.ndarray, unfinished: Sequence[tuple[Entry, bool]]
) -> tuple[list[Entry], dict[ArmKey, Choice], list[str]]:
    """Choose each arm's setting.

    Args:
        columns: The table's finished runs.
        entries: One of those for each arm, setting and seed.
        marked: Whether each row is marked as diverged.
        unfinished: The runs that were left out for their state, each with whether it was pruned.

    Returns:
        The runs of the chosen settings, each arm's choice, and what a reader of the report should know.
    """
    options = columns.options
    index = columns.find(options.select_on or "", options.spelled("select_on"), names.RESULTS)
    if index in (*columns.over, columns.roles["seed"]):
        raise InputError(f"{options.spelled('select_on')}: {columns.short(index)!r} is no validation score")
    val, test = columns.numbers(index), columns.scores()
    no_val, no_test = columns.is_blank(index, val), columns.is_blank(columns.roles["score"], test)
    diverged = marked | (~no_val & ~is_in_range(val)) | (no_val & ~no_test & ~np.isfinite(test))
    is_judged = bool(np.array_equal(val, test, equal_nan=True))
    is_higher = _direction(columns, index, [e for e in entries if not diverged[e.row]], val, test, is_judged)
    arms: dict[ArmKey, dict[tuple[Value, ...], _Tried]] = {}
    for entry in entries:
        row, tried = entry.row, arms.setdefault(entry.arm, {}).setdefault(entry.setting, _Tried(entry.setting))
        tried.entries.append(entry)
        tried.lost += bool(is_lost := diverged[row] or (no_val[row] and no_test[row]))
        # A run with no number at all counts against its setting only on the user's word that such runs diverged.
        if diverged[row] or (is_lost and options.diverged is not None):
            tried.val[entry.seed] = -math.inf
        elif not no_val[row]:
            tried.val[entry.seed] = float(val[row] if is_higher else -val[row])
        if not is_lost and is_in_range(test[row]):
            tried.test[entry.seed] = float(test[row])
    for entry, is_pruned in (each for each in unfinished if each[0].arm in arms):
        tried = arms[entry.arm].setdefault(entry.setting, _Tried(entry.setting))
        tried.unfinished += 1
        tried.is_pruned |= is_pruned
    rankings = {arm: _ranked(columns, index, list(own.values())) for arm, own in arms.items()}
    choices: dict[ArmKey, Choice] = {}
    for own in grouped(rankings, lambda arm: arm.group).values():
        peers = [tried for arm in own for tried in rankings[arm]]
        choices |= {arm: _choice(columns, index, is_higher, is_judged, rankings[arm], peers) for arm in own}
    chosen = sorted(entry for ranking in rankings.values() for entry in ranking[0].entries)
    kept = _scored(columns, chosen, no_test & ~no_val & ~diverged, choices)
    count = len(chosen) - len(kept)
    note = f"Runs of the chosen settings that have a validation score and no score served only to choose: {count:,}."
    return kept, choices, [note] * bool(count)


def _scored(
    columns: Columns, chosen: Sequence[Entry], is_unscored: np.ndarray, choices: dict[ArmKey, Choice]
) -> list[Entry]:
    """Leave out the runs on seeds that served only for tuning: they have a validation score, and no arm has a score."""
    reported = {(entry.arm.group, entry.seed) for entry in chosen if not is_unscored[entry.row]}
    scored = {entry.arm for entry in chosen if not is_unscored[entry.row]}
    for entry in (entry for entry in chosen if entry.arm not in scored):
        raise InputError(
            f"{columns.sheet.locate(columns.roles['score'], entry.row)}: {entry.arm.activation} does best on "
            f"validation with {choices[entry.arm].settings[0]}, and no run of that setting has a score. Add theirs."
        )
    return [entry for entry in chosen if (entry.arm.group, entry.seed) in reported]


def _direction(
    columns: Columns, index: int, entries: Sequence[Entry], val: np.ndarray, test: np.ndarray, is_judged: bool
) -> bool:
    """Return whether a higher validation score is better, by the column's name and by how it moves with the score."""
    options = columns.options
    if options.select_by or is_judged:
        return options.select_by == "highest" if options.select_by else options.higher_is_better
    by_name, (correlation, is_clear) = names.is_higher_better(columns.texts[index]), _correlation(entries, val, test)
    by_scores = (correlation >= 0) == options.higher_is_better
    if by_name is not None and (by_name == by_scores or not is_clear):
        return by_name
    if by_name is None and is_clear:
        return by_scores
    name, option = columns.short(index), options.spelled("select_by")
    if by_name is None:
        raise FixableError(
            f"neither the name nor the values of {name!r} show which way it improves. Give {option} lowest or highest.",
            select_by="highest" if by_scores else "lowest",
        )
    raise InputError(
        f"by its name, {name!r} is better when {'higher' if by_name else 'lower'}, but the score gets worse that way "
        f"(their rank correlation is {correlation:.2f}). Correct the score's direction, or give {option} lowest or "
        "highest."
    )


def _correlation(entries: Sequence[Entry], val: np.ndarray, test: np.ndarray) -> tuple[float, bool]:
    """Return the rank correlation of two columns within each model and rung, and whether its sign is beyond doubt."""
    from scipy.stats import rankdata

    finite = (entry for entry in entries if np.isfinite(val[entry.row]) and np.isfinite(test[entry.row]))
    groups = [[entry.row for entry in own] for own in grouped(finite, lambda entry: entry.arm.group).values()]
    ours, theirs = (
        np.concatenate([[], *((rankdata(column[rows]) - 0.5) / len(rows) - 0.5 for rows in groups)])
        for column in (val, test)
    )
    correlation = float(ours @ theirs / (math.sqrt((ours @ ours) * (theirs @ theirs)) or 1))
    is_significant = abs(correlation) * math.sqrt(max(0, len(ours) - len(groups))) > 3
    return correlation, is_significant and abs(correlation) >= _CLEAR_CORRELATION


# Ranking


def _merit(values: Sequence[float]) -> tuple[int, float]:
    """Order runs by the fewest divergences and then the best mean, rounded so that equal accuracies tie."""
    finite = [value for value in values if math.isfinite(value)]
    return len(finite) - len(values), float(f"{fmean(finite):.12g}") if finite else -math.inf


def _merits(tried: _Tried, best: _Tried) -> tuple[tuple[int, float], tuple[int, float]]:
    """Return the merits of a setting and of the best one so far, on equally many runs.

    A mean of few runs is often good by luck. So it is held against the other setting's runs on the same seeds, or, if
    those were not run, against its best ones.
    """
    shared = tried.val.keys() <= best.val.keys()
    theirs = [best.val[seed] for seed in tried.val] if shared else sorted(best.val.values())[-len(tried.val) :]
    return _merit(list(tried.val.values())), _merit(theirs)


def _ranked(columns: Columns, index: int, settings: Sequence[_Tried]) -> list[_Tried]:
    """Return an arm's settings with the chosen one first. Ties go to a setting inside the range, whatever the order."""
    for tried in (tried for tried in settings if tried.test and not tried.val and len(settings) > 1):
        raise InputError(
            f"{columns.sheet.locate(index, tried.entries[0].row)}: no run of this setting has a validation score, so "
            f"it cannot be ranked. Fill them in, or leave the setting out with {columns.options.spelled('where')}."
        )
    numbers = [[v for v in own if isinstance(v, Decimal)] for own in zip(*(t.values for t in settings), strict=True)]
    ends = [(min(own), max(own)) if own else () for own in numbers]

    def order(tried: _Tried) -> tuple[object, ...]:
        outermost = sum(value in own for value, own in zip(tried.values, ends, strict=True))
        values = [(isinstance(value, str), value) for value in tried.values]
        return len(tried.val), _merit(list(tried.val.values())), bool(tried.entries), -outermost, values

    best, *others = ranking = sorted(settings, key=order, reverse=True)
    for tried in (tried for tried in others if tried.val):
        ours, theirs = _merits(tried, best)
        best = tried if ours > theirs else best
    return [best, *(tried for tried in ranking if tried is not best)]


# Luck and edges


def _choice(
    columns: Columns, index: int, is_higher: bool, is_judged: bool, ranking: Sequence[_Tried], peers: Sequence[_Tried]
) -> Choice:
    """Describe an arm's choice. `peers` has the settings of all arms that are compared."""
    best, sign = ranking[0], 1 if is_higher else -1
    gaps = {tried: _gap(tried, best) for tried in ranking[1:] if tried.finite}
    rivals = sorted(gaps, key=gaps.__getitem__)
    seeds = max(1, min(len(tried.val) for tried in (best, *rivals[:1])))
    noise = _noise([tried.finite for tried in (best, *rivals)], median)  # Settings that nearly diverge vary far more.
    close = [
        each for each in rivals if noise is None or gaps[each] <= _CLOSE * math.sqrt(noise / min(len(each.val), seeds))
    ]
    variance = (_noise([tried.test for tried in (best, *close)], fmean) or 0.0) if close else 0.0
    # The best of m equal settings is ahead of its true score by the expected maximum of m normal draws.
    expected_best = NormalDist().inv_cdf((len(close) + 0.625) / (len(close) + 1.25))
    reused = min(seeds, len(best.val.keys() & best.test.keys())) / (len(best.test) or 1)
    keys = [columns.short(column) for column in columns.over]
    settings = [
        Setting(
            dict(zip(keys, map(_plain, tried.values), strict=True)),
            sign * fmean(tried.finite.values()) if tried.finite else None,
            len(tried.entries),
            tried.lost,
            tried.unfinished,
            tried.is_known,
        )
        for tried in ranking
    ]
    return Choice(
        column=columns.short(index),
        higher_is_better=is_higher,
        is_held_out=not (is_judged or names.TEST.search(columns.texts[index])),
        settings=tuple(settings),
        seeds=seeds,
        variance=variance,
        optimism=expected_best * math.sqrt(variance / seeds) * reused,
        edges=tuple(_edges(columns, ranking, peers, close, [tried for tried in rivals if not gaps[tried]])),
    )


def _plain(value: Value) -> float | str | None:
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return value or None


def _gap(tried: _Tried, best: _Tried) -> float:
    """Return how far a setting trails the chosen one on validation, on the seeds that they share if there are any."""
    ours, theirs = tried.finite, best.finite
    shared = ours.keys() & theirs.keys()
    means = (_merit([own[seed] for seed in shared or own])[1] for own in (theirs, ours))
    return max(0.0, next(means) - next(means))


def _noise(settings: Sequence[_BySeed], average: Callable[[list[float]], float]) -> float | None:
    """Return the variance of one run's score, less what a seed gives every setting alike, or None if it is unknown.

    It is an average over the settings, since the few seeds of one say too little.
    """
    alone = [float(np.var(list(own.values()), ddof=1)) for own in settings if len(own) > 1]
    differences = (
        [ours[seed] - theirs[seed] for seed in ours if seed in theirs] for ours, theirs in pairwise(settings)
    )
    paired = [float(np.var(own, ddof=1)) / 2 for own in differences if len(own) > 2]
    return min((average(own) for own in (alone, paired) if own), default=None)


def _edges(
    columns: Columns,
    ranking: Sequence[_Tried],
    peers: Sequence[_Tried],
    close: Sequence[_Tried],
    tied: Sequence[_Tried],
) -> Iterator[tuple[str, Edge]]:
    """Yield each column in which a better value may lie beyond those whose result is known.

    A learning rate is on the edge if it is the lowest or the highest, as in a study. Another number is only if the arm
    tried three values and clearly did best at an end, since two values are a choice, and most numbers matter little.
    """
    best = ranking[0]
    grids: list[Sequence[Value]] = [
        sorted({v for v in own if isinstance(v, Decimal)}) for own in zip(*(t.values for t in ranking), strict=True)
    ]
    places = [{value: place for place, value in enumerate(grid)} for grid in grids]

    def is_beside(tried: _Tried) -> bool:
        """A run that crashed before it logged a number has no place in the grid."""
        pairs = zip(tried.values, best.values, places, strict=True)
        return all(
            ours in place and abs(place[ours] - place[theirs]) <= 1 for ours, theirs, place in pairs if theirs in place
        )

    unknown = [tried for tried in ranking if not tried.is_known and is_beside(tried)]
    for position, (index, value, grid) in enumerate(zip(columns.over, best.values, grids, strict=True)):
        is_rate = bool(names.RATE.search(columns.texts[index]))

        def has_other(settings: Sequence[_Tried], position: int = position) -> bool:
            return any(tried.values[position] != best.values[position] for tried in settings)

        if has_other(unknown):
            yield columns.short(index), "unfinished"
        elif value not in grid or not value or not has_other(peers) or has_other(tied if is_rate else close):
            continue
        elif (is_rate or len(grid) > 2) and value in (grid[0], grid[-1]):
            yield columns.short(index), "only" if len(grid) == 1 else "lowest" if value == grid[0] else "highest"
