"""Finds settings under which arms that do not fit their cards do, and confirms them by compiling.

Compiling a large model takes minutes, so the candidates are first screened by scaling the parts of the arm's memory.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from actbench.cards import CARDS, spelling_of
from actbench.config import Config
from actbench.config.section import flattened
from actbench.errors import InputError
from actbench.forecast.arms import CostedArm, Costing
from actbench.records.study import Fix
from actbench.study.plan import Plan
from actbench.target import Target
from actbench.training import packing

_MOST_TRIES = 4
_NODE = 8
"""The most cards that are proposed, since few machines have more."""
_GRADIENT_BYTES = 6
"""The working memory for each parameter that no smaller batch saves: its gradient, and a copy in bfloat16."""
_LEFT_BY_REMAT = 0.3
"""Roughly the share of a step's activations that is still held when blocks are recomputed."""

Changes = dict[str, Any]


def fixes(
    config: Config, plan: Plan, arms: Sequence[CostedArm], planner: Callable[[Config, Target], Plan]
) -> list[Fix]:
    """Return a fix for each rung on which some arm does not fit, if one is found.

    Args:
        config: The user's config.
        plan: Its plan for the cards.
        arms: The cost of each of the plan's arms.
        planner: Plans another config, or for other cards, in the same way.
    """
    too_large: dict[str | None, list[int]] = {}
    for index in sorted(range(len(arms)), key=lambda index: -arms[index].forecast.memory_bytes):
        if not arms[index].forecast.fits:
            too_large.setdefault(arms[index].subject.arm.rung, []).append(index)
    found = (_fix(config, plan, arms[indices[0]], indices, planner) for indices in too_large.values())
    return [fix for fix in found if fix]


def _fix(
    config: Config, plan: Plan, largest: CostedArm, indices: list[int], planner: Callable[[Config, Target], Plan]
) -> Fix | None:
    rung, bias, tries = largest.subject.arm.rung, 1.0, 0
    for target, changes, expected in _candidates(plan, largest):
        if expected * bias > target.memory_bytes:
            continue
        try:
            changed = planner(config.overridden(_overrides(plan, rung, changes)), target)
            costing = Costing(changed)
        except InputError:
            continue
        # The other arms are compiled only once the largest fits.
        if (found := costing.arms(indices[:1])[0].forecast).fits:
            found = max((arm.forecast for arm in costing.arms(indices)), key=lambda each: each.memory_bytes)
        if found.fits:
            new = [text for text in changed.manifest.warnings if text not in plan.manifest.warnings]
            return Fix(
                rung=rung,
                on=spelling_of(target.card, target.device_count),
                changes=changes,
                largest=found,
                warnings=tuple(new),
            )
        bias, tries = found.memory_bytes / expected, tries + 1
        if tries == _MOST_TRIES:
            break
    return None


def _overrides(plan: Plan, rung: str | None, changes: Changes) -> list[str]:
    """Spell the changes as `--set` takes them. On a ladder, those of training go into the rung."""
    own = {key: value for key, value in changes.items() if rung and key.startswith("train.")}
    overrides = [f"{key}={value}" for key, value in changes.items() if key not in own]
    if rung and own:
        ladder = plan.manifest.settings.ladder
        overrides.append(f"ladder={json.dumps({**ladder, rung: flattened(ladder[rung]) | own})}")
    return overrides


def _candidates(plan: Plan, arm: CostedArm) -> Iterator[tuple[Target, Changes, float]]:
    """Yield cards and changes with the memory that they should take, from the mildest to the most drastic."""
    program, forecast = arm.subject.program, arm.forecast
    workload, train, execution = program.workload, program.workload.train, plan.manifest.settings.execution
    changes: Changes
    lanes = max(1, program.lanes // program.devices)
    one_run = (arm.cost.kept_bytes + arm.cost.working_bytes) / lanes
    if lanes * forecast.packs_at_once > 1:
        fewer = max(1, min(lanes, int((plan.target.memory_bytes - arm.data_bytes) // one_run)))
        for size in dict.fromkeys((fewer, max(1, fewer // 2))):
            changes = {"execution.stack_size": size * program.devices} if size < lanes else {}
            changes |= {"execution.workers": 1} if forecast.packs_at_once > 1 or size < lanes else {}
            yield plan.target, changes, arm.data_bytes + size * one_run

    shares = program.devices if program.placement.shards_state else 1
    gradient = _GRADIENT_BYTES * workload.counts.params
    divisible = arm.cost.kept_bytes / lanes * shares + gradient
    working = arm.cost.working_bytes / lanes
    per_example = max(working - gradient / shares, working / 4) * program.placement.batch_shares / train.micro_batch
    is_alone = program.stack_size is None and forecast.packs_at_once == 1 and execution.packing != "solo"
    for target in _machines(plan.target):
        cards = target.device_count
        is_automatic = packing.shards_state(replace(workload, target=target), execution)
        for fsdp, remat in itertools.product({False, cards > 1 and not is_automatic}, {False, not train.remat}):
            state = divisible / (cards if fsdp or is_automatic else 1)
            for accumulate in _accumulations(train.batch_size, cards, train.accumulate):
                changes = {"execution.packing": "fsdp" if fsdp else "sharded"} if fsdp or not is_alone else {}
                changes |= {"train.accumulate": accumulate} if accumulate != train.accumulate else {}
                changes |= {"train.remat": True} if remat else {}
                activations = per_example * train.batch_size / accumulate / cards * (_LEFT_BY_REMAT if remat else 1)
                if changes or target != plan.target:
                    least = packing.least_bytes(workload) / cards
                    yield target, changes, max(least, arm.data_bytes + state + activations)


def _machines(target: Target) -> Iterator[Target]:
    """Yield these cards, then more of them, and then cards with more memory."""
    assert target.card
    larger = [card for card in CARDS.values() if card.memory_bytes > 1.1 * target.card.memory_bytes]
    counts = [target.device_count, *(count for count in (2, 4, _NODE) if count > target.device_count)]
    for card, count in itertools.product([target.card, *sorted(larger, key=lambda card: card.memory_bytes)], counts):
        yield Target.of(spelling_of(card, count))


def _accumulations(batch_size: int, cards: int, written: int) -> Iterable[int]:
    """Return the numbers of micro-batches that divide over the cards, from the written one upwards if there are any."""
    share = 0 if batch_size % cards else batch_size // cards
    valid = [count for count in range(1, share + 1) if share % count == 0]
    return [count for count in valid if count >= written] or valid[-1:]
