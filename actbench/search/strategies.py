"""Proposing candidates: at random, or by regularised evolution."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from actbench.config.search import SearchSettings, Strategy
from actbench.formulas.grammar import Genes
from actbench.records import digest
from actbench.records.search import Removal
from actbench.search.screen import Proposal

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

    def brood(self, most: int, rank: Rank) -> list[Proposal]:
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
