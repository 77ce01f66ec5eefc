"""Costs each arm of a plan on the plan's cards, with the programs and the packing that `run` would use there."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import jax

from actbench import activity
from actbench.errors import ActbenchError, InputError, brief
from actbench.forecast.packs import PackCost, card_bytes, pack_cost
from actbench.records.study import ArmForecast
from actbench.runtime import thread_pool
from actbench.study.arms import PlannedArm
from actbench.study.estimate import Estimator, Subject
from actbench.study.plan import Plan
from actbench.study.specs import OBSERVED
from actbench.target import local_cores
from actbench.training import packing
from actbench.training.cost import device_bytes
from actbench.training.program import Program
from actbench.training.programs import Programs

_MOST_AT_ONCE = 4
"""The most arms that compile at once. Each takes a gigabyte or two of this machine's memory."""


@dataclass(frozen=True)
class CostedArm:
    subject: Subject
    cost: PackCost
    data_bytes: int
    """The data that every card holds."""
    forecast: ArmForecast


class Costing:
    """Costs the arms of one plan. The constructor compiles nothing, and refuses arms that cannot be costed.

    Attributes:
        estimator: Gives the study's hours, once all its arms have been costed.
        warnings: A sentence for each small model that would leave some cards idle.
    """

    def __init__(self, plan: Plan) -> None:
        for arm in plan.arms:
            if (arm.trials[arm.record.swap.key].spec.behaviour or "").startswith(OBSERVED):
                raise InputError(
                    f"{arm.record.label} calls code outside XLA, through a callback or a foreign function, whose time "
                    "cannot be estimated. Write it in jax.numpy, or leave it out of the forecast with --set."
                )
        self._plan, self._programs = plan, Programs(plan.manifest)
        self.estimator = Estimator(plan, self._programs)
        self._costs: dict[tuple[str, int, int], PackCost] = {}
        self.warnings = list(dict.fromkeys(text for each in self.estimator.subjects for text in self._division(each)))

    def arms(self, chosen: Iterable[int]) -> list[CostedArm]:
        """Cost the arms at these positions of the plan, and give the estimator their paces."""
        subjects = [(self._plan.arms[index], self.estimator.subjects[index]) for index in chosen]
        alike = [self._alike(subject) for _, subject in subjects]
        self._compile(
            [(each, program) for (_, each), one in zip(subjects, alike, strict=True) for program in (each.program, one)]
        )
        return [self._costed(*pair, program) for pair, program in zip(subjects, alike, strict=True)]

    def _alike(self, subject: Subject) -> Program:
        """Return the arm's program in the layout that its whole group can be compared in. That is mostly its own."""
        group = [other for other in self.estimator.subjects if other.arm.group_key == subject.arm.group_key]
        return self._programs.alike([other.program.workload for other in group])[group.index(subject)]

    def _compile(self, wanted: Sequence[tuple[Subject, Program]]) -> None:
        lacking = {key: pair for pair in wanted if (key := _key(*pair)) not in self._costs}
        pool = thread_pool(min(local_cores(), _MOST_AT_ONCE))
        try:
            futures = [(key, pool.submit(self._cost, *pair)) for key, pair in lacking.items()]
            for key, future in activity.counted(f"compiling for the {self._plan.target.name}", futures):
                self._costs[key] = future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _cost(self, subject: Subject, program: Program) -> PackCost:
        """Cost a copy of the program, so that its traces are freed before the next arm's are made."""
        copy = Programs(self._plan.manifest).of(program.workload, (program.stack_size, program.devices))
        try:
            return pack_cost(copy, subject.job)
        except ActbenchError:
            raise
        except Exception as error:
            cause = f"{subject.arm.label} cannot be compiled for the {program.target.name}: {brief(error)}"
            raise ActbenchError(cause) from error

    def _costed(self, arm: PlannedArm, subject: Subject, alike: Program) -> CostedArm:
        program, cost = subject.program, self._costs[_key(subject, subject.program)]
        data = program.workload.data
        data_bytes = data.resident_bytes + (arm.dataset.test.nbytes if arm.dataset.test and not data.streamed else 0)
        memory = card_bytes(program, cost, subject.side_by_side, data_bytes)
        subject.timed = cost.pace
        subject.peak_bytes = (cost.kept_bytes + cost.working_bytes) // max(1, program.lanes // program.devices)
        forecast = ArmForecast(
            packing="fsdp" if program.placement.shards_state else program.environment.packing,
            devices=program.devices,
            stack_size=program.lanes,
            packs_at_once=subject.side_by_side,
            memory_bytes=memory,
            fits=memory <= program.target.memory_bytes,
            step_seconds=cost.pace.step / program.lanes,
            communication_seconds=cost.communication_seconds / program.lanes,
            compared_seconds=self._costs[_key(subject, alike)].pace.step / alike.lanes,
        )
        return CostedArm(subject, cost, data_bytes, forecast)

    def _division(self, subject: Subject) -> Iterator[str]:
        """Refuse a size that does not divide over the cards. Where a run is too small to need them, only warn."""
        program, execution = subject.program, self._plan.manifest.settings.execution
        train, cards = program.workload.train, program.target.device_count
        if execution.packing == "solo":
            yield from [f"execution.packing='solo' trains on one of the {cards} cards."] * (cards > 1)
        elif program.stack_size:
            if program.devices < cards:
                raise InputError(
                    f"execution.stack_size={program.lanes} does not divide over {cards} cards. Set "
                    f"execution.stack_size={_rounded_up(program.lanes, cards)}."
                )
        elif train.micro_batch % cards:
            batch = f"train.batch_size={train.batch_size}"
            if train.accumulate > 1:
                batch = f"the micro-batch of {train.micro_batch} ({batch} over train.accumulate={train.accumulate})"
            problem = f"{subject.arm.setting}: {batch} does not divide over {cards} cards"
            fix = f"Set train.batch_size={_rounded_up(train.batch_size, cards * train.accumulate)}"
            if execution.packing == "auto" and packing.filling(program.workload.counts.flops) > 1:
                yield f"{problem}, so a run uses {program.devices}. {fix} to use them all."
            else:
                raise InputError(f"{problem}. {fix}, or take a number of cards that divides {train.micro_batch}.")
        elif program.placement.shards_state:
            _require_divided_weights(subject, cards)


def _require_divided_weights(subject: Subject, cards: int) -> None:
    """Refuse FSDP where most of the weights would stay whole on every card, because none of their axes divides."""
    weights = subject.program.network.abstract_weights()
    whole = [array for array in jax.tree.leaves(weights) if array.ndim > 1 and all(n % cards for n in array.shape)]
    if 2 * device_bytes(whole) > device_bytes(weights):
        shape = " × ".join(f"{n:,}" for n in max(whole, key=lambda array: array.size).shape)
        raise InputError(
            f"{subject.arm.label}: its weights do not divide over {cards} cards. The largest of those that would stay "
            f"whole is {shape}. Give the model a width that is a multiple of {cards}, or take another number of cards."
        )


def _rounded_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _key(subject: Subject, program: Program) -> tuple[str, int, int]:
    return subject.arm.cost_key, program.stack_size or 0, program.devices
