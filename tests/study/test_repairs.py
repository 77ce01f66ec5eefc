"""What a study does before its look, and where its `Next:` commands lead. Each command is followed as it is printed."""

import shlex
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import actbench
from actbench import api
from actbench.cli.app import app
from actbench.config.defaults import DEFAULTS
from actbench.errors import LookRefused
from actbench.executors import local
from tests.small import CONFIG, arrays
from tests.study.test_settling import Listener, timed  # noqa: F401

LEFT_ALONE = ("tune.extend", "tune.max_seeds", "tune.seeds", "seeds")
ON_LOSS = ("decision.metric=loss", "decision.margin=0.05")


@pytest.fixture
def free(small):
    """The small study with the default design, in a folder whose name needs quoting."""
    lines = [line for line in CONFIG.splitlines() if line.strip().partition(" =")[0][2:] not in LEFT_ALONE]
    small.config.write_text("\n".join(lines))
    small.out = small.root / "my study's out"
    return small


def follow(command):
    name, *arguments = shlex.split(command)
    assert (name, CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code) == ("actbench", 0)


def decision(study):
    (found,) = study.report()["decisions"]
    return found


@pytest.mark.slow
def test_a_look_first_extends_a_grid_that_is_far_too_low_and_the_same_command_then_does_nothing(free, monkeypatch):
    far = (*ON_LOSS, "tune.learning_rates=1e-7,1e-6,5e-6", "activations=relu,identity")
    monkeypatch.setitem(DEFAULTS["all"], "tune.extend", 1)
    assert set(free.run(*far).arms.query("stage == 'tuned'").edge) == {"highest"}
    assert shlex.split(decision(free)["next"]) == ["actbench", "test", str(free.out)]
    with monkeypatch.context() as patch:
        patch.setattr(local.ThisMachine, "train", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            api.look(free.out)
    assert actbench.load(free.out).study.look_count == 0
    first = api.look(free.out)
    assert first.arms.edge.isna().all()
    assert (first.study.look_count, decision(free)["standing"]) == (1, "confirmatory")
    monkeypatch.delattr(local.ThisMachine, "train")
    again = free.run(*far, test=True)
    assert (again.study.looks, again.study.runs.keys()) == (first.study.looks, first.study.runs.keys())


@pytest.mark.slow
def test_a_look_that_no_repair_can_help_is_refused_unless_the_user_chose_the_design(free):
    broken = (
        "import actbench\nimport jax.numpy as jnp\n\n@actbench.activation\ndef wild(z):\n    return jnp.exp(40 * z)"
    )
    (free.root / "wild.py").write_text(broken)
    overrides = ("plugins=wild.py", "activations=wild,relu", "init=lecun", "tune.seeds=0")
    with pytest.raises(LookRefused, match=r"every trial of wild .* diverged.*name another baseline") as refusal:
        free.run(*overrides, test=True)
    kept = actbench.load(free.out).study
    assert (kept.look_count, kept.tests, decision(free)["next"]) == (0, {}, None)
    assert free.run(*overrides, "seeds=100,101", test=True, out="fixed").study.look_count == 1
    follow(str(refusal.value).rpartition("run: ")[2])
    after = actbench.load(free.out).study
    assert after.look_count == 1
    assert after.runs.keys() >= kept.runs.keys()


def test_a_look_first_takes_a_profile_that_a_limit_needs(small, timed):  # noqa: F811
    small.run("profile.enabled=true", "decision.max_time_ratio=1.25")
    (small.out / "profile.json").unlink()
    assert api.look(small.out).study.profile


@pytest.mark.slow
def test_the_users_own_limits_are_not_repaired_and_the_commands_that_are_offered_settle_it(small, timed):  # noqa: F811
    small.out = small.root / "my study's out"
    overrides, declining = ["decision.metric=loss", "decision.margin=0.3", "decision.max_time_ratio=2"], Listener(False)
    results = actbench.run(small.config, small.out, True, overrides=overrides, progress=declining)
    assert (results.study.look_count, results.study.manifest.settings.tune.extend) == (0, 0)
    (message,) = declining.said
    assert "the best learning rate of relu" in message
    assert "not measured" in message
    commands = [message.rpartition("with: ")[2]]
    while commands[-1]:
        assert len(commands) < 5
        follow(commands[-1])
        commands.append(decision(small)["next"])
    assert small.report()["test_looks"] == 1
    assert decision(small)["finding"] in ("ties", "no better")


@pytest.fixture
def large_test_split(small):
    found, rng = arrays(), np.random.default_rng(1)
    labels = rng.integers(3, size=4000)
    centres = np.random.default_rng(0).normal(size=(3, 6))
    small.write_data(x_test=(centres[labels] + rng.normal(size=(4000, 6))).astype(found["x_test"].dtype), y_test=labels)
    return small


@pytest.mark.slow
@pytest.mark.parametrize("design", ["seeds=5", "tune.learning_rates="])
def test_after_a_look_one_command_settles_what_the_design_left_open(large_test_split, design):
    study = large_test_split
    study.run(*ON_LOSS, "activations=sigmoid,relu", "train.learning_rate=3e-3", design, test=True)
    assert decision(study)["finding"] == "unsettled"
    follow(decision(study)["next"])
    found = decision(study)
    assert found["finding"] != "unsettled"
    assert (found["standing"], found["next"]) == ("exploratory", None)
