"""The settings of `actbench search`, and what a search tells the study that confirms it. No run's ID holds them."""

from typing import Annotated, Literal

from pydantic import Field

from actbench.config.fields import MAX_RUNS, Count, Many, Natural, NonNegative, Section, Whole

Strategy = Literal["evolution", "random"]
UNARY = (
    *("-z", "0.5 * z", "1", "abs(z)", "z^2", "z^3", "relu(z)", "min(z, 0)", "exp(z)", "exp(-z^2)", "log1p(abs(z))"),
    *("sigmoid(z)", "softplus(z)", "tanh(z)", "erf(z)", "sin(z)"),
)
BINARY = ("z + y", "z - y", "z * y", "z / y", "max(z, y)", "min(z, y)", "z * sigmoid(y)")


class SearchSettings(Section):
    runs: Annotated[Count, Field(le=MAX_RUNS)] = 600
    strategies: Annotated[Many[Strategy], Field(min_length=1)] = ("evolution", "random")
    seed: Natural = 0
    seeds: Annotated[Many[Natural], Field(min_length=1)] = (1000, 1001, 1002)
    rungs: Annotated[Count, Field(le=8)] = 3
    reduction: Annotated[Whole, Field(ge=2, le=10)] = 3
    finalists: Count = 4
    population: Count = 40
    tournament: Count = 8
    brood: Count = 16
    units: Annotated[Count, Field(le=4)] = 2
    unary: Annotated[Many[str], Field(min_length=1)] = UNARY
    binary: Annotated[Many[str], Field(min_length=1)] = BINARY


class Searched(Section):
    """The effort that found a study's candidates, which its baselines did not get."""

    proposed: Natural = 0
    candidates: Natural = 0
    runs: Natural = 0
    steps: Annotated[Whole, Field(ge=0)] = 0
    seconds: NonNegative = 0.0
    seeds: Many[Natural] = ()
