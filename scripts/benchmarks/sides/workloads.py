"""The benchmark's workloads, written to a folder as a config and its data."""

import string
from dataclasses import dataclass
from pathlib import Path

import numpy as np

RATE = 1e-3
LOSS_TOLERANCE = 0.03
"""How far the final losses of two sides may differ, as a fraction, if they have done the same work."""


@dataclass(frozen=True)
class Workload:
    model: str
    in_shape: tuple[int, ...] | None
    """None for text."""
    batch_size: int
    runs: int
    steps: int
    floor: float
    """The least ratio to the fastest peer."""
    examples: int = 20_000
    """Or, for text, pairs of words."""
    activation: str = "relu"
    vocabulary: int | None = None
    """If given, the text is a file of tokens with so many ids. Otherwise its tokens are its characters."""


_LLAMA = "llama(width=128, depth=4, heads=4, kv_heads=2, hidden=352, context=64)"
WORKLOADS = {
    "small": Workload("mlp(width=100, depth=2)", (40,), 100, 16, 500, 1.8),
    "medium": Workload("mlp(width=256, depth=2)", (784,), 128, 4, 250, 1.2),
    "cnn": Workload("cnn(width=16, depth=2, padding=1)", (28, 28, 1), 64, 4, 200, 1.5),
    "transformer": Workload("transformer(width=128, depth=4, heads=4, context=64, bias=False)", None, 12, 2, 200, 1.0),
    "llama": Workload(_LLAMA, None, 12, 2, 100, 0.95, activation="swiglu"),
}


def write(workload: Workload, folder: Path) -> None:
    """Noisy data that can be learned in part, so that the final loss tells a right optimiser from a wrong one."""
    rng = np.random.default_rng(0)
    if workload.vocabulary:
        source, words = "data.bin", rng.integers(workload.vocabulary, size=(300, 5))
        rng.choice(words, 2 * workload.examples).astype("<u2").tofile(folder / source)
    elif workload.in_shape is None:
        source, letters = "data.txt", list(string.ascii_letters + string.digits + " .,")
        words = ["".join(rng.choice(letters, 5)) for _ in range(300)]
        (folder / source).write_text("".join(rng.choice(words, 2 * workload.examples)))
    else:
        source, labels = "data.npz", rng.integers(10, size=workload.examples)
        centres = rng.normal(size=(10, *workload.in_shape)) * 1.5 / np.sqrt(np.prod(workload.in_shape))
        np.savez(folder / source, x=(centres[labels] + rng.normal(size=centres[labels].shape)).astype("f4"), y=labels)
    vocabulary = f"\n    c.data.vocab_size = {workload.vocabulary}" if workload.vocabulary else ""
    (folder / "config.py").write_text(f"""import actbench

def get_config():
    c = actbench.default_config()
    c.data.source, c.data.val_fraction, c.data.test_fraction = {source!r}, 0, 0
    c.models, c.activations, c.seeds = [{workload.model!r}], [{workload.activation!r}], list(range({workload.runs}))
    c.budget.match = "none"{vocabulary}
    c.train.steps = c.train.eval_every = {workload.steps}
    c.train.batch_size, c.train.learning_rate = {workload.batch_size}, {RATE}
    c.train.optimizer, c.train.schedule, c.train.select = "adam", "constant", "last"
    c.data.tokenizer, c.train.clip, c.train.beta2, c.train.warmup_steps = None, None, 0.999, 0
    c.tune.learning_rates = []
    c.profile.enabled = c.probes.enabled = False
    return c
""")
