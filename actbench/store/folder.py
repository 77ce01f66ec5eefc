"""The study folder. docs/study-folder.md describes its files."""

import contextlib
import dataclasses
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import filelock
import numpy as np
from pydantic import ValidationError

from actbench.errors import InputError
from actbench.records import Look, Manifest, Profile, Record, RunRecord, Study, TestRecord, digest
from actbench.store.files import CLAIMS, TEMPORARY, claim, names_in, read_arrays, write_arrays, write_bytes, writing_to
from actbench.store.key_uses import add_key_uses
from actbench.store.ledger import COPIES, LEDGER, RUN_ID, Ledger, read_ledger
from actbench.store.manifest import NAME, ManifestFile
from actbench.tasks.metrics import Columns

R = TypeVar("R", bound=Record)
_LOCK, _ORIGIN, _PROFILE = ".lock", "origin.json", "profile.json"
_UNREADABLE_ARRAYS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class StudyFolder:
    """Reads and writes one study's files.

    Only the holder of `lock()` and its workers write. Any process may read at any time.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = self.path.absolute() / "checkpoints"
        self.damaged_checkpoints = self.path.absolute() / "damaged-checkpoints"
        self.jobs = self.path.absolute() / "jobs"

    def exists(self) -> bool:
        """Whether the folder has a study.json that can be read."""
        return ManifestFile(self.path).manifest() is not None

    def check_usable(self) -> None:
        """Raise an InputError unless the path is new, is an empty folder, or holds a study that can be continued.

        A study can be continued without its study.json, which running a config writes anew.
        """
        if self.exists() or self._holds_work():
            return
        if self.path.is_dir():
            if any(entry.name not in (_LOCK, CLAIMS) and entry.suffix != TEMPORARY for entry in self.path.iterdir()):
                raise InputError(f"{self.path} is not empty and is not a study folder. Choose another --out.")
        elif not next(place for place in (self.path, *self.path.absolute().parents) if place.exists()).is_dir():
            raise InputError(f"{self.path} cannot be a study folder: a file is in the way. Choose another --out.")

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
        stored = ManifestFile(self.path)
        if manifest := stored.manifest():
            return manifest
        if self._holds_work():
            raise InputError(
                f"{self.path / NAME} {stored.fault}. `actbench run CONFIG --out {self.path}` writes it anew from the "
                "study's config, and keeps the runs and the ledger."
            )
        raise InputError(f"{self.path} is not a study folder: its {NAME} {stored.fault}")

    def write_manifest(self, manifest: Manifest, root: Path | None = None, script: Path | None = None) -> None:
        """Make this the folder's latest config. `root` and `script` are those of its `Config`."""
        stored = ManifestFile(self.path)
        ledger = read_ledger(self.path, stored)
        ledger.write_copies(self.path)  # First, because a look that recorded no config takes the one now stored.
        stored.replace(manifest, ledger.count)
        add_key_uses(self.path, manifest.key_uses)
        if root is None:
            return
        places = [os.path.relpath(root, self.path.resolve()), str(root)]
        with writing_to(self.path):
            write_bytes(self.path / _ORIGIN, json.dumps({"places": places, "script": script and script.name}).encode())

    def roots(self) -> list[Path]:
        """Return the folders that the config's relative paths may now start from.

        They are the config's folder relative to the study folder, its original absolute path, and the current folder.
        """
        return [*((self.path / place).resolve() for place in self._origin().get("places", ())), Path.cwd()]

    def script(self, root: Path) -> Path | None:
        """The config file under this root, if it defines code that the study uses and is still there."""
        name = self._origin().get("script")
        return root / name if name and (root / name).is_file() else None

    def _origin(self) -> dict[str, Any]:
        """Format 1 has only the list of places."""
        try:
            origin = json.loads((self.path / _ORIGIN).read_bytes())
        except (OSError, ValueError):
            return {}
        return origin if isinstance(origin, dict) else {"places": origin}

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
        return read_ledger(self.path, ManifestFile(self.path))

    def looks(self) -> tuple[Look, ...]:
        return self.ledger().looks

    def add_look(self, look: Look) -> None:
        """Record a look at the test set in the ledger, unless it repeats an earlier one."""
        ledger = self.ledger()
        if any(map(look.repeats, ledger.looks)):
            return
        ledger = ledger.after(look)
        ledger.write(self.path)
        stored = ManifestFile(self.path)
        if manifest := stored.manifest():
            stored.replace(manifest, ledger.count)

    def profile(self, damaged: list[str] | None = None) -> Profile | None:
        return self._read(self.path / _PROFILE, Profile, damaged)

    def write_profile(self, profile: Profile) -> None:
        self._write(self.path / _PROFILE, profile)

    def read(self, manifest: Manifest | None = None) -> Study:
        """The folder's records for its latest config, or for a manifest that has not been written yet."""
        manifest = manifest or self.manifest()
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
        # A published copy has neither an origin nor weights, so no command can continue it.
        return dataclasses.replace(study, folder=str(self.path)) if self._origin() else study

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
