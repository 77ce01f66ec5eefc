"""What training and testing leave behind for one run."""

from typing import Literal

from pydantic import Field

from actbench.records.base import Record
from actbench.records.probes import Probes

DIVERGENCE_FACTOR = 10
"""A run that ends with more than this many times its initial training loss has diverged."""
SPIKE_FACTOR = 3
"""A spike is a batch loss above this many times the running mean, and above a tenth of the first batch's loss."""


class Scores(Record):
    metrics: dict[str, float]
    n: int


class Curves(Record):
    """One entry per evaluation. A diverged run's curves end before it diverged."""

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
    """Identifies what the user's code computed, and the mends in force. None where the run's ID says it all."""
    val: Scores | None = None
    """Of the selected weights. A diverged run has the constant predictor's scores, and a crashed one has none."""
    initial_val: Scores | None = None
    initial_loss: float | None = None
    final_loss: float | None = None
    """Training loss before the first step and after the last, on one fixed sample of training examples.

    With batch normalisation: of the first batch, and the running mean of the last ones.
    """
    selected_step: int | None = None
    diverged_step: int | None = None
    max_grad_norm: float | None = None
    """Before clipping."""
    spikes: int = 0
    curves: Curves = Curves()
    outputs_digest: str | None = None
    """Equal for two runs whose last weights give identical per-example losses."""
    probes: Probes | None = None
    error: str | None = None


class TestRecord(Record):
    """A run's scores on one test set. Its per-example scores are kept beside it."""

    __test__ = False

    scores: Scores
    diverged: bool = False
    """The scores are the constant predictor's: the run diverged, or its outputs on the test set were not finite."""
