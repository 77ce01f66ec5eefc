"""Any `--set` gives an InputError, or settings that can be stored and expanded into rungs, ablations and trials."""

import math

from hypothesis import given
from hypothesis import strategies as st

import actbench
from actbench import InputError
from actbench.config import Settings, load_config
from actbench.config.defaults import FROZEN, KEYS
from actbench.config.recipe import NUMBERS as RECIPE_NUMBERS
from actbench.config.recipe import WORDS as RECIPE_WORDS
from actbench.study.recipes import recipe_at, recipes_of
from actbench.study.sweep import resolve_candidates, trial_points, variants
from tests.fuzz.values import LITERALS, NUMBERS, WORDS, damaged, examples, filled, joined

USUAL = st.sampled_from(["0", "0.001", "0.1", "0.5", "0.9", "1", "2", "5", "20", "999"])
NUMBER = USUAL | NUMBERS
PAIRS = filled(["[{}, {}]"], NUMBER, NUMBER)
CHOICES = st.sampled_from(["'wsd'", "'constant'", "'sgd'", "'he'", "'mlp'", "['wsd', 'cosine']", "['adam', 'sgd']"])
VALUES = st.one_of(NUMBER, NUMBER, PAIRS, CHOICES, LITERALS)


def tables(keys, values):
    return joined(filled([f"'{key}': {{}}" for key in keys], values), "{{{}}}", most=2, fewest=1)


RECIPES = tables(RECIPE_NUMBERS, PAIRS) | tables([*RECIPE_NUMBERS, *RECIPE_WORDS], VALUES)
VARIED = [key for key in KEYS if key.startswith(("train.", "tune.", "budget."))]
CHANGES = st.one_of(
    tables([*VARIED, "init", "data.source"], VALUES),
    tables(["seeds", "decision.settle_at", "models", "models.width", "train", "train.steps", ""], VALUES),
    tables(["tune.recipe"], RECIPES),
    tables(["train.decay_fraction", "train.warmup_fraction", "train.schedule", "tune.learning_rates"], VALUES),
)
NUMERIC = [key for key, value in FROZEN["all"].items() if value is None or type(value) in (int, float)]
LISTS = [key for key, value in FROZEN["all"].items() if isinstance(value, list)]
OVERRIDES = st.one_of(
    filled([f"{key}={{}}" for key in KEYS], VALUES | WORDS.map(lambda word: word.strip("'"))),
    filled([f"{key}={{}}" for key in NUMERIC if key in VARIED or key.startswith("decision.")], NUMBER),
    filled([f"{key}={{}}" for key in LISTS], joined(NUMBER | WORDS) | joined(NUMBER, "range({})")),
    filled(["tune.learning_rates={}"], joined(NUMBER, fewest=1)),
    filled(["tune.recipe={}"], RECIPES),
    filled(["ladder={}", "ablations={}"], tables("ab", CHANGES)),
    filled(["tune.knobs={{'elu': {{'alpha': {}}}}}"], PAIRS | VALUES),
    filled(["train.schedule=wsd", "tune.extend=20", "tune.trials=3", "decision.margin={}%"], NUMBER),
)


def expanded(overrides):
    """Return the settings, and every trial of every rung and ablation, as planning finds them without the data."""
    config = load_config(actbench.default_config(), ["activations=elu", *overrides])
    config.load_plugins()
    settings = config.under(config.defaults, {"task": "language"}).settings
    ranges, points = resolve_candidates(settings)[0].ranges, []
    for variant in variants(settings):
        recipes_of(variant.settings)
        points += (own := trial_points(ranges, variant.settings.tune, variant.settings.train.in_steps(1000)))
        for point in own[-1:] if variant.settings.tune.recipe else ():
            recipe_at(variant.settings, point.recipe)
    return settings, points


@examples(150)
@given(st.lists(damaged(OVERRIDES), min_size=1, max_size=2))
def test_any_overrides_are_refused_or_give_finite_trials_and_settings_that_can_be_stored(overrides):
    try:
        settings, points = expanded(overrides)
    except InputError:
        return
    assert Settings.model_validate_json(settings.model_dump_json()).dotted() == settings.dotted()
    assert all(0 < point.learning_rate < math.inf for point in points)
    assert all(math.isfinite(value) for point in points for value in point.knobs.values())
