"""Inputs that once ended in a traceback, or were misread."""

import functools

import numpy as np
import pytest

import actbench
from actbench import InputError
from actbench.config import load_config
from actbench.models import resolve_model
from actbench.resolve import resolve
from actbench.specs import split_list

HUGE = "9" * 400


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ablations=" + '{"a": ' * 3000 + "1" + "}" * 3000, "ablations: is nested more than 20 deep"),
        ("ladder=" + '{"a": ' * 300 + "1" + "}" * 300, "ladder: is nested more than 20 deep"),
        ("tune.recipe=" + "-" * 30000 + "1", "tune.recipe: is nested more than 20 deep"),
        ("tune.knobs={'elu': {[]: 1}}", "tune.knobs: should be a dictionary"),
        ("tune.knobs={'elu': {'alpha': {2, 1}}}", "holds a set, which has no order"),
        ("ablations={'a': {'models.width': ...}}", "ablations: holds Ellipsis"),
        ("ablations={'a': {'models.width': b'\\xff'}}", "ablations: holds b'"),
        ("ablations={'a': {'models.width': 1e999}}", "not finite"),
        ("ablations={'a': {'init': 'he', 'models.width': {}}}", "width should be a valid integer"),
        (f"tune.recipe={{'train.clip': [1, {HUGE}]}}", "too large for a float"),
        ("tune.recipe={'train.warmup_steps': [-1e308, 1e308]}", "wider than a float can hold"),
        ("tune.learning_rates=1e-300,1e300", "1e-300 does not fit float32"),
        ("cluster.memory_gb=1e308", "cluster.memory_gb: should be less than"),
        ("decision.alpha=1e-300", "decision.alpha: should be at least 1e-12"),
        ("train.select_metric=caf\udce9", "train.select_metric: holds a character that is not valid in UTF-8"),
        ("data.source=~nobody-here/a.csv", "data.source: the home folder of '~nobody-here' is unknown"),
        ("plugins=" + "a" * 300 + ".py", "plugins: .* is too long for a path"),
        ("models=llama(pretrained='~nobody-here/a')", "the home folder of '~nobody-here' is unknown"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_an_override_is_refused(small, override, message):
    with pytest.raises(InputError, match=message):
        small.plan(override)


def test_a_config_file_nested_3000_deep_is_refused():
    config = actbench.default_config()
    config.ablations = functools.reduce(lambda inner, _: {"a": inner}, range(3000), {})
    with pytest.raises(InputError, match="nested more than 20 deep"):
        load_config(config)


def test_a_rung_may_hold_a_range_and_numpy_values():
    config = actbench.default_config()
    config.ladder = {"S": {"seeds": range(100, 103), "train.steps": np.int64(5), "tune.learning_rates": np.ones(1)}}
    stored = load_config(config).settings.dotted()["ladder"]
    assert stored == {"S": {"seeds": [100, 101, 102], "train.steps": 5, "tune.learning_rates": [1.0]}}


def test_a_grid_extends_only_as_far_as_float32(small):
    trials = small.plan("activations=relu", "tune.learning_rates=1e-10,1e10", "tune.extend=20").manifest.arms[0].trials
    assert sorted(trial.learning_rate for trial in trials) == [1e-30, 1e-10, 1e10, 1e30]


def test_the_largest_share_of_evaluation_limits_nothing(small):
    train = small.plan("activations=relu", "train.eval_every=None", "train.eval_share=1e308").arms[0].workload.train
    assert (train.eval_every, train.eval_examples, train.score_examples) == (None, None, None)


def test_a_huge_number_in_a_spelling_is_refused():
    with pytest.raises(InputError, match="too large for a float"):
        resolve(f"formula('a * z', a=1, ranges=dict(a=(-{HUGE}, 2)))")


@pytest.mark.parametrize("rule", ["0", "0.5", "False", "[he]"])
def test_a_models_init_is_a_name(rule):
    with pytest.raises(InputError, match="init must name a rule"):
        resolve_model(f"mlp(init={rule})")


def test_an_escaped_quote_does_not_end_an_item():
    assert split_list(r"elu(name='a\', b'), relu") == [r"elu(name='a\', b')", "relu"]
