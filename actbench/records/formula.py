"""An arm's formula, ready for reports to show."""

from typing import Annotated, Literal

from pydantic import Field

from actbench.records.base import Record

GREEK = (
    *("alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "iota", "kappa", "lambda", "mu"),
    *("nu", "xi", "pi", "rho", "sigma", "tau", "upsilon", "phi", "chi", "psi", "omega"),
)
_COMMANDS = (*GREEK, "Phi", "mathrm", "mbox", "left", "right", "frac", "sqrt", "int", "cdot", "le", "ge", "ne", "neg")
_LATEX = (
    rf"^(\\({'|'.join(_COMMANDS)}|wedge|vee)\b|\\(begin|end)\{{array\}}|\\[\\,_{{]|\^\{{|[\w .,+=<>|&(){{}}\[\]-])*$"
)
_MATHML = r"^(</?m(row|i|n|o|text|frac|sup|sub|subsup|sqrt|table|tr|td)>|[^<>])*$"


class Formula(Record):
    """Reports insert `latex` and `mathml` as they are, so a folder that holds any other markup there does not open."""

    text: str
    latex: Annotated[str, Field(pattern=_LATEX)]
    mathml: Annotated[str, Field(pattern=_MATHML)]
    name: str | None = None
    """What tables call it."""
    knobs: str = ""
    """Their values as written."""
    gated: bool = False
    inputs: Literal["z", "g, u"] = "z"
    """The arguments of f. A formula in g and u is a whole gated unit, and a gated one in z is only its gate."""
