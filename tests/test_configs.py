"""Every config plans as it is written. Those without a shipped result run at a small size, if a CPU can."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import actbench
from actbench.api import plan
from actbench.config import Config
from actbench.config.loading import load_config, load_configs
from actbench.models import MODELS

EXAMPLES = sorted((Path(__file__).parents[1] / "configs").glob("*.py"))
ONLY_PLANNED = [path for path in EXAMPLES if re.search(r"^Result:|^Not run:|^Data:", path.read_text(), re.M)]
SUITE = EXAMPLES[0].with_name("suite.py")
SMALL = (
    "train.steps=20",
    "train.epochs=None",
    "train.tokens_per_param=None",
    "train.eval_every=20",
    "train.warmup_steps=2",
    "tune.learning_rates=",
    "tune.knobs={}",
    "tune.trials=None",
    "tune.recipe={}",
    "ladder={}",
    "decision.settle_at=",
    "seeds=1,2",
    "profile.enabled=false",
    "probes.enabled=false",
)


def studies_in(path):
    found = load_configs(path)
    return [found] if isinstance(found, Config) else list(found.values())


def test_every_family_has_an_example():
    texts = {text for path in EXAMPLES for study in studies_in(path) for text in study.settings.models}
    assert {text.partition("(")[0] for text in texts} >= set(MODELS.builtin)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_opens_with_its_command_and_its_time(path):
    opening = " ".join(path.read_text().split('"""')[1].split())
    name = path.stem.removeprefix("reproduce_")
    assert re.search(rf"scripts/actbench \w+ configs/{path.name}|scripts/reproduce {name}\b", opening)
    assert re.search(r"(second|minute|hour)s? on |accelerator", opening)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_only_a_reproduction_sets_more_than_ten_keys(path):
    assert all(len(study.given) <= 10 for study in studies_in(path)) or path.stem.startswith("reproduce_")


def stand_ins(path, folder):
    """Overrides for data that a user must download."""
    source = load_config(path, ()).settings.data.source
    if source.startswith("tfds:"):
        return "data.source=digits", "train.batch_size=16"
    if path.stem in ("reproduce_fashion_mnist", "reproduce_rational"):
        pixels = np.random.default_rng(0).integers(256, size=(200, 32, 32, 3), dtype="u1")
        np.savez(folder / "pictures.npz", x=pixels, y=np.arange(200) % 10)
        return f"data.source={folder / 'pictures.npz'}", "data.task=classification"
    if source.endswith(".bin"):
        (folder / "tokens.bin").write_bytes(np.random.default_rng(0).integers(255, size=200_000, dtype="u2").tobytes())
        return f"data.source={folder / 'tokens.bin'}", "data.tokenizer=bytes"
    if source.startswith("../data/"):
        (folder / "text.txt").write_text(" ".join(map(str, range(5000))))
        return (f"data.source={folder / 'text.txt'}",)
    return ()


@pytest.mark.slow
@pytest.mark.parametrize("path", ONLY_PLANNED, ids=lambda path: path.stem)
def test_a_large_example_plans(path, tmp_path):
    written, left = plan(path, tmp_path / "out", stand_ins(path, tmp_path))
    assert {arm.activation for arm in written.arms} >= set(written.settings.activations)
    assert left.runs >= written.settings.seed_counts[0] * len(written.settings.activations)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("path", sorted({*EXAMPLES} - {*ONLY_PLANNED, SUITE}), ids=lambda path: path.stem)
def test_an_example_runs(path, tmp_path):
    """All arms are planned and one is trained, since compiling is most of the cost."""
    data = stand_ins(path, tmp_path)
    written, _ = plan(path, tmp_path / "out", data)
    arm = written.settings.activations[-1]
    overrides = *data, *SMALL, f"activations={arm}", f"baselines={arm}"
    runs = json.loads(actbench.run(path, tmp_path / "out", overrides=overrides).report("json"))["runs"]
    assert {(run["ablation"], run["model"]) for run in runs} == {(arm.ablation, arm.model) for arm in written.arms}
    assert {run["status"] for run in runs} == {"done"}


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compilation")
def test_the_example_of_a_suite_runs(tmp_path):
    results = actbench.run(SUITE, tmp_path / "out", overrides=(*SMALL, "activations=relu"))
    assert list(results.overall.dropna(subset="score").task) == ["digits", "mnist1d", "diabetes"]
