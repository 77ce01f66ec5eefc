"""Finds the facts about a study's models and data on which its defaults depend, and applies those defaults."""

import json
import re

from actbench.config import Config, Settings
from actbench.config.defaults import Facts
from actbench.data import Dataset, load_dataset
from actbench.data.loading import source_facts
from actbench.data.tokens.stand_in import is_missing, stand_in_tokens
from actbench.errors import InputError, concerning
from actbench.models import MODELS
from actbench.models.pretrained import Pretrained
from actbench.runtime import configure_jax
from actbench.specs import parse_spec
from actbench.store import StudyFolder
from actbench.target import Target
from actbench.tasks.metrics import METRICS
from actbench.tasks.scoring import OWN_METRICS

_STAND_IN = re.compile(r"<(?:data|tokenizer|plugin \d+|private \d+)>")


def with_defaults(config: Config, folder: StudyFolder | None) -> Config:
    """Set up JAX and the plugins, and return the config under the folder's defaults for its models."""
    _refuse_stand_ins(config)
    if folder:
        folder.check_usable()
    configure_jax(config.settings.execution)  # A plugin may start JAX, which then takes no more settings.
    config.load_plugins()
    config = config.under((folder and folder.defaults()) or config.defaults)
    return config.under(config.defaults, _of_models(config))


def _refuse_stand_ins(config: Config) -> None:
    """Refuse the settings of a published copy until they have their values again. A plugin might accept a stand-in."""
    values = {key: value for key, value in config.settings.dotted().items() if key in config.given}
    # The file of an imported activation is not needed, because the copy has its translation.
    spared = dict.fromkeys(
        ("activations", "baselines", "tune.knobs"), " ".join(each.spelling for each in config.imports)
    )
    stand_ins = ((key, text) for key, value in values.items() for text in _STAND_IN.findall(json.dumps(value))[::-1])
    if found := {key: text for key, text in stand_ins if text not in spared.get(key, "")}:
        raise InputError(
            f"this published copy withholds {', '.join(f'{text} in {key}' for key, text in found.items())}. Give the "
            f"real values with {' '.join(f'--set {key}=...' for key in found)}, or run the study's own config."
        )


def with_data(config: Config, target: Target) -> tuple[Config, Dataset]:
    """Load the data, and return it with the config under the defaults for it.

    Some facts show only in the data, so it is read again if they bring other defaults for the `data` keys.
    """
    room = None if target.is_cpu else target.memory_bytes
    facts = {**_of_models(config), **source_facts(config.settings.data, config.root)}
    first = config.under(config.defaults, facts).settings
    dataset = load_dataset(first.data, config.root, accelerator_bytes=room)
    config = config.under(config.defaults, {**facts, **_of_data(first, dataset)})
    if config.settings.data != first.data:
        dataset = load_dataset(config.settings.data, config.root, accelerator_bytes=room)
    return config, dataset


def with_any_data(config: Config, target: Target) -> tuple[Config, Dataset]:
    """Do as `with_data`, but where a config gives `data.vocab_size` and no data, let tokens stand in for it."""
    is_named, facts = "data.source" in config.given, {**_of_models(config), "source": "tokens", "task": "language"}
    first = config.under(config.defaults, facts).settings
    if is_named and not is_missing(first.data, config.root):
        return with_data(config, target)
    if first.data.vocab_size is None:
        try:
            return with_data(config, target)
        except InputError as error:
            raise InputError(f"{error} A language model needs no data here if data.vocab_size is set.") from None
    dataset = stand_in_tokens(first.data)
    return config.under(config.defaults, {**facts, **_of_data(first, dataset)}), dataset


def _of_models(config: Config) -> Facts:
    """Return the built-in family that all models with an activation share, and their weights if all are pretrained."""
    models = []
    for text in config.settings.models:
        with concerning(f"models: {text}"):
            model = parse_spec(text)
            if MODELS.find(model.name).has_sites:
                models.append(model)
    if not models or any(model.name in MODELS.own for model in models):
        return {}
    facts: Facts = {"family": models[0].name if len({model.name for model in models}) == 1 else None}
    if not all(isinstance(model.kwargs.get("pretrained"), str) for model in models):
        return facts
    with concerning(f"models: {config.settings.models[0]}"):
        weights = Pretrained.find(str(models[0].kwargs["pretrained"]), config.root)
        is_own = weights.has_tokenizer(
            config.settings.data.tokenizer if "data.tokenizer" in config.given else weights.name
        )
    facts = {**facts, "pretrained": weights.name, "vocabulary": weights.config.vocab_size}
    return {**facts, "own_tokenizer": weights.name if is_own else None}


def _of_data(settings: Settings, dataset: Dataset) -> Facts:
    task = dataset.training.task
    main = task.metrics[0]
    metric = settings.decision.metric or main
    is_own = OWN_METRICS.is_named_by(metric) or metric not in METRICS
    # Metrics that are functions of one column's mean, such as loss and perplexity, put weights in the same order.
    is_alike = metric == main or (not is_own and METRICS[metric].reads[0] == METRICS[main].reads[0])
    return {
        "task": task.name,
        "examples": sum(map(len, dataset.splits.values())),
        "metric": "own" if is_own else metric,
        "other_metric": None if is_alike else metric,
    }
