"""A small Llama trained on 200 MB of tokens and on 2 GB, to show that a run's costs do not grow with the data.

    .venv/bin/python scripts/benchmarks/streaming.py [--megabytes 2000] [--rounds 3]

The tokens are random, in llm.c's shards of 100 million, beside one small validation shard. Every start is a fresh
process that runs a whole study in a new folder. The first start of each size checks and hashes its files, and is shown
apart. The later ones take turns, and their medians are compared. Memory is the peak of the process's anonymous pages,
which leaves out the file cache. It needs Linux, and exits with 1 if a figure grows by over 20%.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

VOCABULARY = 1024
SHARD_TOKENS = 10**8
MOST_GROWTH = 1.2
FIGURES = {"first_step": "first steps (s)", "step": "step (ms)", "memory": "memory (MiB)"}


def write_shard(path: Path, tokens: int, rng: np.random.Generator) -> None:
    with path.open("wb") as stream:
        np.array([20240520, 1, tokens, *[0] * 253], "<i4").tofile(stream)
        rng.integers(VOCABULARY, size=tokens, dtype=np.uint16).tofile(stream)
        os.fsync(stream)


def write_data(folder: Path, megabytes: int) -> None:
    folder.mkdir()
    rng, tokens = np.random.default_rng(megabytes), megabytes * 10**6 // 2
    write_shard(folder / "random_val_000000.bin", 50_000, rng)
    for number, start in enumerate(range(0, tokens, SHARD_TOKENS), 1):
        write_shard(folder / f"random_train_{number:06}.bin", min(SHARD_TOKENS, tokens - start), rng)


def one_start(data: str, out: str, launched: float) -> dict[str, float]:
    peak, marks = [0], []

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    import actbench
    from actbench.study.progress import Progress

    class Clock(Progress):
        def advance(self, runs: int, steps: int) -> None:
            if steps:
                marks.append((time.time(), steps))

    c = actbench.default_config()
    c.data.source, c.data.vocab_size = data, VOCABULARY
    c.models, c.activations, c.seeds = ["llama(width=64, depth=2, heads=2, context=64)"], ["swiglu"], [0]
    c.train.steps, c.train.batch_size, c.train.eval_every, c.train.eval_examples = 200, 16, 10, 16
    c.tune.learning_rates = []
    c.profile.enabled = c.probes.enabled = False
    actbench.run(c, out, progress=Clock())
    times, steps = np.array(marks).T
    return {
        "first_step": times[0] - launched,
        "step": 1e3 * float(np.median(np.diff(times) / steps[1:])),
        "memory": peak[0] / 1024,
    }


def start(data: Path, scratch: Path) -> dict[str, float]:
    command = [sys.executable, __file__, "--start", str(data), tempfile.mkdtemp(dir=scratch), str(time.time())]
    variables = os.environ | {"ACTBENCH_CACHE": str(scratch / "cache")}
    return json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)


def show(title: str, figures: dict[str, float]) -> None:
    print(f"{title:26}" + "".join(f"{figures[name]:17.2f}" for name in FIGURES), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--start", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start:
        print(json.dumps(one_start(*options.start[:2], float(options.start[2]))))
        return 0
    sizes = options.megabytes // 10, options.megabytes
    print(" " * 26 + "".join(f"{title:>17}" for title in FIGURES.values()))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for size in sizes:
            write_data(scratch / str(size), size)
            show(f"{size:,} MB, first start", start(scratch / str(size), scratch))
        rounds = [[start(scratch / str(size), scratch) for size in sizes] for _ in range(options.rounds)]
    small, large = (
        {name: statistics.median(found[name] for found in starts) for name in FIGURES}
        for starts in zip(*rounds, strict=True)
    )
    for size, figures in zip(sizes, (small, large), strict=True):
        show(f"{size:,} MB, later starts", figures)
    show("ratio", growth := {name: large[name] / small[name] for name in FIGURES})
    return int(max(growth.values()) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
