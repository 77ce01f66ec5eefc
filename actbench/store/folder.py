"""The study folder. docs/study-folder.md describes its files."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import filelock
import numpy as np
from pydantic import PositiveFloat, TypeAdapter, ValidationError
from pydantic_core import to_json

from actbench.config import Config
from actbench.config.defaults import DEFAULTS, FROZEN, REPAIRED, Defaults, Row
from actbench.errors import InputError, brief, local_path
from actbench.records import (
    FORMAT_VERSION,
    Arm,
    Computation,
    Look,
    Manifest,
    Profile,
    Record,
    RunRecord,
    RunSpec,
    Study,
    TestRecord,
    digest,
)
from actbench.records.study import Forecast
from actbench.store import faults, migrate, timings
from actbench.store.files import (
    CLAIMS,
    TEMPORARY,
    claim,
    names_in,
    read_arrays,
    state_folder,
    write_arrays,
    write_bytes,
    writing_to,
)
from actbench.store.ledger import COPIES, LEDGER, RUN_ID, SUITE, Ledger, read_ledger
from actbench.tasks.metrics import Columns

R = TypeVar("R", bound=Record)
T = TypeVar("T")
_LOCK, _MANIFEST, _ORIGIN, _PROFILE = ".lock", "study.json", "origin.json", "profile.json"
_FORECAST = "forecast.json"
"""The list of tasks, which marks a folder as a suite's and not a study's."""
_DEFAULTS, _SPECS, _TIME_RATIOS = "defaults.json", "specs.json", "paces.json"
_UNREADABLE_ARRAYS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class _ManifestFile:
    """The study.json of a folder at one moment. It may be missing or damaged, but a newer format is refused.

    Attributes:
        content: The file's JSON, in the format in which it was written. It is empty if the file cannot be parsed.
        fault: Why there is no manifest, once `manifest` has been found to be None.
    """

    def __init__(self, folder: Path) -> None:
        self.content: dict[str, Any] = {}
        self.fault = "is missing"
        try:
            content = json.loads((folder / _MANIFEST).read_bytes())
            version = int(content["format"])
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise InputError(f"cannot read {folder / _MANIFEST}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError) as error:
            self._note(error)
            return
        if version > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format {version}, which is newer than this actbench reads ({FORMAT_VERSION}). "
                "Upgrade actbench."
            )
        self.content = content

    @functools.cached_property
    def manifest(self) -> Manifest | None:
        try:
            return migrate.manifest(self.content) if self.content else None
        except ValidationError as error:
            self._note(error)
            return None

    def _note(self, error: Exception) -> None:
        self.fault = f"is damaged, or is not actbench's ({brief(error)})"


class StudyFolder:
    """Reads and writes one study's files.

    Only the holder of `lock()` and its workers write. Any process may read at any time.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path)
        self.checkpoints = self.path.absolute() / "checkpoints"
        self.damaged_checkpoints = self.path.absolute() / "damaged-checkpoints"
        self.jobs = self.path.absolute() / "jobs"

    def exists(self) -> bool:
        """Whether the folder has a study.json that can be read."""
        return _ManifestFile(self.path).manifest is not None

    def check_usable(self) -> None:
        """Raise an InputError unless the path is new, is an empty folder, or holds a study that can be continued.

        A study can be continued without its study.json, which running a config writes anew.
        """
        state_folder()  # A look writes there, so a folder that is refused must not show only then.
        self._refuse_suite("Choose another --out, or continue one task in its own folder")
        if self.exists() or self._holds_work():
            return
        if self.path.is_dir():
            if any(
                entry.name not in (_LOCK, CLAIMS, _DEFAULTS, _SPECS) and entry.suffix != TEMPORARY
                for entry in self.path.iterdir()
            ):
                raise InputError(f"{self.path} is not empty and is not a study folder. Choose another --out.")
        elif not next(place for place in (self.path, *self.path.absolute().parents) if place.exists()).is_dir():
            raise InputError(f"{self.path} cannot be a study folder: a file is in the way. Choose another --out.")

    def _refuse_suite(self, advice: str) -> None:
        if SUITE in (names := names_in(self.path)) and _MANIFEST not in names:
            tasks = [str(self.path / name) for name in sorted(names) if _MANIFEST in names_in(self.path / name)]
            raise InputError(f"{self.path} holds a suite, and this takes one study. {advice}: {', '.join(tasks)}")

    def _holds_work(self) -> bool:
        """Whether files other than study.json show that this is a study folder."""
        names = names_in(self.path)
        runs = (name.partition(".")[0] for name in self.begun_runs())
        return LEDGER in names or {_ORIGIN, CLAIMS} <= names or any(map(RUN_ID.fullmatch, runs))

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the folder, so that no other command writes to it. The lock is released if its holder dies."""
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1)
        except filelock.Timeout:
            raise InputError(f"another actbench process is writing to {self.path}. Wait for it to end.") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from None
        try:
            yield
        finally:
            lock.release()

    def claim(self, names: Iterable[str] | None = None, seconds: float = 0) -> contextlib.AbstractContextManager[None]:
        """Lock these runs, or all runs if `names` is None, against other processes.

        This is separate from `lock`, because a cluster's workers can outlive the command that holds that.
        """
        return claim(self.path, names, seconds)

    def sweep(self) -> None:
        """Delete the temporary files that killed processes left behind. The caller must have claimed all runs."""
        with writing_to(self.path):
            for place in (".", COPIES, "runs/*"):
                for file in self.path.glob(f"{place}/.*{TEMPORARY}"):
                    file.unlink(missing_ok=True)

    def checkpoints_of(self, run_ids: list[str], stack_size: int | None) -> Path:
        """Return the checkpoint folder of these runs when they train together, with this stack size."""
        return self.checkpoints / f"{run_ids[0]}.{digest([run_ids, stack_size])}"

    def saved_packs(self, run_ids: list[str], stack_sizes: Sequence[int | None]) -> dict[int, int | None]:
        """Find the packs of neighbouring runs that have a checkpoint, and return each one's stack size by its start.

        A folder's name holds only a digest of its pack, so the sizes are tried in order.
        """
        names, found = names_in(self.checkpoints), {}
        firsts = {name.partition(".")[0] for name in names}
        for start in (index for index, run_id in enumerate(run_ids) if run_id in firsts):
            for size in stack_sizes:
                if self.checkpoints_of(run_ids[start : start + (size or 1)], size).name in names:
                    found[start] = size
                    break
        return found

    def saved_steps(self, run_ids: Collection[str]) -> set[str]:
        """Return a name for each complete checkpoint of a run or stack whose first run is among `run_ids`."""
        packs = [pack for pack in names_in(self.checkpoints) if pack.partition(".")[0] in run_ids]
        return {f"{pack}/{step}" for pack in packs for step in names_in(self.checkpoints / pack) if step.isdecimal()}

    def begun_runs(self) -> set[str]:
        """Return the IDs of the runs that have files, and of those that a checkpoint is named after."""
        return self.run_ids() | {name.partition(".")[0] for name in names_in(self.checkpoints)}

    def discard_finished_checkpoints(self) -> None:
        """Delete the checkpoints whose first run has finished. Those of another config's unfinished runs stay."""
        for pack in names_in(self.checkpoints):
            if (record := self.run(pack.partition(".")[0])) and record.status != "crashed":
                shutil.rmtree(self.checkpoints / pack, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.checkpoints.rmdir()

    def run_ids(self) -> set[str]:
        """Return the IDs of all runs that have files in the folder, including those of earlier configs."""
        return names_in(self.path / "runs")

    def manifest(self) -> Manifest:
        """Return the plan of the folder's latest config."""
        stored = _ManifestFile(self.path)
        if stored.manifest:
            return stored.manifest
        self._refuse_suite("Name the folder of one task")
        if self._holds_work():
            raise InputError(
                f"{self.path / _MANIFEST} {stored.fault}. `actbench run CONFIG --out {self.path}` writes it anew from "
                "the study's config, and keeps the runs and the ledger."
            )
        raise InputError(f"{self.path} is not a study folder: its {_MANIFEST} {stored.fault}")

    def write_plan(self, manifest: Manifest, specs: Mapping[str, RunSpec], config: Config) -> None:
        """Make this the folder's latest config. The manifest comes last, because it sets the folder's format."""
        if not (self.path / _DEFAULTS).exists():
            self._write_json(_DEFAULTS, config.defaults)
        if (merged := {**(known := self.specs()), **specs}) != known:
            self._write_json(_SPECS, merged)
        if self._bent_arms(_ManifestFile(self.path)):  # The manifest that shows them is about to be replaced.
            self._write_json(_TIME_RATIOS, self.step_time_ratios())
        self.write_manifest(manifest, config.root, config.script)

    def write_manifest(self, manifest: Manifest, root: Path | None = None, script: Path | None = None) -> None:
        """Replace study.json, and keep what a damaged one held. `root` and `script` are those of the `Config`."""
        stored, ledger = _ManifestFile(self.path), self.ledger()
        ledger.write_copies(self.path)  # This comes first, because an old look may take its settings from study.json.
        if stored.manifest is None and (file := self.path / _MANIFEST).is_file():
            with writing_to(self.path):
                write_bytes(file.with_name(f"{_MANIFEST}.damaged"), file.read_bytes())
        self._write_json(_MANIFEST, manifest.model_dump(mode="json") | {"looks": ledger.count})
        if root is not None:
            places = [os.path.relpath(root, self.path.resolve()), str(root)]
            with writing_to(self.path):  # Unlike pydantic, `json` can write a path that is not valid Unicode.
                write_bytes(
                    self.path / _ORIGIN, json.dumps({"places": places, "script": script and script.name}).encode()
                )

    def defaults(self) -> Defaults | None:
        """Return the table of defaults that the folder began with, or None if it has not begun."""
        stored = _ManifestFile(self.path)
        advice = "Restore it. Without it the study cannot go on under the defaults that it began with."
        if table := self._read_json(_DEFAULTS, dict[str, dict[str, Any]], advice):
            return table
        is_older = int(stored.content["format"]) < FORMAT_VERSION if stored.manifest else self._holds_work()
        return FROZEN if is_older else None

    def repair_defaults(self, changes: Row) -> None:
        """Change some of the folder's defaults, for this config and for later ones."""
        table = self.defaults() or DEFAULTS
        self._write_json(_DEFAULTS, {**table, REPAIRED: {**table.get(REPAIRED, {}), **changes}})

    def specs(self) -> dict[str, RunSpec]:
        """Return the spec of every trial that any config has planned in this folder, by its key.

        Losing them can cost retraining, but serves no stale run, because each record has its own signature.
        """
        try:
            return self._read_json(_SPECS, dict[str, RunSpec], "") or {}
        except InputError:
            return {}

    def computations(self) -> list[tuple[str, Computation]]:
        """Return each key of the folder with what it stands for. A key may come up more than once."""
        older = migrate.computations(self.path, _ManifestFile(self.path).content)
        return [*((key, spec.computation) for key, spec in self.specs().items()), *older]

    def step_time_ratios(self) -> dict[str, float]:
        """Return the measured ratios from which matched time sets each arm's steps, by `Manifest.timing_key`.

        Those that a stall bent in an earlier release are left out, so that their arms are timed again.
        """
        advice = "Restore it, or delete it to measure the steps anew and train again."
        ratios = self._read_json(_TIME_RATIOS, dict[str, PositiveFloat], advice) or {}
        bent = ratios and self._bent_arms(_ManifestFile(self.path))
        return timings.without_bent(ratios, self.manifest(), bent) if bent else ratios

    def _bent_arms(self, stored: _ManifestFile) -> list[Arm]:
        if stored.content.get("format") == FORMAT_VERSION or stored.manifest is None:
            return []
        return list(timings.bent_arms(stored.manifest, self._read(self.path / _PROFILE, Profile, None), self.run))

    def add_step_time_ratios(self, ratios: Mapping[str, float]) -> None:
        """Store measured ratios. One that is there already stays, because runs may have been trained by it."""
        if ratios:
            self._write_json(_TIME_RATIOS, {**ratios, **self.step_time_ratios()})

    def copy_design(self, copy: "StudyFolder", manifest: Manifest, change: Callable[[Any], Any]) -> None:
        """Give another folder this one's defaults, timings and whole ledger, and the manifest with its specs.

        Each look and each spec goes through `change`. A spec that then stands for another computation is left out, so
        that its runs are still recognised by their signatures. If its metrics have other names, they must not be.
        """
        keys = {key for arm in manifest.arms for key in (arm.cost_key, *(t.key for t in (arm.swap, *arm.trials)))}
        copy._write_json(_DEFAULTS, self.defaults() or DEFAULTS)
        ledger = self.ledger().rewritten(change)
        ledger.write(copy.path)
        specs = {}
        for key, spec in ((key, spec) for key, spec in self.specs().items() if key in keys):
            if (changed := change(spec)).computation == spec.computation or changed.metrics != spec.metrics:
                specs[key] = changed
        if specs:
            copy._write_json(_SPECS, specs)
        copy.add_step_time_ratios(self.step_time_ratios())
        copy._write_json(_MANIFEST, manifest.model_dump(mode="json") | {"looks": ledger.count})

    def config(self, root: Path) -> Config:
        """Return the folder's latest config, with paths relative to `root`, and register the code that it defines."""
        manifest, name = self.manifest(), self._origin().get("script")
        script = root / name if name and (root / name).is_file() else None
        config = Config(manifest.settings, root, script, frozenset(manifest.given), self.defaults() or DEFAULTS)
        return dataclasses.replace(config, imports=manifest.imports).with_script_run()

    def roots(self) -> list[Path]:
        """Return the folders that the config's relative paths may now start from.

        They are the config's folder relative to the study folder, its original absolute path, and the current folder.
        """
        return [*((self.path / place).resolve() for place in self._origin().get("places", ())), Path.cwd()]

    def _origin(self) -> dict[str, Any]:
        try:
            return migrate.origin(json.loads((self.path / _ORIGIN).read_bytes()))
        except (OSError, ValueError):
            return {}

    def write_run(self, record: RunRecord, weights: Mapping[str, np.ndarray] | None = None) -> None:
        if weights is not None:
            with writing_to(self.path):
                write_arrays(self._run_file(record.id, "weights.npz"), weights)
        self._write(self._run_file(record.id, "record.json"), record)

    def run(self, run_id: str, damaged: list[str] | None = None) -> RunRecord | None:
        return self._read(self._run_file(run_id, "record.json"), RunRecord, damaged)

    def has_weights(self, run_id: str) -> bool:
        return zipfile.is_zipfile(self._run_file(run_id, "weights.npz"))

    def weights(self, run_id: str) -> dict[str, np.ndarray]:
        file = self._run_file(run_id, "weights.npz")
        try:
            return read_arrays(file)
        except _UNREADABLE_ARRAYS:
            if not (file.exists() or self._origin()):
                raise InputError(f"{file} is missing. A published copy has no weights, so use the original.") from None
            raise InputError(f"{file} is missing or damaged. Delete it and run the config again.") from None

    def write_test(self, fingerprint: str, run_id: str, record: TestRecord, examples: Columns) -> None:
        with writing_to(self.path):
            write_arrays(self._run_file(run_id, f"test-{fingerprint}.npz"), examples, compress=True)
        self._write(self._run_file(run_id, f"test-{fingerprint}.json"), record)

    def test(self, fingerprint: str, run_id: str, damaged: list[str] | None = None) -> TestRecord | None:
        return self._read(self._run_file(run_id, f"test-{fingerprint}.json"), TestRecord, damaged)

    def test_examples(self, fingerprint: str, run_id: str) -> Columns | None:
        try:
            return read_arrays(self._run_file(run_id, f"test-{fingerprint}.npz"))
        except _UNREADABLE_ARRAYS:
            return None

    def ledger(self) -> Ledger:
        return read_ledger(self.path, _ManifestFile(self.path).content)

    def looks(self) -> tuple[Look, ...]:
        return self.ledger().looks

    def add_look(self, look: Look) -> None:
        """Record a look at the test set in the ledger, unless it repeats an earlier one."""
        ledger = self.ledger()
        if any(map(look.repeats, ledger.looks)):
            return
        ledger = ledger.after(look)
        ledger.write(self.path)
        if (stored := _ManifestFile(self.path)).manifest:
            self._write_json(_MANIFEST, stored.content | {"looks": ledger.count})

    def profile(self, damaged: list[str] | None = None) -> Profile | None:
        """Return the profile, without any times that an earlier release stored although they disagree."""
        found = self._read(self.path / _PROFILE, Profile, damaged)
        return found and found.model_copy(update={"costs": {key: cost.checked() for key, cost in found.costs.items()}})

    def write_profile(self, profile: Profile) -> None:
        self._write(self.path / _PROFILE, profile)

    def write_forecast(self, forecast: Forecast) -> None:
        self._write(self.path / _FORECAST, forecast)

    def read(self, manifest: Manifest | None = None) -> Study:
        """Return the folder's records for its latest config, or for a manifest that has not been written yet."""
        if manifest is None:
            stored = _ManifestFile(self.path)
            found, script = stored.manifest or self.manifest(), self._origin().get("script")
            manifest = faults.marked(
                faults.StoredStudy(
                    found, stored.content, self.path, self.roots(), script, self._some_weights, self._bent_arms(stored)
                )
            )
        seeds, tuning_seeds = manifest.settings.seeds, manifest.settings.tuning_seeds
        wanted = {arm.swap.run_id(seed) for arm in manifest.arms for seed in seeds}
        keys = {trial.key for arm in manifest.arms for trial in arm.trials}
        wanted_seeds = {str(seed) for seed in (*seeds, *tuning_seeds)}
        damaged: list[str] = []
        runs = {}
        for run_id in sorted(self.run_ids()):
            key, _, seed = run_id.partition("-")
            if (run_id in wanted or (key in keys and seed in wanted_seeds)) and (record := self.run(run_id, damaged)):
                runs[run_id] = record
        ledger = self.ledger()
        looks = ledger.looks
        tested = {(look.test_fingerprint, run) for look in looks for arm in look.arms for run in arm.runs.values()}
        tests = {pair: test for pair in sorted(tested) if (test := self.test(*pair, damaged))}
        profile, unknown = self.profile(damaged), ledger.count - len(looks)
        study = Study(
            manifest, runs, profile, looks, tests, self.test_examples, tuple(damaged), ledger.missing, unknown
        )
        # A forecast decides nothing, so one that cannot be read is no damage to the study.
        study = dataclasses.replace(study, forecast=self._read(self.path / _FORECAST, Forecast, None))
        # A published copy has neither an origin nor weights, so no command can continue it.
        return dataclasses.replace(study, folder=str(self.path)) if self._origin() else study

    def _some_weights(self, arm: Arm) -> dict[str, np.ndarray]:
        """Return the weights of any run of this arm, or nothing if no run has kept its weights."""
        for run_id in filter(arm.owns, sorted(self.run_ids())):
            with contextlib.suppress(InputError):
                return self.weights(run_id)
        return {}

    def _read_json(self, name: str, kind: type[T], advice: str) -> T | None:
        """Return the content of a file that may be missing. A damaged one raises an InputError with the advice."""
        try:
            return TypeAdapter(kind).validate_json((self.path / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValidationError):
            raise InputError(f"{self.path / name} cannot be read. {advice}") from None

    def _write_json(self, name: str, content: Any) -> None:
        with writing_to(self.path):
            write_bytes(self.path / name, to_json(content))

    def _run_file(self, run_id: str, name: str) -> Path:
        return self.path.joinpath("runs", run_id, name)

    def _read(self, file: Path, kind: type[R], damaged: list[str] | None) -> R | None:
        try:
            return kind.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError):
            if damaged is not None:
                damaged.append(file.relative_to(self.path).as_posix())
            return None

    def _write(self, file: Path, record: Record) -> None:
        with writing_to(self.path):
            write_bytes(file, record.model_dump_json().encode())
