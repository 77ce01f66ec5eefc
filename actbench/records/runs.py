"""What training, probing and testing leave behind for one run."""

import math
from typing import Literal

from pydantic import Field

from actbench.records.base import Record

TINY_SLOPE = 0.01
"""A derivative of smaller magnitude than this counts as saturated."""


class SiteProbe(Record):
    """The measurements of one site on a fixed sample of training examples."""

    site: str
    dead: float
    """The share of units whose derivative is zero on every example."""
    saturated: float
    """The share of inputs at which the derivative is tiny."""
    sparse: float
    """The share of outputs that are exactly zero."""
    mean: float
    variance: float
    second_moment: float
    """The mean square of the pre-activation. `mean` and `variance` are of the pre-activation too."""
    grad_norm: float
    """The norm of the loss's gradient in the pre-activation."""
    lowest: float | None = None
    highest: float | None = None
    """The extremes of the pre-activation. Records of earlier releases have none."""

    @property
    def usual_range(self) -> tuple[float, float]:
        """The range of the pre-activation within three standard deviations of its mean, as outliers may reach far."""
        low, high = (self.mean + sign * 3 * math.sqrt(self.variance) for sign in (-1, 1))
        if self.lowest is None or self.highest is None:
            return low, high
        return max(low, self.lowest), min(high, self.highest)


class UsedShape(Record):
    """A hidden function at evenly spaced points, over the `usual_range` of all its sites after the last step.

    Its knobs are those with which the run started. None stands for a value that is not finite.
    """

    part: str
    """The function's label in its arm, such as "hidden" or "hidden.1"."""
    lowest: float
    highest: float
    value: tuple[float | None, ...]
    slope: tuple[float | None, ...]


class SiteOutputs(Record):
    """What one site hands to the next layer. For a gated unit that is the product of both projections."""

    site: str
    sparsity: float
    """The share of outputs that are exactly zero."""
    largest: float
    """The largest magnitude among the outputs."""
    kurtosis: float | None
    """The kurtosis of all outputs together. It is 3 for a normal distribution, and None if they are all equal."""
    loads: tuple[float, ...] = ()
    """In a layer of experts, the share of the router's choices that each expert got."""


class Thresholded(Record):
    """The validation examples' figures when every hidden site's small outputs are set to zero."""

    level: float
    """The share of a site's nonzero outputs on training examples that do not exceed the site's threshold."""
    sparsity: float
    """The share of outputs that are then zero, averaged over sites."""
    loss: float | None
    """None if it is not finite."""


class Deployment(Record):
    """The hidden activations of the selected weights in evaluation mode, on fixed validation examples."""

    n: int
    """The number of examples, or of tokens in a text."""
    sites: tuple[SiteOutputs, ...]
    unseen_sites: bool = False
    """Whether the model has further sites inside a transformation of its own. Nothing is changed then."""
    loss: float
    int8_loss: float | None = None
    fp8_loss: float | None = None
    """The loss on the same examples with every site's outputs rounded. None if it is unknown or not finite."""
    thresholded: tuple[Thresholded, ...] = ()


class Peaks(Record):
    """The largest magnitude among each hidden site's outputs over training, on one batch of validation examples."""

    step: tuple[int, ...]
    largest: dict[str, tuple[float | None, ...]]
    """A value for each step, by site in the order of the forward pass. None is one that is not finite."""


class Probes(Record):
    """The measurements of the hidden sites. `initial` and `final` are before the first step and after the last."""

    initial: tuple[SiteProbe, ...] = ()
    final: tuple[SiteProbe, ...] = ()
    deployment: Deployment | None = None
    peaks: Peaks | None = None
    shapes: tuple[UsedShape, ...] = ()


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
    lowest: float | None = None
    highest: float | None = None
    median_second_moment: float | None = None
    """The second moment of the median example. A few large examples can hold the mean up while all others fade."""
    predicted_second_moment: float | None = None
    """The second moment that an infinitely wide network would have on the same inputs."""
    histogram: Histogram | None = None


class ArmView(Record):
    ablation: str | None
    """The name of the ablation, if the arm is in one."""
    rung: str | None = None
    """The name of the ladder's rung, if the arm is on one."""
    model: str
    """The model, as the config spells it."""
    activation: str
    """The activation, as the config spells it."""
    name: str | None = None
    """The activation's `name=`, if it was given one."""
    init: str
    """The arm's initialisation rule."""
    seed: int
    """The seed of the initial weights."""
    examples: int
    """The number of training examples that were passed through the model."""
    sites: tuple[SiteView, ...]
    """The measurements at each hidden site."""
    no_theory: str | None
    """Why the theory predicts nothing for this arm, or None if it does."""
    problems: tuple[str, ...]
    """A sentence on each problem that was found."""


DIVERGENCE_FACTOR = 10
"""A run that ends with more than this many times its initial training loss has diverged."""
SPIKE_FACTOR = 3
"""A spike is a batch loss above this many times the running mean, and above a tenth of the first batch's loss."""


class Scores(Record):
    metrics: dict[str, float]
    n: int


class Curves(Record):
    """A run's learning curves, with one entry per evaluation. A diverged run's curves end before it diverged."""

    step: tuple[int, ...] = ()
    train_loss: tuple[float, ...] = ()
    """The mean batch loss since the evaluation before."""
    val: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    knobs: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    """Each learned knob by its path in the model, averaged over channels."""


class Environment(Record):
    device: str
    """The processor or card, by name."""
    backend: str
    dtype: str
    precision: str | None = None
    """What matrix products round their inputs to: float32, tf32 or bfloat16."""
    deterministic: bool = True
    packing: str
    devices: int = 1
    stack_size: int = 1
    threads: int
    versions: dict[str, str]


class RunRecord(Record):
    id: str
    status: Literal["done", "diverged", "crashed"]
    seed: int
    learning_rate: float
    environment: Environment
    signature: str | None = None
    """The signature of the run's `Computation`. It is None where the run's ID says it all."""
    val: Scores | None = None
    """The selected weights' validation scores. A diverged run has the constant predictor's, a crashed one none."""
    initial_val: Scores | None = None
    initial_knobs: dict[str, float] = Field(default_factory=dict)
    """Each of `curves.knobs` before the first step. Records of earlier releases have none."""
    initial_loss: float | None = None
    final_loss: float | None = None
    """Training loss before the first step and after the last, on one fixed sample of training examples.

    With batch normalisation: of the first batch, and the running mean of the last ones.
    """
    selected_step: int | None = None
    stopped_step: int | None = None
    """The step at which `train.patience` ended the run, or None if it trained for all its steps or diverged."""
    diverged_step: int | None = None
    max_grad_norm: float | None = None
    """The largest norm of a step's gradient, before clipping."""
    spikes: int = 0
    curves: Curves = Curves()
    outputs_digest: str | None = None
    """A digest that is equal for two runs whose last weights give identical per-example losses."""
    probes: Probes | None = None
    error: str | None = None


class TestRecord(Record):
    """A run's scores on one test set. Its per-example scores are kept beside it."""

    __test__ = False

    scores: Scores
    diverged: bool = False
    """Whether the run diverged or its test outputs were not finite. The scores are then the constant predictor's."""
