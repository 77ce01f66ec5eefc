"""What `plan` and `run` say about the settings."""

import numpy as np
import pytest

from actbench.config.defaults import KEYS
from actbench.records.study import Resolved
from actbench.report.commands.choices import choices


def described(small, *overrides):
    plan = small.plan(*overrides)
    found = choices(Resolved(plan.manifest, plan.arms[0].workload.train))
    assert {key for choice in found for key in (*choice.given, *choice.defaults)} <= set(KEYS)
    return {choice.topic: choice for choice in found}


def test_the_users_values_are_told_from_the_defaults(small):
    found = described(small, "decision.metric=loss", "train.warmup_steps=7")
    assert found["length"].line == (
        "Length: 40 steps, each of 16 examples. A run makes 6.67 passes over the training split. "
        "[yours: train.steps, train.batch_size]"
    )
    assert found["metric"].line == (
        "Metric: loss, where lower is better, with a margin of 1% of the baseline's score. "
        "[yours: decision.metric; default: decision.margin]"
    )
    assert (found["metric"].given, found["metric"].defaults) == ({"decision.metric": "loss"}, {"decision.margin": "1%"})
    assert found["split"].text.startswith("data.npz has 96 training, 45 validation and 50 test examples.")
    assert found["schedule"].text.startswith("7 steps of warm-up")
    assert found["evaluation"].text.endswith("The weights with the best loss are kept.")
    assert "tokenizer" not in found


@pytest.mark.parametrize(
    ("overrides", "topic", "text"),
    [
        (["tune.learning_rates=", "train.learning_rate=0.02"], "tuning", "none. Every run has the rate 0.02."),
        (["tune.recipe={}"], "tuning", "each arm gets 2 trials on 1 seed, over the rates 0.003 and 0.03. Untuned"),
        (["tune.extend=3", "tune.max_seeds=4"], "tuning", "up to 3 more values beyond each end of the grid"),
        (['tune.recipe={"train.clip": [0.5, 2]}'], "optimiser", "Tuned runs choose their own train.clip."),
        (["train.optimizer=sgd", "train.momentum=0.5"], "optimiser", "SGD with momentum 0.5"),
        (["seeds=range(5, 14)", "decision.settle_at=3,6"], "seeds", "3 for each arm. --test goes on to 6 or 9 while"),
        (["train.steps=None", "train.epochs=2"], "length", "12 steps, each of 16 examples. A run makes 2.00 passes"),
        (["train.eval_examples=30"], "evaluation", "every 10 steps, on 30 of the 45 validation examples."),
    ],
)
def test_each_sentence_follows_its_settings(small, overrides, topic, text):
    assert text in described(small, *overrides)[topic].text


def test_a_ladder_is_described_by_its_first_rung(small):
    found = described(small, 'ladder={"S": {"train.epochs": 2, "train.clip": 3}, "M": {"train.steps": 80}}')
    assert found["length"].text.startswith("12 steps")
    assert found["length"].text.endswith("That is rung S, and the others have their own values.")
    assert found["length"].given == {"train.epochs": 2, "train.batch_size": 16}
    assert found["optimiser"].text.endswith("norm 3. That is rung S, and the others have their own values.")
    assert "rung" not in found["metric"].text


def test_a_text_names_its_tokenizer(small):
    (small.root / "a.txt").write_text("".join(np.random.default_rng(0).choice(list("abcdef "), 6000)))
    found = described(small, "data.source=a.txt", "models=transformer(width=8, depth=1, heads=1, context=8)")
    assert found["tokenizer"].line.startswith("Tokenizer: bytes, with a vocabulary of 25")
    assert found["tokenizer"].defaults == {"data.tokenizer": "bytes"}
    assert "repeat" in found["split"].text
    assert "each of 128 tokens in 16 windows" in found["length"].text
