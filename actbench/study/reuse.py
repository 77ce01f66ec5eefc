"""Which of a folder's runs a plan may reuse. docs/study-folder.md gives the rules.

A plan's keys come from the config and the plugins' source text. Here each is replaced by the key under which this
folder holds the same computation, or by a new one if the folder holds another computation under it.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from actbench.records import Arm, KeyUse, Manifest, RunRecord, digest
from actbench.runtime import fixed_settings
from actbench.store import StudyFolder
from actbench.store.key_uses import read_key_uses
from actbench.study import behaviour
from actbench.study.arms import PlannedArm
from actbench.study.backlog import backlog
from actbench.study.mends import FAULTS
from actbench.training.program import Program
from actbench.training.workload import Job, Workload


class _Keyed(NamedTuple):
    arm: PlannedArm
    uses: list[KeyUse]


@fixed_settings()
def reusing(
    manifest: Manifest, arms: Sequence[PlannedArm], folder: StudyFolder, stored: Manifest | None
) -> tuple[Manifest, tuple[PlannedArm, ...]]:
    """The manifest and the arms with this folder's keys. `stored` is the folder's latest manifest."""
    if not any(workload.sources or workload.mends for arm in arms for workload, _ in arm.setups.values()):
        return manifest, tuple(arms)
    keys = _Keys(folder, stored, manifest)
    keyed, warnings = [keys.of(arm) for arm in arms], []
    for model in dict.fromkeys(arm.record.model_index for arm in arms if _workload(arm).mends):
        # A model's runs are paired across its arms and ablations, so they take a mend all together or not at all.
        own = [index for index, arm in enumerate(arms) if arm.record.model_index == model]
        unmended = [keys.of(arms[index], mended=False) for index in own]
        if not any(keys.has_runs(use.key) for each in unmended for use in each.uses if keys.lacks_mend(use)):
            continue
        if any(keys.has_runs(use.key) for index in own for use in keyed[index].uses if use.mends):
            continue  # The model has taken the mend already.
        faults = {FAULTS[mend]: None for index in own for mend in _workload(arms[index]).mends}
        older = f"The runs of {arms[own[0]].record.model} by an earlier version {' and '.join(faults)}."
        if asks_nothing_new(_with(manifest, unmended), folder, stored):
            for index, each in zip(own, unmended, strict=True):
                keyed[index] = each
            warnings.append(f"{older} They are kept. To correct them, run the config in a new folder.")
        else:
            warnings.append(f"{older} They cannot be paired with new runs, so they are trained again under new IDs.")
    manifest = _with(manifest, keyed)
    warnings += _changes(stored, manifest, arms)
    return manifest.model_copy(update={"warnings": (*manifest.warnings, *warnings)}), tuple(each.arm for each in keyed)


def asks_nothing_new(manifest: Manifest, folder: StudyFolder, stored: Manifest | None) -> bool:
    """Whether every run that is still to train was part of the folder's latest config too."""
    seeds = (*stored.settings.seeds, *stored.settings.tuning_seeds) if stored else ()
    known = {trial.key for arm in stored.arms for trial in (arm.swap, *arm.trials)} if stored else ()
    return all(run.trial.key in known and run.seed in seeds for run in backlog(folder, manifest).due)


class _Keys:
    def __init__(self, folder: StudyFolder, stored: Manifest | None, manifest: Manifest) -> None:
        self._folder, self._execution = folder, manifest.settings.execution
        self._uses = list(dict.fromkeys([*read_key_uses(folder.path), *(stored.key_uses if stored else ())]))
        self._stored = {arm.swap.key: arm for arm in stored.arms} if stored else {}
        self._runs: dict[str, list[str]] = {}
        for run_id in sorted(folder.begun_runs()):
            self._runs.setdefault(run_id.partition("-")[0], []).append(run_id)
        self._behaviours: dict[Workload, str] = {}
        self._carried: dict[tuple[str | None, str | None], bool] = {}
        self._mendable: set[str] = set()

    def has_runs(self, key: str) -> bool:
        return key in self._runs

    def lacks_mend(self, use: KeyUse) -> bool:
        """Whether a mend would change the runs of this key, and is not in force for them."""
        return use.source_key in self._mendable and not use.mends

    def of(self, arm: PlannedArm, mended: bool = True) -> _Keyed:
        record, shared = arm.record, _workload(arm)
        if not any(workload.sources or workload.mends for workload, _ in arm.setups.values()):
            return _Keyed(arm, [])
        self._mendable.update(arm.specs if shared.mends else ())
        in_force = functools.cache(lambda workload: workload if mended else dataclasses.replace(workload, mends=()))

        def wanted(key: str, setup_key: str) -> KeyUse:
            workload, hyperparameters = arm.setups[setup_key]
            if workload.sources and workload not in self._behaviours:
                self._behaviours[workload] = behaviour.behaviour(workload, hyperparameters)
            found, mends = self._behaviours.get(workload), in_force(workload).mends
            tracer = behaviour.tracer() if found else ""
            return KeyUse(key=key, spec=arm.specs[key], source_key=key, behaviour=found, mends=mends, tracer=tracer)

        trials = sorted((record.swap, *record.trials), key=lambda trial: trial.learning_rate)
        asked = {trial.key: wanted(trial.key, trial.key) for trial in trials}
        for trial in trials:
            workload, job = arm.job(trial, 0)
            self._try_carrying(asked[trial.key], in_force(workload), job)
        cost = wanted(record.cost_key, record.swap.key)
        has_changed = (bool(shared.sources) and _differs(self._stored.get(record.swap.key), record)) or any(
            use.source_key == cost.key and use.behaviour != cost.behaviour and not self._is_carried(use, cost)
            for use in self._uses
        )
        uses = {key: self._resolved(use, has_changed) for key, use in (asked | {cost.key: cost}).items()}
        swap, *tuning = (
            trial.model_copy(update={"key": uses[trial.key].key, "signature": uses[trial.key].signature})
            for trial in (record.swap, *record.trials)
        )
        config = shared.model_config
        is_own = config.model.family.source or config.activation.definition.source
        forward = (behaviour.tracer(), behaviour.forward_behaviour(config)) if is_own else None
        changes = {"swap": swap, "trials": tuple(tuning), "cost_key": uses[cost.key].key, "forward": forward}
        setups = {uses[key].key: (in_force(workload), values) for key, (workload, values) in arm.setups.items()}
        return _Keyed(
            PlannedArm(record.model_copy(update=changes), arm.dataset, setups, arm.programs), list(uses.values())
        )

    def _resolved(self, asked: KeyUse, has_changed: bool) -> KeyUse:
        """`has_changed` says that runs which this source gave before are known to have computed something else."""
        for use in self._uses:
            is_same = use.behaviour == asked.behaviour or self._is_carried(use, asked)
            if is_same and (use.spec, use.mends) == (asked.spec, asked.mends):
                return asked.model_copy(update={"key": use.key})
        signatures = {record.signature for record in self._records(asked.key)}
        is_ours = bool(signatures) and signatures == {asked.signature} != {None}
        is_older = signatures <= {None} and not has_changed and not (asked.mends and self.has_runs(asked.key))
        is_free = (is_ours or is_older) and all(use.key != asked.key for use in self._uses)
        other = digest([asked.spec, asked.signature])
        return asked if is_free and not self.has_runs(other) else asked.model_copy(update={"key": other})

    def _try_carrying(self, asked: KeyUse, workload: Workload, job: Job) -> None:
        """After an upgrade, unchanged source may trace differently. It keeps its runs if it reproduces one of them."""
        is_known = any((use.spec, use.signature) == (asked.spec, asked.signature) for use in self._uses)
        if is_known or any((use.source_key, use.tracer) == (asked.source_key, asked.tracer) for use in self._uses):
            return  # These versions have traced this source before, so a difference is not their doing.
        for use in self._uses:
            pair = use.signature, asked.signature
            if _may_carry(use, asked) and pair not in self._carried:
                for record in [record for record in self._records(use.key) if record.status == "done"][:1]:
                    program = Program(workload, execution=self._execution)
                    self._carried[pair] = behaviour.reproduces(
                        program, dataclasses.replace(job, seed=record.seed), record
                    )

    def _is_carried(self, use: KeyUse, asked: KeyUse) -> bool:
        return _may_carry(use, asked) and self._carried.get((use.signature, asked.signature), False)

    def _records(self, key: str) -> list[RunRecord]:
        records = map(self._folder.run, self._runs.get(key, ()))
        return [record for record in records if record and record.status != "crashed"]


def _may_carry(use: KeyUse, asked: KeyUse) -> bool:
    return (use.source_key, use.mends) == (asked.source_key, asked.mends) and use.tracer != asked.tracer


def _workload(arm: PlannedArm) -> Workload:
    return arm.setups[arm.record.swap.key][0]


def _with(manifest: Manifest, keyed: Sequence[_Keyed]) -> Manifest:
    uses = tuple(dict.fromkeys(use for each in keyed for use in each.uses))
    return manifest.model_copy(update={"arms": tuple(each.arm.record for each in keyed), "key_uses": uses})


def _differs(before: Arm | None, now: Arm) -> bool:
    """Whether the size or the curve gives a change away. That is all that an older folder knows of its plugins."""
    if before is None or before.swap.signature:
        return False
    if before.params != now.params:
        return True
    old, new = before.shape, now.shape
    if not (old and new and old.z == new.z):
        return False
    was, is_now = (np.array([*shape.value, *shape.slope], float) for shape in (old, new))
    return not np.allclose(was, is_now, rtol=1e-3, atol=1e-5, equal_nan=True)


def _changes(stored: Manifest | None, manifest: Manifest, arms: Sequence[PlannedArm]) -> Iterator[str]:
    """Name each arm whose keys have changed although its config and its data have not."""
    fields = {"train", "init", "budget", "ablations", "ladder"}
    if stored is None or stored.settings.model_dump(include=fields) != manifest.settings.model_dump(include=fields):
        return
    if (stored.data.fingerprint, stored.data.metrics) != (manifest.data.fingerprint, manifest.data.metrics):
        return
    earlier = {arm.label: arm for arm in stored.arms}
    behaviours = {use.key: use.behaviour for use in (*stored.key_uses, *manifest.key_uses)}
    for arm, planned in zip(manifest.arms, arms, strict=True):
        before = earlier.get(arm.label)
        if not (before and _workload(planned).sources and before.swap.key != arm.swap.key):
            continue
        if before.steps != arm.steps and arm.timing:
            continue
        # A mend changes keys too, and has its own warning.
        if before.swap.key in behaviours:
            has_changed = behaviours[before.swap.key] != behaviours[arm.swap.key]
        else:
            has_changed = before.swap.key != planned.record.swap.key or _differs(before, arm)
        if has_changed:
            yield f"The code of {arm.label} has changed since this folder's last runs, so those are not reused."
