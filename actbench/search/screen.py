"""What is removed before training. Every candidate is measured through the same few compiled programs."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from actbench.activations import Activation
from actbench.activations.curve import Curve
from actbench.errors import InputError
from actbench.formulas.grammar import Genes, Grammar
from actbench.formulas.parser import parse
from actbench.formulas.printing import to_text
from actbench.lab.checks import derivatives, floats
from actbench.lab.checks.subject import Subject, outwards
from actbench.lab.gaussian import second_moment
from actbench.records.search import Removal

_SIZES = np.concatenate([np.linspace(0.013, 4.1, 56), np.geomspace(4.3, 30, 8)])
_INPUTS = np.concatenate([-1.01 * _SIZES, _SIZES])
"""Two functions that agree here are taken for one. The sides differ, and no input is a round number."""
_CHECKS = (floats.finiteness, derivatives.slope, floats.hidden_nan)
"""The checker's tests of what training needs. Finalists get all of them."""


@dataclass(frozen=True)
class Proposal:
    """A function that passed, under the first genes that gave it."""

    genes: Genes
    formula: str


class _SharedCurve(Curve):
    """The shared function's code is that of every operation, so it says nothing about one candidate."""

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
        """The function that these genes give, which may be one that passed before, or why it is removed."""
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
    """Composing can leave the language's limits, or divide by a constant 0."""
    try:
        parse(formula)
    except InputError:
        return False
    return True


def _passes(activation: Activation) -> bool:
    """Weights are scaled by E[f(Z)^2], so a function that has none, as at a pole, cannot start."""
    if not 0 < second_moment(activation) < math.inf:
        return False
    subject = Subject(activation, ("float32",))
    subject.exact, subject.size = _SharedCurve(activation), 1
    subject.special = outwards(np.arange(-6, 6.5, 0.5))  # Hunting for its corners would take longer than all the rest.
    with np.errstate(all="ignore"):
        findings = itertools.chain.from_iterable(check(subject) for check in _CHECKS)
        return not any(finding.level == "fault" for finding in findings)
