"""Finds the arms of a released study whose matched steps were set from a timing that a stall had bent.

Those releases used whatever the clock said. The study's profile is a second measurement of the same ratios.
"""

from collections.abc import Callable, Iterator, Mapping

from actbench.records import Arm, Cost, Manifest, Profile, RunRecord

_MOST_OFF = 1.25
"""The factor by which two sound measurements of a ratio may differ. They are often from different processes."""


def bent_arms(manifest: Manifest, profile: Profile | None, record: Callable[[str], RunRecord | None]) -> Iterator[Arm]:
    """Yield the arms whose steps the profile, as it was stored, contradicts. `record` reads a run by its ID."""
    costs = profile.costs if profile else {}
    for arms in manifest.groups().values():
        for first, arm in ((first, arm) for first in manifest.baselines(arms)[:1] for arm in arms if arm is not first):
            ours, theirs = costs.get(arm.cost_key), costs.get(first.cost_key)
            if not (profile and arm.timing == "measured" and ours and theirs and ours.rounds and theirs.rounds):
                continue
            run = record(arm.swap.run_id(manifest.settings.seeds[0]))
            is_same_device = run is None or run.environment.device == profile.environment.device
            if is_same_device and _contradicts(ours, theirs, arm.steps, first.steps):
                yield arm


def _contradicts(ours: Cost, theirs: Cost, steps: int, first_steps: int) -> bool:
    """A steady profile must rule the steps out. One that shows a busy machine does so unless it confirms them."""
    high, _, low = (max(1, first_steps / ratio) for ratio in ours.ratio_by_round(theirs))
    least, most = (steps - 0.5) / _MOST_OFF, (steps + 0.5) * _MOST_OFF
    if ours.checked().untimed or theirs.checked().untimed:
        return not least <= low <= high <= most
    return high < least or low > most


def without_bent(ratios: Mapping[str, float], manifest: Manifest, bent: list[Arm]) -> dict[str, float]:
    """Return the stored ratios without those that give a bent arm its steps.

    Their keys follow from a plan that the folder no longer holds, so they are recognised by their values. A ratio of
    exactly 1 is a baseline's to itself.
    """
    steps = [(manifest.baselines(manifest.groups()[arm.group_key])[0].steps, arm.steps) for arm in bent]
    return {
        key: ratio
        for key, ratio in ratios.items()
        if ratio == 1 or not any(max(1, round(written / ratio)) == own for written, own in steps)
    }
