"""What probes measure inside a network."""

from actbench.records.base import Record

TINY_SLOPE = 0.01
"""A slope of smaller magnitude counts as saturated."""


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


class Histogram(Record):
    edges: tuple[float, ...]
    shares: tuple[float, ...]
    curve: tuple[float | None, ...]
    """The activation at each edge."""


class SiteView(Record):
    """A site at initialisation, as `actbench probe` shows it. None stands for a figure that is not finite."""

    site: str
    dead: float | None
    saturated: float | None
    sparse: float | None
    mean: float | None
    variance: float | None
    second_moment: float | None
    grad_norm: float | None
    median_second_moment: float | None = None
    """Of the median example. A few large examples can hold the mean up while all others fade."""
    predicted_second_moment: float | None = None
    """In an infinitely wide network with the same inputs."""
    histogram: Histogram | None = None


class ArmView(Record):
    ablation: str | None
    model: str
    activation: str
    name: str | None = None
    """The activation's `name=`, if it was given one."""
    init: str
    seed: int
    examples: int
    sites: tuple[SiteView, ...]
    no_theory: str | None
    """Why nothing is predicted."""
    problems: tuple[str, ...]
