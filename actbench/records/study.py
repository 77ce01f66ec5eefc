"""Records that concern a whole study: its costs, and all that its folder holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from actbench.records.base import Record
from actbench.records.looks import Look
from actbench.records.manifest import GroupKey, Manifest
from actbench.records.runs import Environment, RunRecord, TestRecord
from actbench.tasks.metrics import Columns


class Cost(Record):
    """The time and memory of one run of an arm. In a stack, they are the run's share of the stack's."""

    step_seconds: float
    step_seconds_low: float
    step_seconds_high: float
    """The upper quartile of the step time over interleaved rounds, beside its median and its lower quartile."""
    compile_seconds: float | None = None
    inference_seconds: float | None = None
    """The time of the forward pass of one training batch."""
    peak_bytes: int | None = None
    """The peak memory on one device, by the compiler's account."""
    allocator_bytes: int | None = None
    """The peak memory by the allocator's account, where the device has an allocator that counts."""
    timed_stack_size: int = 1
    timed_devices: int = 1
    examples_per_second: float | None = None
    tokens_per_second: float | None = None
    matrix_rate_share: float | None = None
    """The run's FLOPs per second, over those of a large matrix product on the same devices."""
    rounds: tuple[float, ...] = ()
    """The seconds per step in each round. All arms of a profile were timed in the same rounds."""


class RungCost(Record):
    """The cost that a plan expects of one model's runs on one rung, from its first arm."""

    group_key: GroupKey
    seconds_per_step: float
    """The time that the whole machine spends on one run's step, with the step's share of the evaluations."""
    peak_bytes: int
    measured: bool
    """Whether the step was timed. If it would have taken too long, both figures follow from its FLOPs and shapes."""
    device: str


class Profile(Record):
    """Costs that were measured side by side, by each arm's `cost_key`."""

    environment: Environment
    memory_method: str
    costs: dict[str, Cost]


@dataclass(frozen=True)
class Study:
    """All that a study folder holds about its latest config, which is all that analysis may use."""

    manifest: Manifest
    runs: Mapping[str, RunRecord]
    """The records by run ID. A run that is absent is pending."""
    profile: Profile | None = None
    looks: tuple[Look, ...] = ()
    tests: Mapping[tuple[str, str], TestRecord] = field(default_factory=dict)
    """The test scores of every look's runs, by test fingerprint and run ID."""
    test_examples: Callable[[str, str], Columns | None] = lambda fingerprint, run_id: None
    """Returns the per-example scores for a test fingerprint and a run ID, or None if they are missing."""
    damaged: tuple[str, ...] = ()
    """Files that could not be read, relative to the folder. Their runs count as pending."""
    missing_looks: int = 0
    """How many looks the ledger lacks, at least. `looks` includes those of which a copy is left."""
    unknown_looks: int = 0
    """How many of the missing looks have no copy either."""
    folder: str | None = None
    """The path that commands should name, if the study can be continued there."""

    @property
    def look_count(self) -> int:
        """The number of looks at the test set. It is a lower bound if some are missing from the ledger."""
        return len(self.looks) + self.unknown_looks
