"""Finds the facts about a study's models and data on which its defaults depend, and applies those defaults."""

from actbench.config import Config, Settings
from actbench.config.defaults import Facts
from actbench.data import Dataset, load_dataset
from actbench.data.loading import source_facts
from actbench.errors import concerning
from actbench.models import MODELS
from actbench.runtime import configure_jax
from actbench.specs import parse_spec
from actbench.store import StudyFolder
from actbench.target import Target
from actbench.tasks.metrics import METRICS
from actbench.tasks.scoring import OWN_METRICS


def with_defaults(config: Config, folder: StudyFolder | None) -> Config:
    """Set up JAX and the plugins, and return the config under the folder's defaults for its models."""
    if folder:
        folder.check_usable()
    configure_jax(config.settings.execution)  # A plugin may start JAX, which then takes no more settings.
    config.load_plugins()
    config = config.under((folder and folder.defaults()) or config.defaults)
    return config.under(config.defaults, _of_models(config.settings))


def with_data(config: Config, target: Target) -> tuple[Config, Dataset]:
    """Load the data, and return it with the config under the defaults for it.

    Some facts show only in the data, so it is read again if they bring other defaults for the `data` keys.
    """
    room = None if target.is_cpu else target.memory_bytes
    facts = {**_of_models(config.settings), **source_facts(config.settings.data, config.root)}
    first = config.under(config.defaults, facts).settings
    dataset = load_dataset(first.data, config.root, accelerator_bytes=room)
    config = config.under(config.defaults, {**facts, **_of_data(first, dataset)})
    if config.settings.data != first.data:
        dataset = load_dataset(config.settings.data, config.root, accelerator_bytes=room)
    return config, dataset


def _of_models(settings: Settings) -> Facts:
    """Return the built-in family and the pretrained weights that all models with an activation share."""
    specs = []
    for text in settings.models:
        with concerning(f"models: {text}"):
            spec = parse_spec(text)
        if spec.name not in MODELS or MODELS[spec.name].has_sites:
            specs.append(spec)
    if any(spec.name in MODELS.own for spec in specs):
        return {}
    weights = [spec.kwargs.get("pretrained") for spec in specs]
    return {
        "family": specs[0].name if len({spec.name for spec in specs}) == 1 else None,
        "pretrained": weights[0] if weights and all(isinstance(name, str) for name in weights) else None,
    }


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
