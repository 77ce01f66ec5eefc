"""Write the folders of `cases.py` that a release does not have yet. Existing folders are never written again.

    PYTHONPATH=CHECKOUT python tests/store/released/make.py RELEASE

CHECKOUT is a Git checkout of that release. Each case is written in a temporary folder with an empty state folder, so
its ledger mentions no other look. Files that hold absolute paths are then removed or emptied.
"""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from cases import CASES, ROOT

import actbench
from actbench.study.progress import Progress

LEFT_OUT = ("origin.json", ".lock", ".claims", "report.html", "report.md")


class Killing(Progress):
    def __init__(self, chunk):
        self.chunk, self.chunks = chunk, itertools.count(1)

    def advance(self, runs, steps):
        if steps and next(self.chunks) == self.chunk:
            os.kill(os.getpid(), signal.SIGKILL)


def save_per_leaf(checkpoints, step, tree):
    arrays = {str(number): np.asarray(leaf) for number, leaf in enumerate(jax.tree.leaves(tree))}
    with ocp.CheckpointManager(checkpoints._folder, options=ocp.CheckpointManagerOptions(max_to_keep=1)) as manager:
        manager.save(step, args=ocp.args.StandardSave(arrays))


def run_until_killed(case):
    if case.per_leaf:
        from actbench.training.checkpoints import Checkpoints

        Checkpoints.save = save_per_leaf
    actbench.run("study.py", case.name, overrides=case.overrides, progress=Killing(case.killed_at))


def write_study(case):
    """Write the case's folder in the current one, and return the report of the whole study."""
    if case.begun_as:
        shutil.copytree(ROOT / case.begun_as, case.name)
    results = actbench.run("study.py", "whole" if case.killed_at else case.name, case.tested, overrides=case.overrides)
    if case.killed_at:
        killed = subprocess.run([sys.executable, __file__, "--killed", str(case)], check=False)
        assert killed.returncode == -signal.SIGKILL
    return results.report("json")


def write_search(case):
    """Write the case's folder in the current one, and return the result of the whole search."""
    command = [sys.executable, "-m", "actbench", "search", "study.py", "--json"]
    command += [f"--set={override}" for override in case.overrides]
    result = subprocess.check_output([*command, "--out", "whole" if case.killed_at else case.name], text=True)
    if case.killed_at:
        with subprocess.Popen([*command, "--out", case.name]) as process:
            while process.poll() is None and len(list(Path(case.name).glob("**/record.json"))) < case.killed_at:
                time.sleep(0.002)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    return result


def empty(marker):
    """Empty the file in which Orbax notes a checkpoint's absolute path, and update the file's checksum."""
    marker.write_text("")
    listing = marker.with_name("checksums.json")
    if listing.exists():
        listing.write_text(json.dumps(json.loads(listing.read_text()) | {marker.name: zlib.crc32(b"")}))


def write(case):
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary).resolve()
        for file in (ROOT / case.release).iterdir():
            if file.suffix in (".py", ".npz"):
                shutil.copy(file, root)
        os.chdir(root)
        os.environ["ACTBENCH_STATE"] = str(root / "state")
        report = write_search(case) if case.is_search else write_study(case)
        os.chdir(ROOT)
        for marker in root.rglob("commit_success.txt"):
            empty(marker)
        shutil.copytree(root / case.name, ROOT / str(case), ignore=shutil.ignore_patterns(*LEFT_OUT))
        (ROOT / f"{case}.json").write_text(report)
        for file in (ROOT / str(case)).rglob("*"):
            if file.is_file() and root.name.encode() in file.read_bytes():
                print(f"{file} holds an absolute path.")


def main(release):
    checkout = Path(actbench.__file__).parents[1]
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout, text=True)
    if not commit.startswith(release):
        sys.exit(f"actbench was imported from {checkout}, which is not a checkout of {release}.")
    for case in CASES.values():
        if case.release == release and not (ROOT / str(case)).exists():
            print(f"Writing {case} with {checkout}", flush=True)
            write(case)


if __name__ == "__main__":
    if sys.argv[1] == "--killed":
        run_until_killed(CASES[sys.argv[2]])
    else:
        main(sys.argv[1])
