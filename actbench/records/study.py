"""Records that concern a whole study: its costs, its looks at the test set, and all of it together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from actbench.records.base import Record, digest
from actbench.records.manifest import Manifest
from actbench.records.runs import Environment, RunRecord, Scores, TestRecord
from actbench.tasks.metrics import Columns


class Cost(Record):
    """One run of an arm, as it is trained. In a stack, its times and its memory are its share of the stack's."""

    step_seconds: float
    step_seconds_low: float
    step_seconds_high: float
    """The median and the quartiles over interleaved rounds."""
    compile_seconds: float | None = None
    inference_seconds: float | None = None
    """The forward pass of one training batch."""
    peak_bytes: int | None = None
    """On one device, by the compiler's account."""
    allocator_bytes: int | None = None
    """The same by the allocator's, where the device has one that counts."""
    timed_stack_size: int = 1
    timed_devices: int = 1
    examples_per_second: float | None = None
    tokens_per_second: float | None = None
    matrix_rate_share: float | None = None
    """Its FLOPs per second, over those of a large matrix product on the same devices."""


class Profile(Record):
    """Costs that were measured side by side, by each arm's `cost_key`."""

    environment: Environment
    memory_method: str
    costs: dict[str, Cost]


class TestedArm(Record):
    """An arm's reported runs in one stage, as a look saw them."""

    __test__ = False

    stage: str
    ablation: str | None
    model: str
    model_key: str
    activation: str
    activation_key: str
    baseline: bool
    reference: bool = False
    runs: dict[int, str]
    """Run IDs by seed."""


class Look(Record):
    """One question put to the test set."""

    test_fingerprint: str
    metric: str
    margin: float
    alpha: float
    arms: tuple[TestedArm, ...]
    constant: Scores | None = None
    """What the constant predictor scores on this test set."""
    time: str | None = None

    @property
    def key(self) -> str:
        """Equal for the same question, however the config spells and orders it."""
        runs = sorted({run for arm in self.arms for run in arm.runs.values()})
        baselines = sorted({run for arm in self.arms if arm.baseline for run in arm.runs.values()})
        return digest([runs, baselines, self.test_fingerprint, self.metric, self.margin, self.alpha])


@dataclass(frozen=True)
class Study:
    """All that a study folder holds about its latest config, which is all that analysis may use."""

    manifest: Manifest
    runs: Mapping[str, RunRecord]
    """By run ID. A run that is absent is pending."""
    profile: Profile | None = None
    looks: tuple[Look, ...] = ()
    tests: Mapping[tuple[str, str], TestRecord] = field(default_factory=dict)
    """By test fingerprint and run ID, for the runs of every look."""
    test_examples: Callable[[str, str], Columns | None] = lambda fingerprint, run_id: None
    """Per-example scores for a test fingerprint and a run ID, or None if they are missing."""
    damaged: tuple[str, ...] = ()
    """Files that could not be read, relative to the folder. Their runs count as pending."""
