"""A made-up text, and a tiny Llama that is trained on it."""

import random
from pathlib import Path

import actbench

SAVED = Path(__file__).parents[1] / "models" / "llamas"
WORDS = "the a of to union people state we our shall year great nation law peace café 国".split()  # noqa: SIM905


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=12)) + "." for _ in range(count)]


def trained_llama(root, activation, source="all.txt", tokenizer="bpe(vocab=300)"):
    """Return the results of a study of one arm, and the ID of a run."""
    (root / "all.txt").write_text("\n".join(sentences(400)), "utf-8")
    c = actbench.default_config()
    c.data.source, c.data.tokenizer = str(root / source), tokenizer
    c.models, c.activations = ["llama(width=16, depth=2, heads=2, kv_heads=1, hidden=24, context=16)"], [activation]
    c.train.steps, c.train.batch_size, c.train.eval_every, c.train.learning_rate = 20, 4, 20, 0.02
    c.tune.learning_rates, c.seeds, c.budget.match = [], [5, 6], "none"
    c.profile.enabled = c.probes.enabled = False
    results = actbench.run(c, root / "out")
    return results, results.runs.id.iloc[0]
