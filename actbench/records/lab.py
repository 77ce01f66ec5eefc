"""What `check`, `inspect` and `design` find out about a function, as plain data. docs/lab.md explains each figure."""

from typing import Literal

from pydantic import Field, computed_field

from actbench.records.base import Record
from actbench.records.manifest import Shape

Level = Literal["fault", "warning", "note"]
Series = tuple[float | None, ...]


class Break(Record):
    """A corner with its one-sided slopes, or a jump with its one-sided values."""

    kind: Literal["corner", "jump"]
    z: float
    left: float
    right: float
    input: str = "z"
    """The input that `z` is a value of: z, or g or u for a function of two inputs."""
    held: float | None = None
    """The value of the other input, for a function of two."""


class Finding(Record):
    level: Level
    check: str
    what: str
    """What was got, and for which input."""
    cause: str = ""
    """The likely cause, and the mend."""
    z: float | None = None
    dtype: str | None = None
    knobs: dict[str, float] | None = None
    """The extreme knobs at which it was found, if not at those asked for."""
    input: str = "z"
    held: float | None = None
    """For a function of two inputs: which one `z` is a value of, and the value of the other."""


class Accuracy(Record):
    """The largest relative errors against float64."""

    dtype: str
    value: float | None
    slope: float | None
    tolerance: float


class Named(Record):
    activation: str
    """The text that spells it."""
    name: str | None = None
    """Its `name=`, if it was given one."""

    @property
    def label(self) -> str:
        return self.name or self.activation


class CheckReport(Named):
    checks: tuple[str, ...]
    """Those that were run."""
    findings: tuple[Finding, ...]
    breaks: tuple[Break, ...] = ()
    accuracy: tuple[Accuracy, ...] = ()
    scope: str = "These are mathematical checks of the code. They are no evidence that it trains better."

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return all(finding.level != "fault" for finding in self.findings)


class Point(Record):
    z: float
    value: float


class Bound(Record):
    value: float | None
    """None if there is no bound."""
    z: float | None = None
    """The input nearest to 0 that attains it, or None if it is only approached."""


class Tail(Record):
    """A function's behaviour towards one infinity."""

    limit: float | Literal["inf", "-inf", "none"]
    asymptote: tuple[float, float] | None
    """Its slope and intercept."""
    saturates_from: float | None
    """The input beyond which the slope stays tiny."""


class Anatomy(Record):
    """A pointwise function, or a gated unit's gate. Lists hold the entries nearest to 0."""

    domain: tuple[tuple[float | None, float | None], ...]
    """Intervals, with None for an infinite end."""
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
    """The output for a standard normal input. None stands for an integral that is not finite."""

    mean: float | None
    second_moment: float | None
    variance: float | None
    gain: float | None
    zero_share: float | None
    mean_squared_slope: float | None


class FixedPoint(Record):
    second_moment: float
    slope: float
    stability: Literal["stable", "unstable", "neutral"]


class Edge(Record):
    """A point on the edge of chaos."""

    weight_variance: float
    bias_variance: float
    second_moment: float
    map_slope: float
    """The slope of the second-moment map there. The fixed point attracts if it is below 1."""


class Propagation(Record):
    """One initialisation of a deep plain network, entered with second moment 1."""

    init: str
    weight_variance: float
    bias_variance: float
    fixed_points: tuple[FixedPoint, ...]
    every_point_fixed: bool
    second_moments: Series
    correlations: Series
    """At the entry and after each layer. The two inputs enter uncorrelated."""
    settles_at: float | None
    """The second moment's limit, or None if it grows without bound."""
    gradient_factor: float | None
    """What a layer multiplies a squared gradient by at that limit."""
    phase: Literal["ordered", "critical", "chaotic", "unbounded"]
    depth_scale: float | None
    """Layers over which a correlation nears its limit e-fold. None on the edge, or if the signal dies or explodes."""


class PhaseDiagram(Record):
    weight_variances: tuple[float, ...]
    bias_variances: tuple[float, ...]
    gradient_factors: tuple[Series, ...]
    """One row per bias variance. None where the second moment grows without bound."""
    edge: tuple[Edge, ...]


class Theory(Record):
    inits: tuple[Propagation, ...]
    critical: Edge | None
    """Where `init = "critical"` starts. None if it falls back to `matched`."""
    bias_variance: float
    edges: tuple[Edge, ...]
    """The edge of chaos at that bias variance."""
    marginal_edges: tuple[Edge, ...]
    """The isolated points of the edge at which the map's slope is 1 too."""
    has_kernel: bool = True
    """If not, the kernel, the correlations and the depth scales were not computed, and are None."""
    angles: tuple[float, ...]
    kernel: Series
    """E[f(u) f(v)] for unit inputs at each angle."""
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
    kind: Literal["pointwise", "gated", "vector"]
    formula: str
    knobs: tuple[KnobRange, ...]
    minimum: Point | None
    """The global minimum, if it is attained. A gated unit shows its gate's."""
    gaussian: Gaussian
    anatomy: Anatomy | None
    anatomy_in_u: Anatomy | None = None
    """A function of two inputs has `anatomy` and `curve` in g at u = 1, and this in u at g = 1."""
    surface: Surface | None = None
    vector_facts: tuple[str, ...] = ()
    theory: Theory | None
    curve: Shape
    curvature: Series | None
    notes: tuple[str, ...] = ()
    evidence: str = "The formula and the knobs are as declared. All else is numerical evidence from samples, not proof."


class Requirement(Record):
    asked: str
    holds: bool
    found: str


class Design(Record):
    slope: str
    formula: str
    latex: str
    activation: str
    """The text that a config or `get_activation` takes."""
    closed_form: bool
    knobs: dict[str, float]
    anatomy: Anatomy
    gaussian: Gaussian
    check: CheckReport
    requirements: tuple[Requirement, ...] = ()
    notes: tuple[str, ...] = ()
    plugin: str | None = Field(default=None, exclude=True)
    """The source of a plugin file."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.check.passed and all(requirement.holds for requirement in self.requirements)
