"""What the lab costs: `check` and `inspect` per function, or the probes of the quickstart.

.venv/bin/python scripts/benchmarks/lab.py [NAME...]   # each command in a fresh process
.venv/bin/python scripts/benchmarks/lab.py --probes    # compiling included
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

QUICKSTART = Path(__file__).parents[2] / "configs" / "quickstart.py"


def python_seconds(*arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
    return time.perf_counter() - began


def time_probes() -> None:
    """All the probing of a quickstart, one call after another, with nothing of it in the compilation cache.

    Their cost does not depend on the weights, so nothing is trained.
    """
    import jax

    from actbench.config import load_config
    from actbench.study.plan import make_plan
    from actbench.training.probes import Prober
    from actbench.training.program import Program

    jax.config.update("jax_enable_compilation_cache", False)
    config, seconds, runs = load_config(QUICKSTART, ()), np.zeros(2), 0
    for arm in make_plan(config).arms:
        workload, job = arm.job(arm.record.swap, 0)
        program = Program(workload)
        weights = program.init([job]).weights
        began = time.perf_counter(), time.process_time()
        prober = Prober(program)
        for _ in range(2 * 10):  # Ten seeds in the swap stage and in the tuned one.
            assert prober(program.init([job]).weights)[0] == prober(weights)[0] != ()
            assert prober.deployment(weights)[0]
            runs += 1
        seconds += np.subtract((time.perf_counter(), time.process_time()), began)
    print(f"Probing {runs} runs takes {seconds[0]:.1f} s, and {seconds[1]:.1f} s of CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["gelu", "smooth_leaky", "swiglu"])
    parser.add_argument("--probes", action="store_true")
    arguments = parser.parse_args()
    if arguments.probes:
        return time_probes()
    print(f"Importing JAX alone: {python_seconds('-c', 'import jax'):.1f} s\n")
    print("| Activation | `check` | `inspect` |\n|---|---|---|")
    for name in arguments.names:
        check, inspect = (python_seconds("-m", "actbench", command, name) for command in ("check", "inspect"))
        print(f"| `{name}` | {check:.1f} s | {inspect:.1f} s |")


if __name__ == "__main__":
    main()
