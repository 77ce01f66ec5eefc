"""How the latest config's question differs from those that the folder's looks froze.

Rules, trial keys and run IDs decide whether something has changed, so another spelling or order is no change. The
frozen settings serve to name the cause. A change touches a whole comparison group, because its candidates share
their baselines and one correction for multiple tests.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from actbench.analysis.scores import ScoredArm, bracketed, grouped
from actbench.records import Look, TestedArm
from actbench.records.looks import GRID_KEYS, TRAINING_DATA, identity, is_rule

_MOST_ITEMS = 8
ModelKey = tuple[str | None, str | None, str]
"""An ablation, a rung and a model's key."""


@dataclass(frozen=True, eq=False)
class TestedModel:
    """The arms of one model in the study as written or in one ablation, in both stages, as a look saw them."""

    arms: tuple[TestedArm, ...]

    @property
    def ablation(self) -> str | None:
        return self.arms[0].ablation

    @property
    def rung(self) -> str | None:
        return self.arms[0].rung

    @property
    def text(self) -> str:
        return bracketed(self.arms[0].model, self.rung)

    @property
    def swapped(self) -> list[TestedArm]:
        return [arm for arm in self.arms if arm.stage == "swap"]

    @property
    def identity(self) -> list[str]:
        return sorted(map(identity, self.arms))

    def continues(self, other: "TestedModel") -> bool:
        """Whether both are the same model in the same ablation, though their arms or their training may differ."""
        shares_runs = {arm.trial_key for arm in self.arms} & {arm.trial_key for arm in other.arms}
        is_named_alike = self.text == other.text or model_key(self.arms[0]) == model_key(other.arms[0])
        return self.ablation == other.ablation and bool(shares_runs or is_named_alike)


def model_key(arm: TestedArm | ScoredArm) -> ModelKey:
    return arm.ablation, arm.rung, arm.model_key


def models_of(look: Look) -> dict[ModelKey, TestedModel]:
    """Group a look's arms by model. A model's key tells models apart within one look, but may differ between two."""
    arms = grouped(look.arms, model_key)
    return {key: TestedModel(tuple(found)) for key, found in arms.items()}


def changes(looks: Sequence[Look], now: Look) -> dict[ModelKey, tuple[str, ...]]:
    """For each model of `now`, keyed as by `models_of`, return a clause for each change from any earlier look."""
    models = models_of(now)
    found: dict[ModelKey, list[str]] = {key: [] for key in models}
    for look in looks:
        general, before = list(_rules(look, now)), list(models_of(look).values())
        gone = [old for old in before if not (old.arms[0].reference or any(map(old.continues, models.values())))]
        for key, model in models.items():
            found[key] += [*general, *_model(look, now, before, model, bool(general))]
            # A model that has left stays in the family of tests that the others are corrected for.
            found[key] += [f"the model {old.text} was removed" for old in gone if old.ablation == model.ablation]
    return {key: tuple(dict.fromkeys(clauses)) for key, clauses in found.items()}


def _rules(look: Look, now: Look) -> Iterator[str]:
    if look.config is None:
        yield "the config that a look froze was lost with study.json"
    if look.test_fingerprint != now.test_fingerprint:
        yield "the test data changed"
    before, rules = look.rules, now.rules
    yield from _settings(before, rules, before if look.config is None else before | rules)


def _model(look: Look, now: Look, before: Sequence[TestedModel], model: TestedModel, explained: bool) -> Iterator[str]:
    """Name what changed in one model. If a rule changed (`explained`), that accounts for other selected trials."""
    if model.identity in [old.identity for old in before]:
        return
    if old := next((old for old in before if old.continues(model)), None):
        if clauses := list(_arms(look, now, old, model)):
            yield from clauses
        elif not explained:
            is_same = old.arms[0].stops == model.arms[0].stops
            yield "tuning selected other trials" if is_same else "the seeds at which it may stop changed"
    elif model.rung and not any(old.rung == model.rung for old in before):
        yield f"the rung {model.rung} was added"
    elif any(old.ablation == model.ablation for old in before):
        yield f"the model {model.text} was added"
    else:
        yield f"the ablation {model.ablation} was added"


def _arms(look: Look, now: Look, old: TestedModel, model: TestedModel) -> Iterator[str]:
    left, retrained, retuned = old.swapped, [], []
    for arm in model.swapped:
        # An arm that kept its runs is the same arm under any name, unless it is only a twin of another.
        free = [was for was in left if was.activation not in {other.activation for other in model.arms}]
        same = [was for was in left if was.activation == arm.activation]
        same += [was for was in free if was.trial_key == arm.trial_key]
        if not same:
            yield f"{arm.activation} was added"
            continue
        left.remove(was := same[0])
        if was.baseline != arm.baseline:
            yield f"{arm.activation} became a {'baseline' if arm.baseline else 'candidate'}"
        if was.trial_key != arm.trial_key:
            retrained.append(arm.activation)
        if was.grid != arm.grid and look.config is not None:
            retuned.append(arm.activation)
    yield from (f"{arm.activation} was removed" for arm in left)

    before, config = look.config or {}, now.config or {}
    named = (("ablations", model.ablation), ("ladder", model.rung))
    own = [f"{section}.{name}" for section, name in named if before and name]
    keys = [
        key for key in before | config if before and not (is_rule(key) or key.startswith(("ablations.", "ladder.")))
    ]
    if retrained:
        causes = list(_settings(before, config, [*(key for key in keys if key not in GRID_KEYS), *own]))
        yield from causes or [f"what is trained changed for {', '.join(retrained)}"]
    if retuned:
        causes = list(_settings(before, config, [*GRID_KEYS, *own]))
        yield from causes or ([] if retrained else [f"the grid is not the one on record for {', '.join(retuned)}"])


def _settings(before: Mapping[str, JsonValue], now: Mapping[str, JsonValue], keys: Iterable[str]) -> Iterator[str]:
    for key in keys:
        if before.get(key) == now.get(key):
            continue
        if key == TRAINING_DATA:
            yield "the training data changed"
        else:
            was, value = (_shown(values[key]) if key in values else "its default" for values in (before, now))
            yield f"{key} changed" + (f" from {was} to {value}" if was != value else "")


def _shown(value: JsonValue) -> str:
    if isinstance(value, list):
        items = list(map(_shown, value))
        return f"[{', '.join(items if len(items) <= _MOST_ITEMS else [*items[:2], '...', items[-1]])}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
