"""What planning makes of the four kinds of function: their part in run IDs, and the faults that it refuses."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import actbench
from actbench.cli.app import app
from tests.small import ONE_ARM

ALL = ("train.optimizer=lion(weight_decay=0)", "train.loss=cross_entropy", "data.metrics=top,error")


def key(study, *overrides):
    return study.plan(*ONE_ARM, *overrides).manifest.arms[0].swap.key


def edit(study, old, new):
    file = study.root / "plugin.py"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_an_edit_to_a_plugin_in_use_gives_new_run_ids_and_any_other_does_not(own):
    keys = [key(own, *ALL)]
    for old, new in [
        ("lion(learning_rate, b1,", "lion(learning_rate, b1, 0.9,"),
        ("(logits, t", "(2 * logits, t"),
        ("k=2", "k=1"),
        ("False)\ndef error", "True)\ndef error"),
    ]:
        edit(own, old, new)
        keys.append(key(own, *ALL))
    assert len(set(keys)) == 5
    for old, new in [("optax.lamb", "optax.adamw"), ("- 5", "- 6"), ("jnp.abs", "jnp.square"), ("n=200", "n=300")]:
        edit(own, old, new)
    assert key(own, *ALL) == keys[-1]


def test_arguments_count_and_their_spelling_does_not(own):
    same = {key(own, f"train.optimizer={text}") for text in ("lion", "lion(0.9)", "lion( b1=0.90 )")}
    others = {key(own, "train.optimizer=lion(b1=0.8)"), key(own, "train.optimizer=lion", "train.weight_decay=1")}
    assert (len(same), len(same | others)) == (1, 3)
    assert key(own, "data.metrics=top,error") == key(own, "data.metrics=error,top") != key(own)
    assert key(own, "data.metrics=accuracy") == key(own)


def test_a_source_is_read_as_its_npz_is(own):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3))
    np.savez(own.root / "line.npz", x=x, y=1000 + 20 * np.round(x[:, 0] + 0.1 * rng.normal(size=200), 2))
    assert key(own, "data.source=line") == key(own, "data.source=line.npz") != key(own, "data.source=line(seed=1)")
    printed = CliRunner().invoke(
        app, ["data", str(own.config), "--set", "data.source=line(n=50, offset=0.5)", "--json"]
    )
    assert [split["examples"] for split in json.loads(printed.stdout)["splits"]] == [30, 10, 10]


def test_a_users_metric_sees_a_shift_of_the_target_and_so_do_the_run_ids(own):
    keys = []
    for shift in (0, 64):
        np.savez(
            own.root / "shifted.npz", x=np.arange(8.0), y=np.arange(8) / 2 + shift, x_val=[1.5], y_val=[shift + 0.5]
        )
        data = ("data.source=shifted.npz", "data.test_fraction=0")
        keys.append((key(own, *data), key(own, *data, "data.metrics=mae")))
    assert (keys[0][0] == keys[1][0], keys[0][1] == keys[1][1]) == (True, False)


@pytest.mark.slow
def test_ablations_swap_the_optimiser_and_the_loss(own):
    ablations = {"lamb": {"train.optimizer": "lamb"}, "plain": {"train.loss": None}, "short": {"train.epochs": 2}}
    results = own.run(*ONE_ARM, *ALL, f"ablations={ablations}")
    effects = results.effects.set_index("ablation").difference
    assert (results.runs.id.nunique(), effects["plain"]) == (8, 0)
    assert list(results.arms.steps) == [40, 40, 40, 12]
    assert "custom optimiser lion(weight_decay=0)" in results.report("md").replace("\\", "")


OPTIMIZER = "@actbench.optimizer\ndef bad(learning_rate):\n    return "
LOSS = "@actbench.loss\ndef bad(model, x, y):\n    return "
METRIC = "@actbench.metric(higher_is_better=True)\ndef bad(outputs, y):\n    return "
SOURCE = "@actbench.source\ndef bad():\n    return "
KEYS = {"optimizer": "train.optimizer", "loss": "train.loss", "metric": "data.metrics", "source": "data.source"}


@pytest.mark.parametrize(
    ("code", "arguments", "cause"),
    [
        *((kind + "1 / 0", "", r"line 5\) raised ZeroDivisionError") for kind in (OPTIMIZER, LOSS, METRIC, SOURCE)),
        *((kind + "None", "(size=2)", "unknown argument 'size'") for kind in (OPTIMIZER, LOSS, METRIC, SOURCE)),
        *((kind + "None", "", "not NoneType") for kind in (OPTIMIZER, LOSS, METRIC, SOURCE)),
        *((kind + "'text'", "", "not str") for kind in (OPTIMIZER, LOSS, METRIC, SOURCE)),
        (OPTIMIZER + "optax.adam", "", "GradientTransformation, not function"),
        (OPTIMIZER + "optax.sgd(0.1 * learning_rate)", "", "unsupported operand.*learning_rate is a schedule"),
        (OPTIMIZER + "optax.stateless(lambda g, p: jax.tree.map(jnp.sum, g))", "", "names or shapes"),
        (OPTIMIZER + "optax.GradientTransformation(lambda p: 0, lambda g, s, p: (g, p))", "", "of its state"),
        (
            OPTIMIZER + "optax.partition({'a': optax.sgd(1.0)}, {'no_such_layer': 'a'})",
            "",
            "tree structure.*top-level keys are head, hidden",
        ),
        (LOSS + "model(x).mean()", "", r"one loss per example, an array of shape \(16,\), and it has shape \(\)"),
        (LOSS + "model(x)", "", r"has shape \(16, 3\)"),
        (LOSS + "model(x).argmax(-1) != y", "", "bool, which has no gradient"),
        (LOSS + "x.sum(axis=1)", "", "never calls the model"),
        (LOSS + "np.asarray(model(x))[:, 0]", "", "TracerArrayConversionError"),
        (
            LOSS + "jax.lax.while_loop(lambda v: v[0] > 1, lambda v: v / 2, model(x)[:, 0])",
            "",
            "cannot be differentiated",
        ),
        ("@actbench.loss\ndef bad(outputs, y):\n    return 0", "", "must take model, x, y"),
        ("@actbench.loss\ndef bad(model, x, y, weight):\n    return 0", "", "needs a value for weight"),
        (METRIC + "outputs.mean()", "", "one score per example"),
        (METRIC + "outputs[:, :1] - y", "", r"has shape \(7, 7\)"),
        (METRIC + "jnp.log(outputs[:, 0])", "", "not finite"),
        (METRIC + "outputs[:, 0] - outputs.mean()", "", "in another batch"),
        (METRIC + "1 / (outputs[:, 0] - outputs[:, 1])", "", "not finite for the constant predictor"),
        ("@actbench.metric\ndef bad(outputs, y):\n    return y", "", "higher_is_better"),
        (SOURCE + "np.ones((9, 2)), np.ones(9)", "", "not tuple"),
        (SOURCE + "{'x': np.ones((9, 2)), 'labels': np.ones(9)}", "", "has no array y"),
        (SOURCE + "{'x': np.ones((9, 2)), 'y': np.ones(8)}", "", "lengths must match"),
        (SOURCE + "{'x': [[1], [1, 2]], 'y': [0, 1]}", "", "x that is no array"),
        (SOURCE + "{'x': np.random.rand(99, 2), 'y': np.arange(99) % 2}", "", "other data on each call"),
    ],
)
def test_a_faulty_plugin_is_refused_by_name_before_anything_is_written(own, code, arguments, cause):
    (own.root / "faulty.py").write_text(f"import actbench, jax, optax\nimport jax.numpy as jnp, numpy as np\n{code}")
    kind = code.partition("\n")[0].partition("(")[0].removeprefix("@actbench.")
    with pytest.raises(actbench.InputError, match=cause) as refusal:
        own.run(*ONE_ARM, "plugins=faulty.py", f"{KEYS[kind]}=bad{arguments}")
    assert "bad" in str(refusal.value).replace(str(own.root), "")
    assert not own.out.exists()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train.optimizer=adan"], "Did you mean 'adam'"),
        (["train.optimizer=adamw(b1=0.8)"], "takes no arguments.*train.beta1"),
        (["train.optimizer=head_only", "train.weight_decay=0.1"], "head_only has no argument weight_decay"),
        (["train.optimizer=lion(weight_decay=0.2)", "train.weight_decay=0.1"], "given twice"),
        (["train.loss=cross_entrpy"], "Did you mean 'cross_entropy'"),
        (["train.loss=below_zero", "train.label_smoothing=0.1"], "no argument label_smoothing"),
        (["data.source=line", "train.label_smoothing=0.1"], "needs classes or text"),
        (["data.source=line", "data.metrics=macro_f1"], "does not suit a regression task"),
        (["data.source=lien(n=0.5)"], "Did you mean 'line'"),
        (["decision.metric=error"], "Add it to data.metrics"),
        (["train.select_metric=macro_f1"], "Add it to data.metrics"),
    ],
)
def test_a_config_that_misuses_one_is_refused(own, overrides, cause):
    with pytest.raises(actbench.InputError, match=cause):
        own.plan(*ONE_ARM, *overrides)
