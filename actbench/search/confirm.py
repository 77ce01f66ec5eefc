"""Writes the config of the study that compares a search's finalists with the baselines on fresh seeds."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from actbench.config import Config
from actbench.config.defaults import DEFAULTS, KEYS, LENGTHS
from actbench.data import all_sources
from actbench.plugins import own_names
from actbench.records.search import Search
from actbench.store.files import names_in
from actbench.study.sweep import Candidate
from actbench.translation.imports import with_files_moved

_TEMPLATE = '''"""Do the finalists of a search earn their place, on seeds that it never used?

`actbench search` wrote this file. `searched` holds what it tried and what that cost, which the report states.
"""

import actbench


def get_config():
    c = actbench.default_config()
{}
    return c
'''


def confirming_config(config: Config, baselines: Sequence[Candidate], search: Search, folder: Path) -> str:
    """Return the source of a config file like the search's, with the baselines and finalists as its activations.

    It sets the keys that the search's config set. If the search began under other defaults than today's, it also sets
    those whose default may differ. Relative paths are rewritten to start from `folder`, where the file will be saved.
    """
    settings = config.settings

    def moved(name: str) -> str:
        path = config.root / Path(name).expanduser()
        return name if Path(name).expanduser().is_absolute() else os.path.relpath(path, folder.resolve())

    names = [with_files_moved(baseline.text, config.root, moved) for baseline in baselines]
    data, pinned = settings.data, config.defaults != DEFAULTS
    values = {
        key: value
        for key, value in settings.dotted().items()
        if key in config.given or (pinned and any(row.get(key, value) != value for row in DEFAULTS.values()))
    }
    values = {
        key: value for key, value in values.items() if not (key.startswith("search.") or (key in LENGTHS and not value))
    }
    is_folder = data.source in names_in(config.root) - {*all_sources(), *own_names()}
    values["data.source"] = moved(data.source) if data.names_file or is_folder else data.source
    if data.tokenizer and (config.root / data.tokenizer).exists():
        values["data.tokenizer"] = moved(data.tokenizer)
    if data.tfds_dir:
        values["data.tfds_dir"] = moved(data.tfds_dir)
    if settings.plugins:
        values["plugins"] = [moved(name) for name in settings.plugins]
    if settings.tune.knobs:
        ranges = {name: one.ranges for name, one in zip(names, baselines, strict=True) if one.ranges}
        values["tune.knobs"] = json.loads(json.dumps(ranges))
    values |= search.cost.dotted() | {
        "models": list(settings.models),
        "activations": [*names, *(finalist.activation for finalist in search.finalists)],
        "baselines": names,
    }
    lines = [line for key in KEYS if key in values for line in _assignment(key, values[key])]
    return _TEMPLATE.format("\n".join(f"    {line}" for line in lines))


def _assignment(key: str, value: Any) -> Iterator[str]:
    if key == "activations":
        yield from (f"c.{key} = [", *(f"    {item!r}," for item in value), "]")
    else:
        yield f"c.{key} = {value!r}"
