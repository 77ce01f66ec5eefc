"""Records that concern a whole study: its costs, and all that its folder holds."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from actbench.config import TrainSettings
from actbench.records.base import Record
from actbench.records.looks import Look
from actbench.records.manifest import GroupKey, Manifest
from actbench.records.runs import Environment, RunRecord, TestRecord
from actbench.tasks.metrics import Columns

SIGN_TEST_LEVEL = 0.01
"""The level of a time ratio's interval. It is low because a ratio near its limit is tested up to four times."""
UNTIMED = {"load": "other processes kept the cores busy", "disagreement": "repeated timings of one step disagreed"}
_QUARTILES_APART = 2
"""The most that an arm's upper quartile may exceed its lower one by. On idle cloud machines it was 1.1 to 1.5."""


class Cost(Record):
    """The time and memory of one run of an arm. In a stack, they are the run's share of the stack's."""

    step_seconds: float | None = None
    step_seconds_low: float | None = None
    step_seconds_high: float | None = None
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
    untimed: Literal["load", "disagreement"] | None = None
    """Why there are no times, if the machine was too busy to measure them. `UNTIMED` has the reasons in words."""

    def checked(self) -> "Cost":
        """Return the cost without its times if they disagree too much to be of undisturbed work."""
        if not (self.step_seconds_low and self.step_seconds_high):
            return self
        if self.step_seconds_high <= _QUARTILES_APART * self.step_seconds_low:
            return self
        kept = {"compile_seconds", "peak_bytes", "allocator_bytes", "timed_stack_size", "timed_devices"}
        return Cost(**self.model_dump(include=kept, exclude_unset=True), untimed="disagreement")

    def ratio_by_round(self, other: "Cost") -> tuple[float, float, float]:
        """Return the median of the ratios to another arm within a round, between the ends of its interval.

        The interval is the sign test's at `SIGN_TEST_LEVEL`, which a few disturbed rounds do not move.
        """
        ratios = sorted(ours / theirs for ours, theirs in zip(self.rounds, other.rounds, strict=False))
        tails = itertools.accumulate(math.comb(len(ratios), count) for count in range(len(ratios)))
        outside = max(0, sum(tail / 2 ** len(ratios) <= SIGN_TEST_LEVEL / 2 for tail in tails) - 1)
        middle = math.sqrt(ratios[len(ratios) // 2] * ratios[(len(ratios) - 1) // 2])
        return ratios[outside], middle, ratios[-1 - outside]


class RungCost(Record):
    """The cost that a plan expects of one model's runs on one rung, in a new folder."""

    group_key: GroupKey
    least_seconds: float
    most_seconds: float
    peak_bytes: int | None
    """The peak memory of one run of the first arm, by the compiler's account."""
    measured: bool
    """Whether the first arm was timed. If not, the times are a forecast's, or follow from its FLOPs."""


class TimeEstimate(Record):
    """The wall time that is left of a study on one machine. It decides nothing, and no folder stores it."""

    least_seconds: float
    """The time if no grid grows and no seed is added, without the look at the test set."""
    most_seconds_without_test: float
    most_seconds: float
    """The time if tuning and the seeds all reach their caps, with the look at the test set."""
    device: str
    cores: int | None
    """The number of cores, if the device is a CPU."""
    untimed: tuple[str, ...] = ()
    """The models that could not be timed, and whose time follows from their FLOPs."""
    rungs: tuple[RungCost, ...] = ()


class ArmForecast(Record):
    """The estimated cost of one arm on other cards."""

    packing: Literal["solo", "stacked", "sharded", "fsdp"]
    devices: int
    """The number of cards that a run or a stack is divided over."""
    stack_size: int
    packs_at_once: int
    """The number of runs or stacks that share those cards."""
    memory_bytes: int
    """The most that one card holds, with the data and the best weights, in training or in evaluation."""
    fits: bool
    step_seconds: float
    """The time of a step. In a stack, it is one run's share of the stack's."""
    communication_seconds: float
    """The part of that time that the cards spend waiting for each other."""
    compared_seconds: float
    """The time of a step where all arms of the comparison group are stacked alike, from which ratios are taken."""


class Forecast(Record):
    """Estimates of the arms' costs on one machine of cards, by each arm's `cost_key`. They decide nothing."""

    on: str
    """The cards, as `--on` spells them."""
    device: str
    devices: int
    memory_limit_bytes: int
    """What JAX may allocate on one card."""
    arms: dict[str, ArmForecast]


class Fix(Record):
    """Changes under which the arms of a rung, or of a study without rungs, were found to fit their cards."""

    rung: str | None
    on: str
    changes: dict[str, bool | int | str]
    """The new values by config key. On a ladder, those of `train` belong into the rung."""
    largest: ArmForecast
    """The cost then of the arm that takes the most memory."""
    warnings: tuple[str, ...] = ()
    """What planning warns of only under these changes."""


@dataclass(frozen=True)
class CardOutlook:
    """What a plan for other cards adds to an `Outlook`."""

    forecast: Forecast
    whole: TimeEstimate
    """The time of the whole study, in a new folder."""
    lacks_data: bool
    """Whether tokens stood in for data that is missing."""
    fixes: tuple[Fix, ...]


@dataclass(frozen=True)
class Resolved:
    """A plan's manifest, with the training settings that followed from the data."""

    manifest: Manifest
    train: TrainSettings
    """The first arm's settings, with its length in steps and its amount of evaluation."""


@dataclass(frozen=True)
class Outlook:
    """What `run` would do in a folder."""

    resolved: Resolved
    new: int
    reused: int
    awaiting_selection: int
    """The new runs whose settings depend on unfinished tuning. Some of them may turn out to exist already."""
    estimate: TimeEstimate
    cards: CardOutlook | None = None
    """The forecast, if the plan is for other cards. `estimate` is then for those too."""


class Profile(Record):
    """Costs that were measured side by side, by each arm's `cost_key`."""

    environment: Environment
    memory_method: str
    costs: dict[str, Cost]

    def has_timed(self, cost_key: str) -> bool:
        return cost_key in self.costs and not self.costs[cost_key].untimed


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
    forecast: Forecast | None = None

    @property
    def look_count(self) -> int:
        """The number of looks at the test set. It is a lower bound if some are missing from the ledger."""
        return len(self.looks) + self.unknown_looks
