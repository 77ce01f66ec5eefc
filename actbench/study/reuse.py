"""Gives each trial the key under which a folder holds its runs. docs/study-folder.md has the rules of reuse.

For built-in code, a key is a digest of the trial's spec. A user's code can change its text and compute the same, or
keep its text and compute something else. So there the folder is asked which key it has for the traced computation.
"""

from collections.abc import Iterator, Sequence

from actbench.config import ExecutionSettings
from actbench.records import Computation, Manifest, RunRecord, RunSpec, Shape, digest
from actbench.store import StudyFolder, faults, migrate
from actbench.study.specs import OBSERVED, PlannedTrial, reproduces
from actbench.translation.interpreter import FAMILY


class Keys:
    """Names trials for one folder, or for a new one if `folder` is None."""

    def __init__(self, folder: StudyFolder | None, execution: ExecutionSettings) -> None:
        self._folder, self._execution = folder, execution
        self._stored = folder.manifest() if folder and folder.exists() else None
        self._known: dict[str, list[tuple[str, Computation]]] = {}
        """The folder's keys and what each stands for, by the digest of what a config asked for."""
        self._taken: dict[str, Computation] = {}
        for key, computation in folder.computations() if folder else ():
            self._known.setdefault(computation.request, []).append((key, computation))
            self._taken.setdefault(key, computation)
        self._runs: dict[str, list[str]] = {}
        for run_id in sorted(folder.begun_runs() if folder else ()):
            self._runs.setdefault(run_id.partition("-")[0], []).append(run_id)
        self._reproduced: dict[tuple[str | None, str | None], bool] = {}
        """For an old and a new signature, whether the new code reproduced a run of the old."""

    def of_arm(self, trials: Sequence[PlannedTrial], params: int, shape: Shape | None) -> tuple[list[str], str]:
        """Return the key of each of an arm's trials, and the key of its cost.

        Args:
            trials: The arm's trials, the one of the swap stage first.
            params: The number of the arm's parameters.
            shape: The sampled curve of its activation.
        """
        computations, cost = [trial.spec.computation for trial in trials], trials[0].at_any_rate().spec.computation
        for trial, computation in sorted(zip(trials, computations, strict=True), key=_rate):
            self._try_reproducing(trial, computation)
        has_changed = bool(cost.behaviour) and self._has_changed(computations[0], cost, params, shape)
        has_changed = has_changed or not all(map(self._passes_unsigned, trials))
        return [self._key(computation, has_changed) for computation in computations], self._key(cost, has_changed)

    def _has_changed(self, swap: Computation, cost: Computation, params: int, shape: Shape | None) -> bool:
        """Whether this source text is known to have computed something else in the folder before."""
        arms = self._stored.arms if self._stored else ()
        before = next((arm for arm in arms if arm.swap.key == swap.source_key), None)
        if before and before.swap.signature not in (None, swap.signature):  # This still holds if specs.json is lost.
            return not self._reproduced.get((before.swap.signature, swap.signature), False)
        return (before is not None and migrate.has_other_code(before, params, shape)) or any(
            known.source_key == cost.source_key and known.behaviour != cost.behaviour and not self._is_same(known, cost)
            for _, known in self._known.get(cost.request, ())
        )

    def _key(self, asked: Computation, has_changed: bool) -> str:
        if asked.signature is None:
            return asked.source_key
        for key, known in self._known.get(asked.request, ()):
            if self._is_same(known, asked):
                return key
        other = digest([asked.request, asked.signature])
        is_free = asked.source_key not in self._taken and other not in self._runs
        return asked.source_key if is_free and self._may_adopt(asked, has_changed) else other

    def _may_adopt(self, asked: Computation, has_changed: bool) -> bool:
        """Whether the runs under the source key, if there are any, are this computation's, though no spec says so."""
        signatures = {record.signature for record in self._records(asked.source_key)}
        if signatures - {None}:
            return signatures == {asked.signature}
        if asked.treatments and self._stored and self._stored.is_rung:  # A search names its runs after this key.
            return all(record.signature for key in self._runs for record in self._records(key))
        # A run without a signature had no treatment, and only its source text says what it computed.
        return not has_changed and not (asked.treatments and asked.source_key in self._runs)

    def _is_same(self, known: Computation, asked: Computation) -> bool:
        pair = known.signature, asked.signature
        return pair[0] == pair[1] or (_is_retraced(known, asked) and self._reproduced.get(pair, False))

    def _try_reproducing(self, trial: PlannedTrial, asked: Computation) -> None:
        """After an upgrade, unchanged source may trace differently. It keeps its runs if it reproduces one of them."""
        known = self._known.get(asked.request, ())
        if any(each.signature == asked.signature for _, each in known):
            return
        if any((each.source_key, each.tracer) == (asked.source_key, asked.tracer) for _, each in known):
            return  # These versions have traced this source before, so a difference is not their doing.
        for key, each in known:
            pair = each.signature, asked.signature
            # Releases reused runs after a callback had changed, so any run with one may be of another function.
            needs_all = _is_observed(asked)
            if (
                _is_retraced(each, asked)
                and self._reproduced.get(pair, True)
                and (needs_all or pair not in self._reproduced)
            ):
                done = [record for record in self._records(key) if record.status == "done"]
                if done:
                    self._reproduced[pair] = self._reproduces(trial, done if needs_all else done[:1])

    def _passes_unsigned(self, trial: PlannedTrial) -> bool:
        """Check a trial with a callback against its runs of format 1, which hold no digest of what it did."""
        asked = trial.spec.computation
        if not _is_observed(asked) or asked.source_key in self._taken:
            return True
        done = [
            record for record in self._records(asked.source_key) if record.status == "done" and not record.signature
        ]
        return not done or self._reproduces(trial, done)

    def _reproduces(self, trial: PlannedTrial, records: Sequence[RunRecord]) -> bool:
        return reproduces(trial.workload, trial.hyperparameters, self._execution, records)

    def _records(self, key: str) -> list[RunRecord]:
        records = map(self._folder.run, self._runs.get(key, ())) if self._folder else ()
        return [record for record in records if record and record.status != "crashed"]

    def warnings(self, manifest: Manifest, specs: dict[str, RunSpec]) -> Iterator[str]:
        """Name each arm whose runs are not reused, although its config and its data have not changed."""
        stored, fields = self._stored, {"train", "init", "budget", "ablations", "ladder"}
        if stored is None or stored.settings.model_dump(include=fields) != manifest.settings.model_dump(include=fields):
            return
        if (stored.data.fingerprint, stored.data.metrics) != (manifest.data.fingerprint, manifest.data.metrics):
            return
        earlier = {arm.label: arm for arm in stored.arms}
        stored_specs = self._folder.specs() if self._folder and manifest.imports else {}
        for arm in manifest.arms:
            before, spec = earlier.get(arm.label), specs[arm.swap.key]
            if before is None or before.swap.key == arm.swap.key or (arm.timing and before.steps != arm.steps):
                continue
            known, known_spec = self._taken.get(before.swap.key), stored_specs.get(before.swap.key)
            had = known.treatments if known else spec.treatments if before.swap.signature else ()
            lacked = [treatment for treatment in spec.treatments if treatment not in had]
            if lacked and not (known and known.tracer and known.tracer == spec.tracer):
                fault = faults.without(lacked)
                yield f"The runs of {arm.label} are trained again under new IDs, because an earlier version {fault}."
            elif (spec.sources and before.swap.signature != arm.swap.signature) or _is_imported_anew(spec, known_spec):
                yield f"The code of {arm.label} has changed since this folder's last runs, so those are not reused."


def _is_imported_anew(spec: RunSpec, before: RunSpec | None) -> bool:
    functions = spec.activation.get("parts", {"": spec.activation}).values()
    return (
        before is not None
        and any(each["name"] == FAMILY for each in functions)
        and spec.activation != before.activation
    )


def _is_observed(computation: Computation) -> bool:
    return (computation.behaviour or "").startswith(OBSERVED)


def _is_retraced(known: Computation, asked: Computation) -> bool:
    """Whether both have the same source text and treatments, and other versions of the libraries traced them."""
    return (known.source_key, known.treatments) == (asked.source_key, asked.treatments) and known.tracer != asked.tracer


def _rate(pair: tuple[PlannedTrial, Computation]) -> float:
    """Order trials by their rate, because a run at a low rate is the least sensitive to rounding."""
    return pair[0].spec.learning_rate or 0
