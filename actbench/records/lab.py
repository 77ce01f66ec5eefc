"""These records hold what `check`, `inspect` and `design` find out."""

from typing import Literal

from pydantic import Field, computed_field

from actbench.records.base import Record
from actbench.records.manifest import Shape

Level = Literal["fault", "warning", "note"]
Stability = Literal["stable", "unstable", "neutral"]
Phase = Literal["ordered", "critical", "chaotic", "unbounded"]
Series = tuple[float | None, ...]


class Break(Record):
    """A corner with its one-sided derivatives, or a jump with its one-sided values."""

    kind: Literal["corner", "jump"]
    z: float
    left: float
    right: float
    input: str = "z"
    """The input that `z` is a value of: z, or g or u for a function of two inputs."""
    held: float | None = None
    """The value of the other input, for a function of two."""


class Finding(Record):
    """One fault, warning or note, with the name of the check that made it."""

    level: Level
    check: str
    what: str
    """The result that was found, and the input that gave it."""
    cause: str = ""
    """The likely cause, and how to fix it."""
    z: float | None = None
    dtype: str | None = None
    knobs: dict[str, float] | None = None
    """The extreme knob values at which the finding was made, or None if it was made at those asked for."""
    input: str = "z"
    """The input that `z` is a value of: z, or g or u for a function of two inputs."""
    held: float | None = None
    """The value of the other input, for a function of two."""


class Accuracy(Record):
    """The largest relative errors of the value and the derivative in one dtype, against float64."""

    dtype: str
    value: float | None
    slope: float | None
    tolerance: float


class Named(Record):
    activation: str
    """The text that spells the activation."""
    name: str | None = None
    """The activation's `name=`, if it was given one."""

    @property
    def label(self) -> str:
        return self.name or self.activation


class CheckReport(Named):
    """The result of `check` for one activation."""

    checks: tuple[str, ...]
    """The names of the checks that were run."""
    findings: tuple[Finding, ...]
    """Each fault, warning and note, with its `level`, its `check`, `what` was found, and the likely `cause`."""
    breaks: tuple[Break, ...] = ()
    """The function's corners and jumps."""
    accuracy: tuple[Accuracy, ...] = ()
    """The largest relative errors of the value and the derivative in each dtype, against float64."""
    scope: str = "These are mathematical checks of the code. They are no evidence that it trains better."
    """A sentence on what the checks can show."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether no finding is a fault."""
        return all(finding.level != "fault" for finding in self.findings)


class Point(Record):
    z: float
    value: float


class Bound(Record):
    """The infimum or supremum of a function."""

    value: float | None
    """The bound, or None if the function is unbounded on that side."""
    z: float | None = None
    """The input nearest to 0 that attains the bound, or None if it is only approached."""


class Tail(Record):
    """A function's behaviour towards one infinity."""

    limit: float | Literal["inf", "-inf", "none"]
    asymptote: tuple[float, float] | None
    """The slope and the intercept of the line that the function approaches, if there is one."""
    saturates_from: float | None
    """The input beyond which the derivative stays tiny."""


class Anatomy(Record):
    """The shape of a pointwise function, or of a gated unit's gate. Its lists hold the entries nearest to 0."""

    domain: tuple[tuple[float | None, float | None], ...]
    """The intervals on which the function is defined, with None for an infinite end."""
    range: tuple[Bound, Bound]
    turning_points: tuple[Point, ...]
    value_at_zero: float | None
    slope_at_zero: float | None
    slope_range: tuple[Bound, Bound]
    breaks: tuple[Break, ...]
    curvature_peak: Bound
    """The curvature of largest magnitude, away from breaks."""
    inflections: tuple[float, ...]
    left: Tail
    right: Tail
    symmetry: str | None
    homogeneity: float | None
    """The k for which f(cz) = c^k f(z) for all c > 0."""
    monotonicity: Literal["increasing", "non-decreasing", "decreasing", "non-increasing", "constant"] | None


class Gaussian(Record):
    """The statistics of the output for a standard normal input. None stands for an integral that is not finite."""

    mean: float | None
    second_moment: float | None
    variance: float | None
    gain: float | None
    zero_share: float | None
    mean_squared_slope: float | None


class FixedPoint(Record):
    """A second moment that a layer maps to itself, with the derivative of that map there."""

    second_moment: float
    slope: float
    stability: Stability


class Edge(Record):
    """A point on the edge of chaos."""

    weight_variance: float
    bias_variance: float
    second_moment: float
    map_slope: float
    """The derivative of the second-moment map there. The fixed point attracts if it is below 1."""


class Propagation(Record):
    """The path of a signal through a deep plain network under one initialisation, from second moment 1."""

    init: str
    weight_variance: float
    bias_variance: float
    fixed_points: tuple[FixedPoint, ...]
    every_point_fixed: bool
    second_moments: Series
    correlations: Series
    """The correlation of two inputs that enter uncorrelated, at the entry and after each layer."""
    settles_at: float | None
    """The second moment's limit, or None if it grows without bound."""
    gradient_factor: float | None
    """The factor by which a layer multiplies a squared gradient at that limit."""
    phase: Phase
    depth_scale: float | None
    """The layers in which a correlation's distance from its limit falls by a factor of e.

    It is None on the edge of chaos, and if the signal dies or explodes.
    """


class PhaseDiagram(Record):
    weight_variances: tuple[float, ...]
    bias_variances: tuple[float, ...]
    gradient_factors: tuple[Series, ...]
    """The gradient factors, in one row per bias variance, with None where the second moment grows without bound."""
    edge: tuple[Edge, ...]


class Theory(Record):
    """The mean-field theory of one activation."""

    inits: tuple[Propagation, ...]
    critical: Edge | None
    """The point at which `init = "critical"` starts, or None if that falls back to `matched`."""
    bias_variance: float
    edges: tuple[Edge, ...]
    """The points of the edge of chaos that have `bias_variance`."""
    marginal_edges: tuple[Edge, ...]
    """The isolated points of the edge at which the map's derivative is 1 too."""
    has_kernel: bool = True
    """Whether the kernel, the correlations and the depth scales were computed. Otherwise they are None."""
    angles: tuple[float, ...]
    kernel: Series
    """The kernel E[f(u) f(v)], for unit inputs at each of `angles`."""
    phases: PhaseDiagram | None = None


class KnobRange(Record):
    name: str
    value: float
    low: float | None
    high: float | None
    learned: bool


class Surface(Record):
    """A gated unit's value and partial derivatives on a square grid, with one row per value of u."""

    axis: tuple[float, ...]
    value: tuple[Series, ...]
    slope_g: tuple[Series, ...]
    slope_u: tuple[Series, ...]


class Inspection(Named):
    """The result of `inspect` for one activation."""

    kind: Literal["pointwise", "gated", "vector"]
    """`pointwise`, `gated` or `vector`."""
    formula: str
    """The formula, as declared."""
    knobs: tuple[KnobRange, ...]
    """Each parameter's value and range."""
    minimum: Point | None
    """The global minimum, if it is attained. A gated unit shows its gate's."""
    gaussian: Gaussian
    """The moments of the output for a standard normal input."""
    anatomy: Anatomy | None
    """The function's domain, range, derivatives, corners, tails and symmetry."""
    anatomy_in_u: Anatomy | None = None
    """The shape of f(g, u) in u at g = 1. Its `anatomy` and `curve` are in g at u = 1."""
    surface: Surface | None = None
    """A gated unit's value and partial derivatives on a grid."""
    vector_facts: tuple[str, ...] = ()
    """A vector activation's properties, as sentences."""
    theory: Theory | None
    """The fixed points, phases and edge of chaos of a deep random network."""
    curve: Shape
    """The value and the derivative on a grid."""
    curvature: Series | None
    """The second derivative on that grid."""
    notes: tuple[str, ...] = ()
    """Remarks, such as why a figure is missing."""
    evidence: str = "The formula and the knobs are as declared. All else is numerical evidence from samples, not proof."
    """A sentence on what the samples can show."""


class Requirement(Record):
    """One requirement on a design, with what was measured."""

    asked: str
    holds: bool
    found: str


class Design(Record):
    """The result of `design`: the integral of `slope`, and how it fares."""

    slope: str
    """The derivative that was asked for."""
    formula: str
    """The integral, as a formula."""
    latex: str
    """The integral, in LaTeX."""
    activation: str
    """The text that a config or `get_activation` takes."""
    closed_form: bool
    """Whether a closed form was found. Otherwise the integral is numerical."""
    knobs: dict[str, float]
    """The value of each parameter."""
    anatomy: Anatomy
    """The function's shape, as `inspect` gives it."""
    gaussian: Gaussian
    """The moments of the output for a standard normal input."""
    check: CheckReport
    """The result of `check`."""
    requirements: tuple[Requirement, ...] = ()
    """For each requirement, what was `asked`, whether it `holds`, and what was `found`."""
    notes: tuple[str, ...] = ()
    """Remarks, such as why there is no closed form."""
    plugin: str | None = Field(default=None, exclude=True)
    """The source of a plugin file."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether `check` passed and every requirement holds."""
        return self.check.passed and all(requirement.holds for requirement in self.requirements)
