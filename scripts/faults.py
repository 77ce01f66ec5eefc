"""Do harm to a study, and check that it ends with the scores of one that was left alone. Linux only.

    .venv/bin/python scripts/faults.py sigkill --kills 50
    scripts/isolated .venv/bin/python scripts/faults.py full-disk ray-worker ray-driver
    scripts/isolated --slurm .venv/bin/python scripts/faults.py             # every fault

scripts/isolated lets it mount a small disk, and keeps Ray and Slurm on loopback.
"""

import argparse
import contextlib
import functools
import importlib
import os
import shutil
import tempfile
from pathlib import Path

from fault_cases import clusters, machine
from fault_cases.harness import Subject, results

FAULTS = {
    "truncated-checkpoint": machine.truncated_checkpoint,
    "damaged-files": machine.damaged_files,
    "two-commands": machine.two_commands,
    "raising-plugin": machine.raising_plugin,
    "full-disk": machine.full_disk,
    "ray-worker": clusters.ray_worker,
    "ray-driver": clusters.ray_driver,
    "slurm-driver": clusters.slurm_driver,
    "slurm-preemption": clusters.slurm_preemption,
}
NAMES = ["sigkill", *FAULTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=f"of {', '.join(NAMES)}; by default all")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="of the moments of the kills")
    parser.add_argument("--plugins", action="store_true", help="with a user's optimiser, loss, metric and source")
    parser.add_argument("--keep", action="store_true", help="leave the studies and their logs behind")
    arguments = parser.parse_args()
    if unknown := set(arguments.faults) - set(NAMES):
        parser.error(f"unknown fault {unknown.pop()!r}")
    # Importing starts none of JAX's threads, so forking stays safe.
    for name in ("api", "cli.app", "executors.local", "executors.cluster", "report.formats", "report.drawing"):
        importlib.import_module(f"actbench.{name}")
    importlib.import_module("orbax.checkpoint")
    with contextlib.ExitStack() as exits:
        root = Path(tempfile.mkdtemp(prefix="faults-"))
        if arguments.keep:
            print(f"The studies are in {root}")
        else:
            exits.callback(shutil.rmtree, root, ignore_errors=True)
        exits.enter_context(contextlib.chdir(root))
        os.environ["RAY_TMPDIR"] = str(root)
        os.environ["FAULTS_PLUGINS"] = "yes" if arguments.plugins else ""
        os.environ.pop("RAY_ADDRESS", None)
        undisturbed = Subject(root, {})
        undisturbed.start().ends(0)
        fresh = functools.partial(Subject, root, results(undisturbed.out))
        for name in arguments.faults or NAMES:
            is_kill = name == "sigkill"
            outcome = machine.sigkills(fresh, arguments.kills, arguments.seed) if is_kill else FAULTS[name](fresh())
            print(f"{name}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
