"""What probes measure inside a network."""

from actbench.records.base import Record


class SiteProbe(Record):
    """One site, on a fixed sample of training examples."""

    site: str
    dead: float
    """The share of units whose slope is zero on every example."""
    saturated: float
    """The share of inputs at which the slope is tiny."""
    sparse: float
    """The share of outputs that are exactly zero."""
    mean: float
    variance: float
    second_moment: float
    """Moments of the pre-activation."""
    grad_norm: float
    """The norm of the loss's gradient in the pre-activation."""


class Probes(Record):
    """Every site, in the order of the forward pass, before the first step and after the last."""

    initial: tuple[SiteProbe, ...] = ()
    final: tuple[SiteProbe, ...] = ()
