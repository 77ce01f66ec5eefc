"""Runs with a user's code are reused when that code computes the same thing, whatever its text says."""

import importlib
import json
import random
import sys

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import actbench
from actbench import api
from actbench.activations import ACTIVATIONS
from actbench.models import MODELS
from actbench.store import StudyFolder
from actbench.study import specs
from tests.small import start

ONE_RUN = ("tune.learning_rates=", "seeds=5", "train.steps=10")
PLUGIN = """import json, pathlib
import jax, jax.numpy as jnp, optax
import actbench
import neighbour

{comment}
@actbench.activation
def inner(z):
    return jnp.clip(z, -{clip}, {clip})

@jax.custom_jvp
def bent(z):
    return jnp.maximum(z, neighbour.LEAK * z)

bent.defjvp(lambda z, t: (bent(*z), {rule} * jnp.where(z[0] > 0, 1, neighbour.LEAK) * t[0]))

@jax.jit
def {helper}(z):
    return bent(inner(z))

@actbench.activation
def mine(z):
    "{docstring}"
    {local} = {helper}(z)
    {unused}
    return {local}

@actbench.model
def net(act, in_shape, out_dim, rngs, width=8):
    from flax import nnx
    depth = json.loads(pathlib.Path(__file__).with_name("depth.json").read_text())
    layers = [act.dense(n_in, width) for n_in in [in_shape[0], *[width] * (depth - 1)]]
    head = nnx.Linear(width, out_dim, kernel_init=nnx.initializers.normal({spread}), rngs=rngs)
    return nnx.Sequential(*layers, head)

@actbench.optimizer
def stepper(learning_rate):
    return optax.sgd(learning_rate, {momentum})

@actbench.loss
def scaled(model, x, y):
    return {weight} * optax.softmax_cross_entropy_with_integer_labels(model(x), y)

@actbench.metric(higher_is_better=True)
def top(outputs, y):
    return outputs.max(-1) + {offset}
"""
MEANING = {
    "clip": [7, 8, 0.5],
    "rule": [1.0, 0.5],
    "leak": [0.1, 0.3],
    "depth": [1, 2],
    "spread": [0.1, 0.3],
    "momentum": [0.9, 0.5],
    "weight": [1.0, 2.0],
    "offset": [0.0, 1.0],
}
SPELLING = {
    "comment": ["", "# A comment."],
    "docstring": ["A function.", "Another sentence."],
    "local": ["y", "result"],
    "helper": ["both", "composed"],
    "unused": ["pass", "spare = jnp.exp(z) @ jnp.ones((z.shape[-1], 3))", "if False: return z"],
}
FIRST = {name: values[0] for name, values in (MEANING | SPELLING).items()}
ALL_KINDS = (*ONE_RUN, "plugins=plugin.py", "models=net", "activations=mine", "train.optimizer=stepper")
ALL_KINDS += ("train.loss=scaled", "data.metrics=top")


def write(small, state):
    (small.root / "plugin.py").write_text(PLUGIN.format(**state))
    (small.root / "neighbour.py").write_text(f"LEAK = {state['leak']}\n")
    (small.root / "depth.json").write_text(json.dumps(state["depth"]))


def scores(results):
    (run,) = results.runs.itertuples()
    return run.val_loss, run.final_loss, getattr(run, "val_top", 0)


def records(small):
    return {file: file.stat().st_mtime_ns for file in small.out.glob("runs/*/record.json")}


def is_due(small, *overrides):
    return api.plan(small.config, small.out, overrides)[1].runs > 0


@pytest.fixture(autouse=True)
def without_leftovers():
    yield
    for registry in (ACTIVATIONS, MODELS):
        for name in ("from_cell", "twin"):
            registry.own.pop(name, None)


@pytest.mark.slow
@pytest.mark.parametrize("edits", [4, 10])
def test_after_random_edits_the_scores_are_those_of_a_fresh_folder(small, edits):
    rng, state, fresh = random.Random(0), dict(FIRST), {}
    for step in range(edits):
        for name, values in rng.sample(list(SPELLING.items()), 2) + rng.sample(list(MEANING.items()), step % 2):
            state[name] = rng.choice([value for value in values if value != state[name]])
        write(small, state)
        meaning, before = tuple(state[name] for name in MEANING), records(small)
        if rng.random() < 0.4:
            process = start(*small.command("run", *ALL_KINDS))
            assert process.communicate(timeout=300) and process.returncode == 0  # noqa: PT018
        else:
            small.run(*ALL_KINDS)
        assert (records(small) == before) == (meaning in fresh), state
        if meaning not in fresh:
            fresh[meaning] = scores(small.run(*ALL_KINDS, out=f"fresh{step}"))
        assert scores(actbench.load(small.out)) == pytest.approx(fresh[meaning], rel=1e-6), state


@pytest.mark.slow
def test_each_edit_of_meaning_retrains_and_no_edit_of_spelling_does(small):
    write(small, FIRST)
    small.run(*ALL_KINDS)
    for name, values in (MEANING | SPELLING).items():
        for value in values[1:]:
            write(small, FIRST | {name: value})
            assert is_due(small, *ALL_KINDS) == (name in MEANING), name


@pytest.mark.slow
def test_a_comment_after_the_look_keeps_the_runs_the_costs_and_the_one_look(small):
    overrides = (*ALL_KINDS, "profile.enabled=true")
    write(small, FIRST)
    before = small.run(*overrides, test=True).study
    write(small, FIRST | {"comment": "# A comment.", "docstring": "More words."})
    (run_id,) = before.runs
    assert actbench.load(small.out).model(run_id)(jnp.ones((1, 6))).shape == (1, 3)
    after = small.run(*overrides, test=True).study
    assert (after.runs, after.profile, len(after.looks)) == (before.runs, before.profile, 1)
    write(small, FIRST | {"depth": 2})
    for refused in (lambda: api.look(small.out), lambda: actbench.load(small.out).model(run_id)):
        with pytest.raises(actbench.InputError, match="has changed"):
            refused()
    assert len(actbench.load(small.out).study.looks) == 1


@pytest.mark.slow
def test_a_notebooks_global_reaches_the_gain_the_training_and_a_jitted_helper(small):
    cell = {"slope": 0.1}
    helper = jax.jit(lambda z: jnp.maximum(z, cell["slope"] * z))

    @actbench.activation
    def from_cell(z):
        return helper(z)

    overrides = (*ONE_RUN, "activations=from_cell")
    first = small.run(*overrides)
    cell["slope"] = 0.9
    second = small.run(*overrides)
    assert any("code of from_cell in mlp" in warning for warning in second.study.manifest.warnings)
    built_in = small.run(*ONE_RUN, "activations=leaky_relu(alpha=0.9)", out="built-in")
    assert scores(second) == pytest.approx(scores(built_in), rel=1e-4)
    for lost in ("nothing", "specs.json"):
        (small.out / lost).unlink(missing_ok=True)
        cell["slope"] = 0.1
        assert not is_due(small, *overrides)
        cell["slope"] = 0.5
        assert is_due(small, *overrides)
    assert scores(first) != scores(second)


def test_a_class_from_another_cell_and_a_module_that_was_imported_before_its_edit(small, monkeypatch):
    monkeypatch.syspath_prepend(small.root)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (small.root / "early.py").write_text("FACTOR = 1.0\n")
    early = importlib.import_module("early")
    cell = {"finish": lambda x: x}

    @actbench.model
    def from_cell(act, in_shape, out_dim, rngs, width=8):
        return nnx.Sequential(
            act.dense(6, width), act.linear(width, out_dim), lambda x: cell["finish"](early.FACTOR * x)
        )

    overrides = (*ONE_RUN, "activations=relu", "models=from_cell")
    small.run(*overrides)
    (small.root / "early.py").write_text("FACTOR = 2.0\n")
    assert not is_due(small, *overrides)
    importlib.reload(early)
    assert is_due(small, *overrides)
    early.FACTOR, cell["finish"] = 1.0, jnp.tanh
    assert is_due(small, *overrides)
    del sys.modules["early"]


def test_a_lost_specs_file_does_not_give_changed_code_the_old_keys(small):
    cell = {"slope": 0.1}

    @actbench.activation
    def from_cell(z):
        return jnp.maximum(z, cell["slope"] * z)

    overrides = (*ONE_RUN, "activations=from_cell")
    plan = small.plan(*overrides)
    StudyFolder(small.out).write_manifest(plan.manifest, plan.root)
    assert api.plan(small.config, small.out, overrides)[0].arms == plan.manifest.arms
    cell["slope"] = 0.5
    (before,), (now,) = plan.manifest.arms, api.plan(small.config, small.out, overrides)[0].arms
    assert not {before.swap.key, before.cost_key} & {now.swap.key, now.cost_key}


def test_two_names_for_one_function_are_two_arms(small):
    @actbench.activation
    def from_cell(z):
        return jnp.tanh(z)

    @actbench.activation
    def twin(z):
        return jnp.tanh(z)

    manifest, left = api.plan(small.config, small.out, (*ONE_RUN, "activations=from_cell,twin"))
    assert (left.runs, len({arm.swap.key for arm in manifest.arms})) == (2, 2)


@pytest.mark.slow
def test_an_upgrade_keeps_the_runs_only_of_unchanged_source_that_gives_the_same_values(small, monkeypatch):
    write(small, FIRST)
    small.run(*ALL_KINDS)
    traced = specs.behaviour
    monkeypatch.setattr(specs, "tracer", lambda: "newer")
    monkeypatch.setattr(specs, "behaviour", lambda *arguments: traced(*arguments) + " as a newer JAX traces it")
    write(small, FIRST | {"clip": 8})
    assert is_due(small, *ALL_KINDS)
    write(small, FIRST | {"depth": 2})
    assert is_due(small, *ALL_KINDS)
    write(small, FIRST)
    before = records(small)
    small.run(*ALL_KINDS)
    assert records(small) == before
    write(small, FIRST | {"comment": "# A comment."})
    assert not is_due(small, *ALL_KINDS)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("jax_enable_x64", True),
        ("jax_default_prng_impl", "rbg"),
        ("jax_threefry_partitionable", False),
        ("jax_random_seed_offset", 3),
    ],
)
@pytest.mark.slow
def test_jaxs_global_settings_change_no_score_and_stay_the_callers(small, name, value):
    overrides = (*ONE_RUN, "activations=tanh", "models=mlp(width=24, dropout=0.2)", "probes.enabled=true")
    usual, before = small.run(*overrides, test=True, out="usual").study, jax.config.values[name]
    jax.config.update(name, value)
    try:
        unusual = small.run(*overrides, test=True).study
        assert jax.config.values[name] == value
    finally:
        jax.config.update(name, before)
    assert (unusual.runs, unusual.tests) == (usual.runs, usual.tests)
