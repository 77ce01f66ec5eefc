"""What a message tells the user to do exists, and works when it is followed."""

import ast
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer

import actbench
from actbench import InputError
from actbench.cli.app import app
from actbench.config.defaults import KEYS
from actbench.records.study import Resolved
from actbench.report.commands.choices import choices
from tests.small import arrays

PACKAGE = Path(actbench.__file__).parent
SECTIONS = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
SUFFIXES = {"bin", "csv", "json", "jsonl", "npy", "npz", "py", "txt"}
OTHER_PROGRAMS = ("scancel ", "hf download ")


@pytest.fixture(scope="module")
def sentences():
    """Every text in the package that has several words and is no docstring, with `{}` for what it fills in."""

    def texts(node):
        match node:
            case ast.Expr(value=ast.Constant()):
                pass
            case ast.Constant(value=str() as text):
                yield text
            case ast.JoinedStr(values=parts):
                yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in parts)
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from texts(child)

    found = (text for file in PACKAGE.rglob("*.py") for text in texts(ast.parse(file.read_text())))
    return [text for text in found if " " in text]


def named(pattern, sentences):
    found = {name for text in sentences for name in re.findall(pattern, text)}
    assert found
    return found


def test_the_keys_commands_flags_and_extras_that_messages_name_exist(sentences):
    keys = named(rf"(?<![\w./])(?:{SECTIONS})\.[a-z_0-9]+\b(?!\{{)", sentences)
    assert {key for key in keys if key.partition(".")[2] not in SUFFIXES} <= set(KEYS)

    commands = typer.main.get_command(app).commands
    flags = {name: {flag for option in each.params for flag in option.opts} for name, each in commands.items()}
    own = [text for text in sentences if not any(name in text for name in OTHER_PROGRAMS)]
    assert named(r"(?<![\w-])--[a-z][a-z-]*", own) <= set().union(*flags.values())
    for command, rest in named(r"`actbench ([a-z-]+)([^`]*)`", sentences):
        assert set(re.findall(r"--[a-z-]+", rest)) <= flags[command]

    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = named(r"(?:ACTBENCH_EXTRAS=|PATH\[|the (?=`\w+` extra)`)(\w+)", sentences)
    assert extras <= project["optional-dependencies"].keys()


def refusal(small, *overrides):
    with pytest.raises(InputError) as caught:
        small.plan(*overrides)
    return str(caught.value)


PLUGIN = """import actbench, optax

@actbench.optimizer
def plain(learning_rate):
    return optax.sgd(learning_rate)
"""


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (["train.epochs=2"], []),
        (["seeds=range(5)", "tune.seeds=0,1"], []),
        (["train.steps=None", "train.tokens_per_param=20"], ["train.steps=40"]),
        (["data.source=mnist1d", "data.split=group", "data.group=site"], []),
        (["plugins=own.py", "train.optimizer=plain", "train.weight_decay=0.1"], []),
        (["data.val_fraction=0", "data.source=plain.npz"], ["tune.learning_rates="]),
    ],
    ids=str,
)
def test_the_settings_that_a_refusal_spells_out_work(small, mistake, fix):
    (small.root / "own.py").write_text(PLUGIN)
    np.savez(small.root / "plain.npz", x=arrays()["x_train"], y=arrays()["y_train"])
    advice = refusal(small, "activations=relu", *mistake).partition(". ")[2]
    spelled = re.findall(rf"(?:{SECTIONS})\.\w+=(?:range\(.*?\)|'\w+'|\w+)", advice)
    assert spelled
    assert small.plan("activations=relu", *mistake, *spelled, *fix).arms


@pytest.mark.parametrize(
    ("mistake", "advice", "fix"),
    [
        ("train.augment=flip", "Empty train.augment", "train.augment="),
        ("tune.seeds=", "empty learning_rates to skip tuning", "tune.learning_rates="),
        ("tune.learning_rates= tune.recipe={'train.clip':[1,2]}", "or empty recipe", "tune.recipe="),
        ("train.warmup_steps=4 train.warmup_fraction=0.1", "Set one of them to None", "train.warmup_steps=None"),
        ("train.schedule=wsd train.warmup_steps=35", "Lower warmup_steps or", "train.decay_fraction=0.1"),
        ("decision.settle_at=2,4", "Add seeds", "seeds=range(5,10)"),
        ("decision.metric=macro_f1", "Add it to data.metrics", "data.metrics=macro_f1"),
        ("data.task=regression decision.metric=macro_f1", "Choose from: ", "decision.metric=rmse"),
        ("data.group=a data.split=random", "or unset data.group", "data.group="),
        ("data.task=binary", 'Set data.task to "classification"', 'data.task="classification"'),
        ("models=transformer", "resmlp for tables", "models=resmlp(width=8,depth=1)"),
        ("models=mlp(norm=batch) train.accumulate=16", "Lower train.accumulate", "train.accumulate=8"),
        ("activations=swish(2)", "as in swish(beta=1)", "activations=swish(beta=1)"),
        ("activations=formula('a*z')", "A knob needs a value: a=1", "activations=formula('a*z',a=1)"),
        (
            "activations=formula('prelu(z)')",
            "Write leaky_relu(z, a), and give the formula a=0.25, learn=True",
            "activations=formula('leaky_relu(z,a)',a=0.25,learn=True)",
        ),
        (
            "tune.recipe={'train.clip':[1,2]} ablations={'a':{'train.clip':3}}",
            "Set tune.recipe here too",
            "ablations={'a':{'train.clip':3,'tune.recipe':{'train.beta1':[0.8,0.9]}}}",
        ),
    ],
)
def test_the_advice_of_a_common_refusal_works(small, mistake, advice, fix):
    mistaken = ["activations=relu", *mistake.split()]
    assert advice in refusal(small, *mistaken)
    assert small.plan(*mistaken, fix).arms


def test_a_margin_that_the_user_set_is_not_called_the_default(small):
    plan = small.plan("decision.metric=loss", "decision.margin=0.005")
    assert not [warning for warning in plan.manifest.warnings if "default" in warning]
    (metric,) = (
        each for each in choices(Resolved(plan.manifest, plan.arms[0].workload.train)) if each.topic == "metric"
    )
    assert metric.line.endswith("[yours: decision.metric, decision.margin]")
