"""The memory that the compiler reserves for a Llama's step, with each means of saving it. Nothing is trained.

    .venv/bin/python scripts/benchmarks/large_steps.py

Exits 1 if a means saves less than it should.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

from sides import workloads

from actbench.config import load_config
from actbench.study.plan import make_plan
from actbench.target import Target
from actbench.training import step
from actbench.training.cost import step_bytes
from actbench.training.program import Program

MODEL = "llama(width=256, depth=8, heads=4, kv_heads=2, hidden=704, context=256)"
WORKLOAD = workloads.Workload(MODEL, None, 16, 1, 10, 0, activation="swiglu", vocabulary=50_304)
MOST_SHARES = {
    (): 0.8,
    ("train.accumulate=4",): 0.4,
    ("train.remat=true",): 0.4,
    ("train.accumulate=4", "train.remat=true"): 0.3,
}
"""Each setting's most memory, as a share of that of a step which holds all logits."""


def reserved(folder: Path, *overrides: str) -> int:
    (arm,) = make_plan(load_config(folder / "config.py", overrides)).arms
    workload, job = arm.job(arm.record.swap, 0)
    return step_bytes(Program(workload), job)


def main() -> None:
    print(f"{Target.local().name}: {MODEL}, a vocabulary of {WORKLOAD.vocabulary:,}, batch {WORKLOAD.batch_size}")
    print("| step | MiB | share | at most |")
    with tempfile.TemporaryDirectory() as temporary:
        workloads.write(WORKLOAD, folder := Path(temporary))
        with mock.patch.object(step, "piece_count", return_value=1):
            plain = reserved(folder)
        print(f"| with all logits | {plain / 2**20:,.0f} | 1 | |")
        passed = []
        for overrides, most in MOST_SHARES.items():
            found, name = reserved(folder, *overrides), ", ".join(("the loss in pieces", *overrides))
            print(f"| {name} | {found / 2**20:,.0f} | {found / plain:.2f} | {most} |", flush=True)
            passed.append(found / plain <= most)
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
