"""The blocks of docs/plugins.md are saved under the names that they open with, and their study runs."""

import re
from pathlib import Path

import actbench

PAGE = Path(__file__).parents[2] / "docs" / "plugins.md"


def test_the_example_study_learns(own):
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", PAGE.read_text(), re.DOTALL):
        (own.root / name).write_text(code)
    small = ("activations=silu", "seeds=5", "tune.learning_rates=", "profile.enabled=false", "probes.enabled=false")
    results = actbench.run(own.root / "study.py", own.out, overrides=[*small, "train.steps=200"])
    assert results.arms.val_mae[0] < 0.5 * results.study.manifest.data.constant_val.metrics["mae"]
