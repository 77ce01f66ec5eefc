"""What a folder reuses, and what it never does."""

import shutil

import pytest

from actbench import api
from actbench.errors import InputError
from actbench.training.compiling import LaneFunction
from tests.small import ONE_ARM, arrays

pytestmark = pytest.mark.usefixtures("quick_compilation")

PLUGIN = """import jax.numpy as jnp
import actbench

@actbench.activation
def mine(z, a=0.1):
    return jnp.maximum(z, a * z)
"""
WITH_PLUGIN = ("plugins=plugin.py", "activations=relu,mine", "tune.learning_rates=")


def trained_by(small, *overrides):
    """The (activation, seed) of every record that the run wrote."""
    before = small.snapshot()
    runs = small.run(*overrides).runs
    fresh = {
        f.parent.name for f, state in small.snapshot().items() if f.name == "record.json" and before.get(f) != state
    }
    return {(run.activation, run.seed) for run in runs.itertuples() if run.id in fresh}


def planned(small, *overrides):
    _, left = api.plan(small.config, small.out, overrides)
    return left.runs, left.reused


@pytest.mark.slow
def test_only_what_is_new_is_trained(small):
    assert planned(small) == (2 * (2 + 2 + 2), 0)
    assert not small.out.exists()
    small.run()
    same = ("activations=tanh,relu()", "baselines=relu", "models=mlp(depth=2, width=24, dropout=0)", "seeds=6,5")
    neutral = ("decision.alpha=0.1", "train.checkpoint_seconds=1", "execution.packing=stacked", "probes.enabled=true")
    assert planned(small, *same, *neutral) == (0, 12)
    assert trained_by(small, *same, *neutral) == set()
    assert trained_by(small, "seeds=5,6,7") == {("relu", 7), ("tanh", 7)}
    assert {name for name, _ in trained_by(small, "activations=relu,tanh,silu")} == {"silu"}


def test_a_run_that_serves_two_stages_is_trained_once(small):
    runs = small.run("activations=relu", "tune.learning_rates=1e-2").runs
    assert list(runs[runs.stage == "swap"].id) == list(runs[runs.stage == "tuned"].id)
    assert len(list((small.out / "runs").iterdir())) == 3


def test_a_tuning_run_that_becomes_a_reported_one_gets_its_weights(small):
    small.run("activations=relu", "tune.learning_rates=1e-2")
    assert small.run(*ONE_ARM, "seeds=0", test=True).runs.test_accuracy.min() > 0.5


@pytest.mark.slow
def test_editing_a_plugin_retrains_only_its_arm(small):
    (small.root / "plugin.py").write_text(PLUGIN)
    small.run(*WITH_PLUGIN)
    (small.root / "plugin.py").write_text(PLUGIN.replace("a * z", "a + z"))
    with pytest.raises(InputError, match="code has changed"):
        api.look(small.out)
    assert trained_by(small, *WITH_PLUGIN) == {("mine", 5), ("mine", 6)}


@pytest.mark.slow
def test_a_plugin_that_branches_on_a_knob_is_trained_at_each_value(small):
    (small.root / "plugin.py").write_text(PLUGIN.replace("jnp.maximum(z, a * z)", "jnp.tanh(z) if a > 0.5 else z"))
    knobs = "tune.knobs={'mine': {'a': [0.0, 1.2]}}"
    study = small.run("plugins=plugin.py", "activations=mine,tanh,identity", knobs, "seeds=5").study
    mine, tanh, identity = ([study.runs[t.run_id(0)].final_loss for t in arm.trials] for arm in study.manifest.arms)
    assert [trial.knobs["a"] for trial in study.manifest.arms[0].trials] == [0.6, 0.3]
    assert mine == pytest.approx([tanh[0], identity[1]], rel=1e-2)


@pytest.mark.parametrize("name", ["x_train", "x_val"])
def test_changed_data_is_never_served_old_results(small, name):
    small.run(*ONE_ARM)
    changed = arrays()[name]
    changed[-1, -1] += 0.01
    small.write_data(**{name: changed})
    assert planned(small, *ONE_ARM) == (2, 0)
    with pytest.raises(InputError, match="training data has changed"):
        api.look(small.out)


def test_a_damaged_record_is_trained_again(small):
    before = small.run(*ONE_ARM).study.runs
    next(small.out.glob("runs/*-5/record.json")).write_text("{")
    assert trained_by(small, *ONE_ARM) == {("relu", 5)}
    assert api.load(small.out).study.runs == before


@pytest.mark.parametrize("moved", ["the folder", "the project"])
def test_a_moved_study_can_still_be_tested(small, tmp_path_factory, moved):
    small.run(*ONE_ARM)
    target = tmp_path_factory.mktemp("far") / "away"
    shutil.move(small.out if moved == "the folder" else small.root, target)
    assert len(api.look(target if moved == "the folder" else target / "out").study.tests) == 2


def test_a_finished_study_compiles_no_program_again(small, monkeypatch):
    before = small.run("profile.enabled=true", *ONE_ARM, test=True).study
    monkeypatch.setattr(LaneFunction, "__init__", lambda *_, **__: pytest.fail("a program was made"))
    after = small.run("profile.enabled=true", *ONE_ARM, test=True).study
    assert (after.runs, after.profile, after.looks) == (before.runs, before.profile, before.looks)
