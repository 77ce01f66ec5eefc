"""The activations of a config, baselines included: resolving their names, and refusing duplicates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from actbench.activations import ACTIVATIONS, Activation
from actbench.config import Settings
from actbench.errors import InputError, concerning, unknown
from actbench.records import digest
from actbench.resolve import resolve


@dataclass(frozen=True)
class Candidate:
    text: str
    """The activation as the config spells it."""
    activation: Activation
    baseline: bool
    ranges: Mapping[str, tuple[float, float]]
    """The knobs that tuning varies."""

    @property
    def key(self) -> str:
        return digest([self.activation.identity, self.ranges])


def resolve_candidates(settings: Settings) -> list[Candidate]:
    """One for each of `activations`, in order."""
    activations = {text: _resolved(text, "activations") for text in settings.activations}
    _check_names(activations)
    baselines = {_arm_named(text, activations, "baselines") for text in settings.baselines or settings.activations[:1]}
    ranges = {_arm_named(text, activations, "tune.knobs"): knobs for text, knobs in settings.tune.knobs.items()}
    seen: dict[str, Candidate] = {}
    for text, activation in activations.items():
        candidate = Candidate(text, activation, text in baselines, ranges.get(text, {}))
        with concerning(f"tune.knobs[{text!r}]"):
            _check_ranges(candidate)
        if (first := seen.setdefault(candidate.key, candidate)) is not candidate:
            raise InputError(f"activations has a duplicate: {first.text!r} and {text!r} are the same arm")
    return list(seen.values())


def _resolved(text: str, key: str) -> Activation:
    with concerning(key):
        return resolve(text)


def _check_names(activations: Mapping[str, Activation]) -> None:
    """A name stands for its activation in every table, so it may not be another arm's, nor a built-in's."""
    taken = {*activations, *(name for name, found in ACTIVATIONS.items() if found.reserved)}
    for name in filter(None, (activation.name for activation in activations.values())):
        if name in taken:
            raise InputError(f"activations: the name {name!r} is taken by another activation. Choose another.")
        taken.add(name)


def _arm_named(text: str, activations: Mapping[str, Activation], key: str) -> str:
    """The arm that is spelled or named like this, or else the only one that means the same."""
    for spelled, activation in activations.items():
        if text in (spelled, activation.name):
            return spelled
    identity = _resolved(text, key).identity
    same: Sequence[str] = [name for name, activation in activations.items() if activation.identity == identity]
    if len(same) != 1:
        raise InputError(f"{key}: {text!r} is not an arm. Spell it as in activations: {', '.join(activations)}.")
    return same[0]


def _check_ranges(candidate: Candidate) -> None:
    for name, (low, high) in candidate.ranges.items():
        if name not in candidate.activation.knobs:
            raise unknown("knob", name, candidate.activation.knobs)
        if not low < high:
            raise InputError(f"the range of {name} must be [low, high] with low < high, not [{low:g}, {high:g}]")
        for end in (low, high):
            candidate.activation.with_knobs({name: end})
