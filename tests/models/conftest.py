from pathlib import Path

import numpy as np
import pytest

from actbench.plugins import load_plugins


@pytest.fixture(autouse=True)
def _quickly(quick_compilation):
    """Other folders test the training loop with the compiler as users have it."""


@pytest.fixture
def plugin():
    """The path of plugin.py, whose models are registered while the test runs."""
    path = Path(__file__).with_name("plugin.py")
    load_plugins([path])
    yield path
    load_plugins([])


@pytest.fixture
def text(small, monkeypatch):
    """The overrides for a text of 1,100 distinct characters, whose tiny batches are cut into pieces."""
    rng = np.random.default_rng(0)
    tokens = [*range(1100), *rng.integers(1100, size=3000)]
    (small.root / "text.txt").write_text("".join(chr(0x4E00 + token) for token in tokens), encoding="utf-8")
    monkeypatch.setattr("actbench.training.step._PIECE_LOGITS", (2**15, 2**15))
    return "data.source=text.txt", "data.tokenizer=None", "data.split=random", "train.batch_size=10"
