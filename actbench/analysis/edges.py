"""The edges of tuning: which trials a comparison group has reached, when it needs more, and when an edge matters.

The plan lists every trial that `tune.extend` may add. A `Window` says which of them are tried so far, and it is the
same for all arms of a group.

An arm asks for the next rate on a side if its best rate is the last one there. It asks for a lower rate if every trial
diverged, for a higher one if its loss falls faster with each of the last rates, and for both if no trial beat the
constant predictor. A best rate is not on the edge if its score is perfect or has levelled off. An added rate has
levelled off if it gains no more than the margin over all rates two or more steps inside, and a written one if it scores
exactly the same.

A tuned range widens once the rates are settled, by a factor of 2 to 10, up to its last sensible value. A new value is
tried only at the rates where an arm did best, and at their neighbours if it wins. Choices never widen. Nor do the
ranges of `tune.knobs`, which would give one arm more trials than the others.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from actbench.analysis.scores import Selection, TrialScore
from actbench.config.recipe import Point, Side, open_ends
from actbench.records import Manifest, Trial

_SHARES = ("accuracy", "auc", "macro_f1")


def comparable(value: float, revision: int) -> float:
    """Round a mean score, so that equal accuracies tie even if their sums differ in the last bits."""
    return round(value, 12) if revision == 1 else float(f"{value:.12g}")


def is_perfect(manifest: Manifest, score: float) -> bool:
    """Whether this is the best score that the deciding metric can give."""
    return score > 1 - 1e-12 and manifest.metric in _SHARES and manifest.metric not in manifest.data.own_metrics


@dataclass(frozen=True)
class Window:
    """The part of a group's planned trials that is tried.

    Attributes:
        manifest: The study's plan.
        planned: The trials of the group's first arm. The other arms have the same rates and recipes.
        rates: All planned rates, in order.
        low: The index in `rates` of the lowest rate that is tried.
        high: That of the highest.
        recipes: The recipes that are tried at every rate.
        spans: The lowest and the highest value that each range of `tune.recipe` has reached.
        near: The rates at which the values beyond a written range are tried: those at which some arm did best.
    """

    manifest: Manifest
    planned: Sequence[Trial]
    rates: Sequence[float]
    low: int
    high: int
    recipes: Sequence[Point]
    spans: Mapping[str, tuple[float, float]]
    near: frozenset[float] = frozenset()

    @classmethod
    def first(cls, manifest: Manifest, planned: Sequence[Trial], below: Sequence[Trial] = ()) -> "Window":
        """Return the written grid or, given the winners of the rung below, their rates and one more on each side."""
        rates, written = rates_of(planned), [trial for trial in planned if not trial.spare]
        within = [rates.index(trial.learning_rate) for trial in below or written]
        low, high = max(0, min(within) - bool(below)), min(len(rates) - 1, max(within) + bool(below))
        keys = {key for trial in written for key in trial.ends}
        spans = {key: _span(written, key) for key in keys}
        return cls(manifest, planned, rates, low, high, [trial.recipe for trial in written], spans)

    def keeping(self, winners: Sequence[Trial]) -> "Window":
        """Return the window with only the recipes of these trials, which won on the rung below."""
        won = [trial.recipe for trial in winners]
        kept = [trial for trial in self.planned if trial.recipe in won]
        if not all(any(trial.recipe == recipe for trial in kept) for recipe in won):
            return self
        reached = [*kept, *(trial for trial in self.planned if not trial.spare)]
        return replace(self, recipes=won, spans={key: _span(reached, key) for key in self.spans})

    def offers(self, trial: Trial) -> bool:
        if not self.rates[self.low] <= trial.learning_rate <= self.rates[self.high]:
            return False
        if trial.recipe in self.recipes:
            return True
        if trial.learning_rate not in self.near or not trial.widens:
            return False
        low, high = self.spans[trial.widens]
        return low <= _value(trial, trial.widens) <= high

    def is_outermost(self, trial: Trial) -> bool:
        """Whether the trial has the last rate that is tried on a side, or the last value of a range."""
        return trial.learning_rate in (self.rates[self.low], self.rates[self.high]) or bool(self._range_ends(trial))

    def wider(self, selections: Sequence[Selection]) -> "Window":
        """Return the window with what these arms ask for next, or itself if they ask for nothing that is planned.

        Ranges widen only once the rates are settled, because their new values are tried at the best rates alone.
        """
        down, up = map(any, zip(*map(self._wants_rates, selections), strict=True))
        low, high = max(0, self.low - down), min(len(self.rates) - 1, self.high + up)
        if (low, high) != (self.low, self.high):
            return replace(self, low=low, high=high)
        spans, near = dict(self.spans), set(self.near)
        for selection, winner in ((found, found.winner) for found in selections if found.winner and self.spans):
            at, around = self.rates.index(winner.learning_rate), bool(winner.widens)
            near.update(self.rates[max(0, at - around) : at + around + 1] if winner.ends or around else ())
            for key, side in self._range_ends(winner):
                if winner.widens != key or self._is_open(selection, _along(key, side), is_added=True):
                    spans[key] = self._next_span(key, side, spans[key])
        return self if (spans, near) == (self.spans, self.near) else replace(self, spans=spans, near=frozenset(near))

    def with_edges(self, selection: Selection) -> Selection:
        """Return the selection with the edges that its winner is on, where a better trial may lie beyond."""
        winner = selection.winner
        if winner is None or is_perfect(self.manifest, selection.ranking[0].score):
            return selection
        edge = selection.rate_end
        if edge in ("lowest", "highest"):
            is_added = all(trial.spare for trial in self.planned if trial.learning_rate == winner.learning_rate)
            edge = edge if self._is_open(selection, _along(None, edge), is_added) else None
        ends = [
            (key, side)
            for key, side in self._range_ends(winner)
            if self._is_open(selection, _along(key, side), is_added=winner.widens == key)
        ]
        return replace(selection, edge=edge, range_ends=tuple(ends))

    def _wants_rates(self, selection: Selection) -> tuple[bool, bool]:
        """Whether an arm needs a lower rate, and a higher one.

        If it learned nothing at any rate, its best one is arbitrary, and it needs both until the highest diverges.
        """
        if selection.winner is None:
            return True, False
        side, is_stuck = selection.rate_end, selection.is_stuck
        highest = max(selection.ranking, key=lambda score: score.trial.learning_rate)
        down, up = side in ("lowest", "only"), side in ("highest", "only") or (is_stuck and not highest.diverged)
        if self.manifest.settings.tune.revision == 1 or is_perfect(self.manifest, selection.ranking[0].score):
            return down, up
        return down or is_stuck, up or _gathers_pace(_profile(selection, _along(None, "highest")))

    def _is_open(self, selection: Selection, along: "_Axis", is_added: bool) -> bool:
        """Whether a better trial may lie beyond an end.

        The last value is compared with the best of those two or more steps inside. An end that tuning added is open
        if it gained more than the margin. A written one is open unless the arm learned and both score the same.
        """
        profile = _profile(selection, along)
        if len(profile) < 3 or _gathers_pace(profile):
            return True
        sign, decision = self.manifest.metric_definition.sign, self.manifest.settings.decision
        last, inner = profile[-1][0], min((s[0] for s in profile[:-2]), key=lambda s: (s.diverged, -sign * s.score))
        if last.diverged < inner.diverged:
            return True
        if is_added:
            return sign * (last.score - inner.score) > decision.margin_at(inner.score)
        return selection.is_stuck or not math.isclose(last.score, inner.score, rel_tol=1e-12)

    def _range_ends(self, trial: Trial) -> list[tuple[str, Side]]:
        tune = self.manifest.settings.tune
        if tune.revision == 1:  # Its ranges never widen, and its trials do not record their ends.
            return [(key, side) for key, side, value in open_ends(tune.recipe) if trial.recipe.get(key) == value]
        return [(key, side) for key, side in trial.ends.items() if trial.recipe[key] in self.spans[key]]

    def _next_span(self, key: str, side: Side, span: tuple[float, float]) -> tuple[float, float]:
        (low, high), values = self.spans[key], [_value(trial, key) for trial in self.planned]
        if side == "lowest":
            return max((value for value in values if value < low), default=low), span[1]
        return span[0], min((value for value in values if value > high), default=high)


def rates_of(trials: Sequence[Trial]) -> list[float]:
    return sorted({trial.learning_rate for trial in trials})


def _value(trial: Trial, key: str) -> float:
    value = trial.recipe[key]
    assert isinstance(value, int | float)
    return value


def _span(trials: Sequence[Trial], key: str) -> tuple[float, float]:
    values = [_value(trial, key) for trial in trials]
    return min(values), max(values)


_Axis = Callable[[Trial], float]


def _along(key: str | None, side: str) -> _Axis:
    """Return a trial's position on the way to one end of a range, or of the rates if `key` is None."""
    sign = 1 if side == "highest" else -1
    return lambda trial: sign * (_value(trial, key) if key else trial.learning_rate)


def _profile(selection: Selection, along: _Axis) -> list[list[TrialScore]]:
    """Return the trials at each position, best first, from the far end of the axis to the near one."""
    found: dict[float, list[TrialScore]] = {}
    for score in selection.screened:
        found.setdefault(along(score.trial), []).append(score)
    return [found[position] for position in sorted(found)]


def _gathers_pace(profile: Sequence[Sequence[TrialScore]]) -> bool:
    """Whether the last value has the lowest validation loss, and lowered it by more than the value before did.

    Rates that are far too low all score about as an untrained model does, and only this tells them from a plateau.
    """
    losses = [min(math.inf if score.diverged else score.loss for score in scores) for scores in profile]
    if len(losses) < 3 or losses[-1] > min(losses):
        return False
    return losses[-2] - losses[-1] > losses[-3] - losses[-2] > 0
