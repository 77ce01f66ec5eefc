"""Proposes candidates, at random or by regularised evolution, and screens out the faulty and the repeated ones.

All proposals are evaluated by the grammar's one shared function, so screening compiles only a few programs.

A proposal is removed if it is affine, is a baseline, fails the checker's tests of finite values, derivatives or NaN, or
has no finite E[f(Z)^2]. Proposals that agree to 1e-7 on 128 inputs within 30 of zero are one function. Evolution starts
from a random population, changes one operation of each tournament's winner, and retires the oldest members.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from actbench.activations import Activation
from actbench.activations.curve import Curve
from actbench.config.settings import SearchSettings, Strategy
from actbench.errors import InputError
from actbench.formulas.grammar import Genes, Grammar
from actbench.formulas.parser import parse
from actbench.formulas.tree import to_text
from actbench.lab.checks import derivatives, floats
from actbench.lab.checks.subject import Subject, outwards
from actbench.lab.gaussian import second_moment
from actbench.records import digest
from actbench.records.search import Removal

_SIZES = np.concatenate([np.linspace(0.013, 4.1, 56), np.geomspace(4.3, 30, 8)])
_INPUTS = np.concatenate([-1.01 * _SIZES, _SIZES])
"""Two functions that agree on these inputs count as the same. The inputs avoid symmetry and round numbers."""
_CHECKS = (floats.finiteness, derivatives.slope, floats.hidden_nan)
"""The subset of `actbench check` that training depends on. Finalists go through all of the checks later."""


@dataclass(frozen=True)
class Proposal:
    """A function that passed screening, with the first genes (indices of operations) that produced it."""

    genes: Genes
    formula: str


class _SharedCurve(Curve):
    """A `Curve` that assumes float64 precision instead of inferring it from the function's code.

    The shared function contains every operation of the grammar, so its code says nothing about one candidate.
    """

    epsilon = float(np.finfo(np.float64).eps)


class Screen:
    def __init__(self, grammar: Grammar, baselines: Iterable[Activation]) -> None:
        self._grammar = grammar
        plain = [found for found in baselines if found.definition.kind == "pointwise" and not found.gated]
        self._baselines = [Curve(found).value(_INPUTS) for found in plain if not found.learn]
        self._functions: list[Proposal] = []
        self._values = np.empty((0, len(_INPUTS)))
        self._faulty: set[str] = set()
        self.judge = functools.cache(self._judge)

    def _judge(self, genes: Genes) -> Proposal | Removal:
        """Return the proposal for these genes, or the reason for rejecting them.

        Genes that compute the same function as an earlier proposal return that proposal.
        """
        activation, formula = self._grammar.activation(genes), to_text(self._grammar.tree(genes))
        values = Curve(activation).value(_INPUTS)
        if formula in self._faulty or np.isnan(values).any():
            return "fault"
        if _is_affine(values):
            return "affine"
        if any(_same(values, other) for other in self._baselines):
            return "baseline"
        for index in np.flatnonzero(_same(values, self._values)):
            return self._functions[index]
        if not (_can_be_written(formula) and _passes(activation)):
            self._faulty.add(formula)
            return "fault"
        self._functions.append(Proposal(genes, formula))
        self._values = np.vstack([self._values, values])
        return self._functions[-1]


def _same(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isclose(values, others, rtol=1e-7, atol=1e-9).all(axis=-1)


def _is_affine(values: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        slope = (values[-1] - values[0]) / (_INPUTS[-1] - _INPUTS[0])
        return bool(np.isfinite(slope) and _same(values, values[0] + slope * (_INPUTS - _INPUTS[0])))


def _can_be_written(formula: str) -> bool:
    """Whether the formula parses. Composed operations can exceed the parser's limits, or divide by a constant 0."""
    try:
        parse(formula)
    except InputError:
        return False
    return True


def _passes(activation: Activation) -> bool:
    """Whether the function can be initialised and passes the quick checks.

    Initial weights are scaled using E[f(Z)^2], so it must be positive and finite, which a pole can prevent.
    """
    if not 0 < second_moment(activation) < math.inf:
        return False
    subject = Subject(activation, ("float32",))
    subject.exact, subject.size = _SharedCurve(activation), 1
    # Check a fixed grid, because searching for the function's corners would take longer than the rest of screening.
    subject.special = outwards(np.arange(-6, 6.5, 0.5))
    with np.errstate(all="ignore"):
        findings = itertools.chain.from_iterable(check(subject) for check in _CHECKS)
        return not any(finding.level == "fault" for finding in findings)


Rank = Callable[[Proposal], Any]
"""A sort key that puts the best proposal first."""
_MUTATIONS = 50
"""After this many rejected mutations in a row, evolution falls back to random draws."""
_PATIENCE = 1000
"""After this many rejected proposals in a row, the grammar counts as exhausted."""


class Proposer:
    """Proposes candidates by one strategy. They depend only on the seed and on its earlier candidates' scores."""

    def __init__(
        self,
        strategy: Strategy,
        settings: SearchSettings,
        choices: tuple[int, ...],
        judge: Callable[[Genes], Proposal | Removal],
    ) -> None:
        self.strategy = strategy
        self.proposed = 0
        self.removed: Counter[Removal] = Counter()
        self.members: dict[Proposal, Genes] = {}
        """This strategy's candidates, oldest first, each with the genes by which it found them."""
        self.exhausted = False
        self._settings, self._choices, self._judge = settings, choices, judge
        self._random = np.random.default_rng([settings.seed, int(digest(strategy), 16)])

    def next_batch(self, most: int, rank: Rank) -> list[Proposal]:
        """Propose a batch of at most `most` candidates that pass screening and are new to this strategy.

        `rank` must be able to score every earlier candidate.
        """
        # Only the newest candidates can be parents, so one lucky score cannot dominate the population for long.
        population = list(self.members)[-self._settings.population :] if self.strategy == "evolution" else []
        size = self._settings.brood if self.members else self._settings.population
        found: list[Proposal] = []
        while len(found) < min(size, most) and not self.exhausted:
            found += filter(None, [self._novel(population, rank)])
        return found

    def _novel(self, population: list[Proposal], rank: Rank) -> Proposal | None:
        for attempt in range(_PATIENCE):
            genes = self._child(population, rank) if population and attempt < _MUTATIONS else self._draw()
            outcome = self._judge(genes)
            self.proposed += 1
            if isinstance(outcome, Proposal) and outcome not in self.members:
                self.members[outcome] = genes
                return outcome
            self.removed["repeat" if isinstance(outcome, Proposal) else outcome] += 1
        self.exhausted = True
        return None

    def _draw(self) -> Genes:
        return tuple(self._random.integers(self._choices).tolist())

    def _child(self, population: list[Proposal], rank: Rank) -> Genes:
        """Pick the best of a random subset of the population, and return its genes with one of them mutated."""
        candidates = self._random.permutation(len(population))[: self._settings.tournament]
        genes = list(self.members[min((population[index] for index in candidates), key=rank)])
        place = self._random.choice([index for index, count in enumerate(self._choices) if count > 1] or [0])
        count = self._choices[place]
        genes[place] = (genes[place] + 1 + int(self._random.integers(max(count - 1, 1)))) % count
        return tuple(genes)
