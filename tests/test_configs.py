"""Every example config plans as it is written, and runs at a small size."""

import json
import re
from pathlib import Path

import pytest

import actbench
from actbench.api import plan
from actbench.config import load_config
from actbench.models import MODELS

EXAMPLES = sorted((Path(__file__).parents[1] / "configs").glob("*.py"))
SMALL = (
    "train.steps=20",
    "train.eval_every=20",
    "train.warmup_steps=2",
    "tune.learning_rates=",
    "tune.knobs={}",
    "tune.trials=None",
    "seeds=1,2",
    "profile.enabled=false",
    "probes.enabled=false",
)


def test_every_family_has_an_example():
    texts = {text for path in EXAMPLES for text in load_config(path, ()).settings.models}
    assert {text.partition("(")[0] for text in texts} >= set(MODELS.builtin)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_opens_with_its_command_and_its_time(path):
    opening = " ".join(path.read_text().split('"""')[1].split())
    assert re.search(rf"scripts/actbench \w+ configs/{path.name}", opening)
    assert re.search(r"(second|minute|hour)s? on |accelerator", opening)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs(path, tmp_path):
    """All arms are planned and one is trained, since compiling is most of the cost. Digits stand in for TFDS.

    There it is the baseline: 20 steps do not settle a deep gated network's running statistics, and it overflows.
    """
    data = ("data.source=digits", "train.batch_size=16") if "tfds:" in path.read_text() else ()
    written, _ = plan(path, tmp_path / "out", data)
    arm = written.settings.activations[0 if data else -1]
    overrides = *data, *SMALL, f"activations={arm}", f"baselines={arm}"
    runs = json.loads(actbench.run(path, tmp_path / "out", overrides=overrides).report("json"))["runs"]
    assert {(run["ablation"], run["model"]) for run in runs} == {(arm.ablation, arm.model) for arm in written.arms}
    assert {run["status"] for run in runs} == {"done"}
