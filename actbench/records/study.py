"""Records that concern a whole study: its costs, and all that its folder holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from actbench.records.base import Record
from actbench.records.looks import Look
from actbench.records.manifest import Manifest, Place
from actbench.records.runs import Environment, RunRecord, TestRecord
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
    rounds: tuple[float, ...] = ()
    """The seconds per step in each round. All arms of a profile were timed in the same rounds."""


class RungCost(Record):
    """What a plan expects of one model's runs on one rung, from its first arm."""

    place: Place
    seconds_per_step: float
    """Of the whole machine for one run's step, with its share of the evaluations."""
    peak_bytes: int
    measured: bool
    """Otherwise a step would have taken too long to time, and both figures follow from its FLOPs and its shapes."""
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
    """By run ID. A run that is absent is pending."""
    profile: Profile | None = None
    looks: tuple[Look, ...] = ()
    tests: Mapping[tuple[str, str], TestRecord] = field(default_factory=dict)
    """By test fingerprint and run ID, for the runs of every look."""
    test_examples: Callable[[str, str], Columns | None] = lambda fingerprint, run_id: None
    """Per-example scores for a test fingerprint and a run ID, or None if they are missing."""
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
