"""The kernels that move the most bytes in a training step of gpu.py's workloads, on cards that need not be there.

    ACTBENCH_EXTRAS=forecast scripts/setup
    .venv/bin/python scripts/benchmarks/kernels.py [mlp] [resnet] [10M] [85M] [120M]
    .venv/bin/python scripts/benchmarks/kernels.py 120M --commit de810d1
    .venv/bin/python scripts/benchmarks/kernels.py 120M --on h100x8 --set train.optimizer=muon

Bytes are read from XLA's optimised HLO, and times are the forecast's estimates. Kernels with the same results and the
same source in different blocks share a row. With --commit, that commit's program is compiled and read in the same way,
and the script exits 1 if its settings, parameters, FLOPs or kind of attention differ from this checkout's.
"""

import argparse
import collections
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu import CASES, ROOT
from sides import workloads
from sides.processes import Side

from actbench.forecast.kernels import Kernel, read_kernels, total_seconds
from actbench.target import Target

KINDS = ("elementwise", "matmul", "attention", "convolution", "collective", "other")
_PLUMBING = re.compile(r"jit\(over_lanes\)/|while/body/|closed_call/|checkpoint/|actbench_|(?<=block)_\d+")


@dataclasses.dataclass(frozen=True)
class Step:
    """One compiled training step, on one card."""

    kernels: list[Kernel]
    memory_bytes: float
    settings: dict[str, object]

    def of(self, kind: str) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.kind == kind]


def compiled_step(name: str, checkout: Path, args: argparse.Namespace) -> Step:
    (workload, overrides), target = CASES[name], Target.of(args.on)
    if args.depth:
        workload = dataclasses.replace(workload, model=re.sub(r"depth=\d+", f"depth={args.depth}", workload.model))
    cards = {
        "spelling": args.on,
        "facts": {"memory_bytes": target.memory_bytes, "compute_capability": target.compute_capability},
        "topology": {"target_config": target.card.target_config, "topology": f"1x1x{target.device_count}"},
        "options": target.compiler_options(),
    }
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        workloads.write(workload, folder)
        (folder / "cards.json").write_text(json.dumps(cards))
        side = Side("compiled.program", folder, *overrides, *args.set, checkout=checkout)
        steps, memory_bytes = side.sweep()
        side.finish()
        kernels = read_kernels((folder / "program.txt").read_text(), target.card, int(steps))
        is_fused = any(kernel.kind == "attention" for kernel in kernels)
        settings = json.loads((folder / "settings.json").read_text()) | {"fused attention": is_fused}
        return Step(kernels, memory_bytes, settings)


def figures(kernels: list[Kernel]) -> str:
    moved, calls = sum(kernel.bytes for kernel in kernels), sum(kernel.calls for kernel in kernels)
    return f"{moved / 1e6:,.1f} | {calls:,.0f} | {1e3 * total_seconds(kernels):.3f}"


def show(title: str, step: Step, top: int) -> None:
    print(
        f"\n{title}: an estimated {1e3 * total_seconds(step.kernels):.2f} ms, and {step.memory_bytes / 2**20:,.0f} MiB"
    )
    print("| MB | launches | estimated ms | kind |")
    for kind in filter(step.of, KINDS):
        print(f"| {figures(step.of(kind))} | {kind} |")
    rows = collections.defaultdict(list)
    for kernel in step.of("elementwise") + step.of("collective"):
        rows[kernel.results, _PLUMBING.sub("", kernel.source) or kernel.name.partition(".")[0]].append(kernel)
    ranked = sorted(rows.items(), key=lambda row: -sum(kernel.bytes for kernel in row[1]))
    if top:
        print("\n| MB | launches | estimated ms | results | source |")
    for (results, source), kernels in ranked[:top]:
        print(f"| {figures(kernels)} | {results[:70]} | {source} |")


def compare(before: Step, now: Step, commit: str) -> bool:
    moved = [sum(kernel.bytes for kernel in step.of("elementwise")) for step in (before, now)]
    print(
        f"\nAgainst {commit}: {moved[1] / moved[0]:.3f} of the elementwise bytes, "
        f"{total_seconds(now.kernels) / total_seconds(before.kernels):.3f} of the estimated time, "
        f"and {now.memory_bytes / before.memory_bytes:.3f} of the memory."
    )
    differing = [key for key, value in before.settings.items() if now.settings.get(key, value) != value]
    for key in differing:
        print(f"The two sides DIFFER in {key}: {before.settings[key]} and {now.settings[key]}.")
    return not differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["85M", "120M"])
    parser.add_argument("--on", default="h100", help="the cards, as for `actbench plan`")
    parser.add_argument("--commit", help="a release such as de810d1, or a commit that has this script, to compare with")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for both sides")
    parser.add_argument("--depth", type=int, help="fewer blocks, which compile sooner")
    parser.add_argument("--top", type=int, default=15, help="the number of rows")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(CASES):
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}. Choose from: {', '.join(CASES)}")
    os.environ["JAX_PLATFORMS"] = "cpu"
    is_fair = True
    with tempfile.TemporaryDirectory() as earlier:
        if args.commit:
            command = ["git", "archive", args.commit, "actbench"]
            archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True)
            subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        for name in args.workloads:
            show(f"{name} on {args.on}", now := compiled_step(name, ROOT, args), args.top)
            if args.commit:
                show(f"{name} at {args.commit}", before := compiled_step(name, Path(earlier), args), args.top)
                is_fair &= compare(before, now, args.commit)
    sys.exit(0 if is_fair else 1)


if __name__ == "__main__":
    main()
