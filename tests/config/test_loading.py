import re
from pathlib import Path

import numpy as np
import pydantic
import pytest

import actbench
from actbench.config import load_config
from actbench.errors import InputError


def settings(*overrides):
    return load_config(actbench.default_config(), overrides).settings


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("activations", "relu,gelu", ("relu", "gelu")),
        ("activations", "relu,smooth_leaky(a=0.2, tau=2)", ("relu", "smooth_leaky(a=0.2, tau=2)")),
        ("models", "'mlp(width=8, depth=1)'", ("mlp(width=8, depth=1)",)),
        ("train.steps", "2e3", 2000),
        ("train.weight_decay", "0.1", 0.1),
        ("train.clip", "None", None),
        ("train.shuffle", "false", False),
        ("budget.match", "none", "none"),
        ("seeds", "7", (7,)),
        ("seeds", "[7, 8]", (7, 8)),
        ("seeds", "range(7, 10)", (7, 8, 9)),
        ("tune.learning_rates", "", ()),
        ("tune.learning_rates", "1e-3,1", (0.001, 1.0)),
        ("tune.knobs", "{'f(a=0.1)': {'a': [0.1, 1]}}", {"f(a=0.1)": {"a": (0.1, 1.0)}}),
        ("ablations", '{"d": {"train.shuffle": false}}', {"d": {"train.shuffle": False}}),
    ],
)
def test_an_override_gets_its_type(key, text, expected):
    value = settings(f"{key}={text}")
    for part in key.split("."):
        value = getattr(value, part)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "Did you mean 'train.steps'"),
        ("train.steps", "KEY=VALUE"),
        ("train=5", "train is a section"),
        ("train.steps=2.5", "train.steps"),
        ("train.steps=0", "train.steps"),
        ("train.learning_rate=nan", "finite"),
        ("train.schedule=linear", "'wsd'"),
        ("train.warmup_steps=1000", "fewer than steps"),
        ("tune.seeds=0,100", "overlap"),
        ("seeds=5,5", "duplicate"),
        ("activations=", "activations is empty"),
        ("tune.seeds=", "tuning seeds"),
        ("seeds=range(5, 1000000000000)", "100,000"),
        ("tune.trials=1e6", "100,000"),
    ],
)
def test_a_bad_value_is_named(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        settings(override)


def test_tuning_seeds_do_not_matter_without_tuning():
    assert settings("seeds=0,1", "tune.learning_rates=").seeds == (0, 1)


def test_python_values_of_other_types_are_accepted():
    c = actbench.default_config()
    c.seeds, c.train.steps, c.data.source = np.arange(5, 8), 2e3, Path("a.npz")
    c.tune.learning_rates = np.logspace(-2, -1, 2)
    c.ablations = {"decay": {"train.weight_decay": 0.1}}
    found = load_config(c).settings
    assert (found.seeds, found.train.steps, found.data.source) == ((5, 6, 7), 2000, "a.npz")
    assert found.tune.learning_rates == (0.01, 0.1)


def test_the_config_is_locked_and_the_settings_are_frozen():
    with pytest.raises(AttributeError):
        actbench.default_config().train.step = 1
    with pytest.raises(pydantic.ValidationError):
        settings().train.steps = 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("c.train.step = 1", "line 4: unknown config key 'step'. Did you mean 'steps'?"),
        ("c.trian.steps = 1", "line 4: unknown config key 'trian'. Did you mean 'train'?"),
        ("c.train.steps = 1 / 0", "line 4: ZeroDivisionError"),
        ("c.train.steps = (", "SyntaxError"),
        ("c = None", "returns nothing"),
    ],
)
def test_a_fault_in_the_file_names_its_line(tmp_path, line, message):
    file = tmp_path / "study.py"
    file.write_text(
        f"import actbench\ndef get_config():\n    c = actbench.default_config()\n    {line}\n    return c\n"
    )
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(file)


def test_a_file_saved_on_windows_reads_the_same(small):
    clean = load_config(small.config)
    small.config.write_bytes(b"\xef\xbb\xbf" + small.config.read_bytes().replace(b"\n", b"\r\n"))
    assert load_config(small.config) == clean


def test_a_path_typed_in_the_shell_is_found_from_there(small, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "mine.npz").touch()
    monkeypatch.chdir(tmp_path / "elsewhere")
    config = load_config(small.config, ["data.source=mine.npz"])
    assert (config.root / config.settings.data.source).samefile("mine.npz")


def test_rungs_are_chosen_by_name(small):
    rungs = {name: {"train.steps": steps} for name, steps in (("S", 10), ("M", 20), ("L", 40))}
    whole = load_config(small.config, [f"ladder={rungs}"])
    assert list(whole.overridden(["ladder=M, S"]).settings.ladder.items()) == [("S", rungs["S"]), ("M", rungs["M"])]
    assert whole.overridden(["ladder="]).settings.ladder == {}
    with pytest.raises(InputError, match="unknown rung 'XL'"):
        whole.overridden(["ladder=S,XL"])
    with pytest.raises(InputError, match="no rungs to choose from"):
        load_config(small.config, ["ladder=S"])
