"""The least and the most that a study can cost, from its plan alone."""

from collections.abc import Iterable
from dataclasses import dataclass

from actbench.config.settings import LEADING_TRIALS
from actbench.records import Arm, Manifest


@dataclass(frozen=True)
class Extent:
    runs: int
    steps: int
    flops: int


def extents(manifest: Manifest, arms: Iterable[Arm]) -> tuple[Extent, Extent]:
    """Bounds for these arms, whatever their folder holds already. Runs that two arms share count twice."""
    counted = [(arm, run_bounds(manifest, arm)) for arm in arms]
    least, most = (
        Extent(
            sum(runs[end] for _, runs in counted),
            sum(runs[end] * arm.steps for arm, runs in counted),
            sum(runs[end] * arm.steps * arm.flops for arm, runs in counted),
        )
        for end in (0, 1)
    )
    return least, most


def run_bounds(manifest: Manifest, arm: Arm) -> tuple[int, int]:
    tune, counts = manifest.settings.tune, manifest.seed_counts(arm)
    first, cap = counts[0], _most_seeds(manifest, arm)
    if not arm.trials:
        return first, cap
    trials, grid = len({trial.key for trial in arm.trials}), len({t.key for t in arm.trials if not t.spare})
    follows = tune.from_rung_below and arm.rung not in (None, next(iter(manifest.settings.ladder), None))
    start = min(grid, 2) if follows else grid
    levels = tune.seed_counts
    # A trial that joins the grid late may lead too, and each addition of seeds may give another winner.
    leading = min(trials, LEADING_TRIALS + trials - start)
    added = leading * (levels[-1] - levels[0]) + first * min(len(levels) - 1, trials - 1)
    is_swap_tried = any(trial.key == arm.swap.key for trial in arm.trials)
    return first + start * levels[0] + first * (not is_swap_tried), first + trials * levels[0] + added + cap


def _most_seeds(manifest: Manifest, arm: Arm) -> int:
    """The most reported seeds of an arm. With no candidate beside it, or no test split, that is the first count."""
    has_candidate = any(not (other.baseline or other.reference) for other in manifest.places()[arm.place])
    return manifest.seed_counts(arm)[-1 if has_candidate and manifest.data.test_fingerprint else 0]
