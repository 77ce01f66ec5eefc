"""The least and the most training that a plan may need, before any of it is known."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from actbench.config.settings import LEADING_TRIALS, REPAIRED_TUNING_SEEDS
from actbench.records import Arm, Manifest


@dataclass(frozen=True)
class Extent:
    """An amount of training."""

    runs: int
    steps: int
    flops: int | None
    """None if some arm's cannot be counted."""


def extents(manifest: Manifest, arms: Iterable[Arm], test: bool = True) -> tuple[Extent, Extent]:
    """Return the least and the most training that these arms may need in a new folder. Shared runs count twice.

    The most has every trial that `tune.extend` allows, and lets a late trial replace each leading one. With `test`, it
    also has the further seeds of a look, and the tuning seeds that a repair before it may add.
    """
    bounds = [(arm, *_run_bounds(manifest, arm, test)) for arm in arms]
    return _extent([(arm, least) for arm, least, _ in bounds]), _extent([(arm, most) for arm, _, most in bounds])


def _extent(counts: Sequence[tuple[Arm, int]]) -> Extent:
    steps = sum(runs * arm.steps for arm, runs in counts)
    flops = [runs * arm.steps * arm.flops for arm, runs in counts if arm.flops is not None]
    return Extent(sum(runs for _, runs in counts), steps, sum(flops) if len(flops) == len(counts) else None)


def _run_bounds(manifest: Manifest, arm: Arm, test: bool) -> tuple[int, int]:
    tune, counts = manifest.settings.tune, manifest.seed_counts(arm)
    first, cap = counts[0], _most_seeds(manifest, arm) if test else counts[0]
    if not arm.trials:
        return first, cap
    trials, grid = len({trial.key for trial in arm.trials}), len({t.key for t in arm.trials if not t.spare})
    follows = tune.from_rung_below and arm.rung not in (None, next(iter(manifest.settings.ladder), None))
    start = min(grid, 2) if follows else grid
    levels = tune.seed_counts if _has_candidate(manifest, arm) else tune.seed_counts[:1]
    # A trial that joins the grid late may lead too, and each addition of seeds may give another winner.
    added = min(trials, LEADING_TRIALS + min(LEADING_TRIALS, trials - start)) * (levels[-1] - levels[0])
    if test and cap > 1 and _may_add_tuning_seeds(manifest, arm):
        repaired = tune.model_copy(update={"max_seeds": max(levels[-1], REPAIRED_TUNING_SEEDS)}).seed_counts
        added, levels = added + min(trials, LEADING_TRIALS) * (repaired[-1] - levels[-1]), repaired
    added += first * min(len(levels) - 1, trials - 1)
    is_swap_tried = any(trial.key == arm.swap.key for trial in arm.trials)
    return first + start * levels[0] + first * (not is_swap_tried), first + trials * levels[0] + added + cap


def _most_seeds(manifest: Manifest, arm: Arm) -> int:
    """An arm stays at its first count of seeds if there is no candidate beside it, or no test split."""
    return manifest.seed_counts(arm)[-1 if _has_candidate(manifest, arm) and manifest.data.test_fingerprint else 0]


def _may_add_tuning_seeds(manifest: Manifest, arm: Arm) -> bool:
    is_free = manifest.settings.tune.revision > 1 and "tune.max_seeds" not in manifest.given
    return is_free and _has_candidate(manifest, arm) and manifest.data.test_fingerprint is not None


def _has_candidate(manifest: Manifest, arm: Arm) -> bool:
    return any(not (other.baseline or other.reference) for other in manifest.groups()[arm.group_key])
