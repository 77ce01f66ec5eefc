"""What a forecast does without the GPU compiler: cards, missing data, and a stored forecast in a report."""

import importlib.metadata
import json
import shutil

import pytest

import actbench
from actbench import InputError
from actbench.cards import CARDS, parse_cards, spelling_of
from actbench.config import load_config
from actbench.records.study import ArmForecast, Forecast
from actbench.report.publishing import publish
from actbench.store import StudyFolder
from actbench.study.plan import make_plan
from actbench.target import Target

LLAMA = ("models=llama(width=16, depth=1, heads=2, context=8)", "activations=gelu", "tune.learning_rates=")


@pytest.mark.parametrize(
    ("text", "usual"), [("h100x8", "h100x8"), ("l4", "l4"), ("l4x1", "l4"), (" RTX 4090 × 2", "rtx4090x2")]
)
def test_cards_are_spelled_with_their_count(text, usual):
    assert spelling_of(*parse_cards(text)) == usual


@pytest.mark.parametrize("text", ["v100", "", "h100x", "8xh100", "h100x-1", "h100x" + "9" * 5000])
def test_an_unknown_card_lists_the_known_ones(text):
    with pytest.raises(InputError, match="a100, b200, h100, h200, l4, rtx4090") as error:
        actbench.plan(actbench.default_config(), on=text)
    assert len(str(error.value)) < 300


@pytest.mark.parametrize("text", ["h100x0", "h100x64"])
def test_the_cards_are_those_of_one_machine(text):
    with pytest.raises(InputError, match="from 1 to 16"):
        parse_cards(text)


@pytest.mark.parametrize(("name", "tflops"), [("a100", 19.5), ("h100", 67), ("l4", 30.3), ("rtx4090", 82.6)])
def test_the_units_and_clocks_give_the_data_sheets_float32_rate(name, tflops):
    assert CARDS[name].peak_flops("float32") == pytest.approx(tflops * 1e12, rel=0.01)


def test_a_missing_extra_is_named_before_the_data_is_read(monkeypatch):
    def version(name, installed=importlib.metadata.version):
        if "cuda" in name:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    with pytest.raises(InputError, match=r"ACTBENCH_EXTRAS=forecast.*pip install 'actbench-jax\[forecast\]'"):
        actbench.plan(actbench.default_config(), on="h100", overrides=["data.source=missing.csv"])


def planned(*overrides, needs_data=False):
    config = load_config(actbench.default_config(), [*LLAMA, *overrides])
    return make_plan(config, target=Target.of("h100x8"), needs_data=needs_data)


@pytest.mark.parametrize("source", [(), ("data.source=absent/*.bin",), ("data.source=absent.jsonl",)])
def test_a_language_model_is_planned_from_its_vocabulary_alone(source):
    manifest = planned("data.vocab_size=100", "train.tokens_per_param=20", *source).manifest
    (arm,) = manifest.arms
    assert (arm.out_dim, arm.passes) == (100, None)
    assert manifest.settings.train.batch_size == 16, "The defaults are those of a language model."
    assert arm.steps == -(-20 * arm.params // (16 * 8))


@pytest.mark.parametrize(
    ("overrides", "needs_data", "message"),
    [
        ((), False, "no file .* needs no data here if data.vocab_size is set"),
        (("data.vocab_size=100", "train.epochs=1"), False, "train.epochs needs the data"),
        (("data.vocab_size=100",), True, "no file"),
    ],
)
def test_missing_data_is_refused_where_nothing_can_stand_in_for_it(overrides, needs_data, message):
    with pytest.raises(InputError, match=message):
        planned("data.source=absent/*.bin", *overrides, needs_data=needs_data)


def test_a_stored_forecast_is_shown_and_published_and_decides_nothing(small):
    small.run("tune.learning_rates=", "decision.max_time_ratio=1.1")
    before, folder = small.report(), StudyFolder(small.out)
    shared = {"packing": "solo", "devices": 1, "stack_size": 1, "packs_at_once": 1, "communication_seconds": 0}
    arms = {
        arm.cost_key: ArmForecast(**shared, memory_bytes=2**30, fits=True, step_seconds=step, compared_seconds=step)
        for arm, step in zip(folder.manifest().arms, (0.002, 0.014), strict=True)
    }
    folder.write_forecast(Forecast(on="l4", device="NVIDIA L4", devices=1, memory_limit_bytes=2**34, arms=arms))

    after = small.report()
    assert [(row["activation"], row["time_ratio"]) for row in after.pop("forecast")] == [("relu", 1), ("tanh", 7)]
    assert after == before
    publish(small.out, copy := small.root / "copy")
    for text in (actbench.load(small.out).report("text"), actbench.load(copy).report("md")):
        assert "estimated cost on one NVIDIA L4" in text
        assert "7.00" in text

    shutil.copy(small.config, small.out / "forecast.json")
    assert json.loads(actbench.load(small.out).report("json")) == before, "A damaged forecast is left out."
