"""From a config file or a ConfigDict, and overrides, to validated settings."""

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from actbench.config.fields import Section
from actbench.config.settings import Settings
from actbench.errors import InputError, unknown
from actbench.plugins import blamed_on, execute, load_plugins, watching_definitions
from actbench.specs import split_list, unquote

if TYPE_CHECKING:
    from ml_collections import ConfigDict

S = TypeVar("S", bound=Section)


@dataclass(frozen=True)
class Config:
    """Settings, and the folder that their paths are relative to."""

    settings: Settings
    root: Path
    script: Path | None = None
    """The config file, if running it registers activations, models or other plugins."""

    def with_script_run(self) -> "Config":
        """Register what the config file defines, for settings that come from a study folder."""
        if self.script:
            _read(self.script)
        return self

    def overridden(self, overrides: Iterable[str]) -> "Config":
        return replace(self, settings=validate(self.settings.model_dump(), _changes(overrides, self.root)))

    def load_plugins(self) -> None:
        """Run the config's plugin files, so that the names which they register can be used."""
        load_plugins(self.root / Path(name).expanduser() for name in self.settings.plugins)


def default_config() -> "ConfigDict":
    """Every setting at its default, in a locked ConfigDict: a mistyped key is an error."""
    from ml_collections import ConfigDict

    def convert(section: BaseModel) -> ConfigDict:
        # Dictionaries stay plain, because the keys of `tune.knobs` and `ablations` hold dots.
        result = ConfigDict(type_safe=False, convert_dict=False)
        for key, value in section:
            plain = list(value) if isinstance(value, tuple) else value
            result[key] = convert(value) if isinstance(value, Section) else plain
        return result

    return convert(Settings()).lock()


def load_config(source: "str | os.PathLike[str] | ConfigDict", overrides: Iterable[str] = ()) -> Config:
    """Validate a config file or a ConfigDict, after applying overrides of the form `KEY=VALUE`."""
    config: Any = source
    root, script, has_defined = Path.cwd(), None, watching_definitions()
    if isinstance(source, str | os.PathLike):
        config, root = _read(Path(source)), Path(source).resolve().parent
        script = Path(source).resolve() if has_defined() else None
    if not hasattr(config, "to_dict"):
        raise InputError(f"a config is what actbench.default_config() returns, not {type(config).__name__}")
    return Config(validate(config.to_dict(), _changes(overrides, root)), root, script)


def _changes(overrides: Iterable[str], root: Path) -> dict[str, Any]:
    changes = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise InputError(f"--set {override}: write KEY=VALUE, such as train.steps=2000")
        changes[key.strip()] = _typed_value(key.strip(), value, root)
    return changes


def validate(values: Mapping[str, Any], changes: Mapping[str, Any]) -> Settings:
    """Settings from nested values, with `changes` applied by dotted key."""
    tree = copy.deepcopy(dict(values))
    for key, value in changes.items():
        if key not in all_keys():
            raise unknown("config key", key, all_keys())
        if key == "ladder" and isinstance(value, str) and value.strip()[:1] not in ("", "{"):
            value = _named_rungs(split_list(value), tree.get("ladder") or {})
        section, _, leaf = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[leaf] = value
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        raise _explain(error) from None


def _named_rungs(names: list[str], ladder: Mapping[str, Any]) -> dict[str, Any]:
    """`--set ladder=XS,S` keeps these rungs of the config's ladder, in its order."""
    if not ladder:
        raise InputError("ladder: the config has no rungs to choose from. Give a dictionary of rungs.")
    for name in names:
        if name not in ladder:
            raise unknown("rung", name, list(ladder))
    return {name: overrides for name, overrides in ladder.items() if name in names}


def validate_section(kind: type[S], values: Mapping[str, Any]) -> S:
    """One section by itself."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise _explain(error) from None


def all_keys() -> list[str]:
    """Every dotted key that can be set."""
    keys = []
    for name, value in Settings():
        keys += [f"{name}.{leaf}" for leaf, _ in value] if isinstance(value, Section) else [name]
    return keys


def _read(path: Path) -> Any:
    module = execute(path, "config")
    if not callable(getattr(module, "get_config", None)):
        raise InputError(f"config {path} defines no get_config()")
    with blamed_on(path, "config"):
        config = module.get_config()
    if config is None:
        raise InputError(f"config {path}: get_config() returns nothing. End it with `return c`.")
    return config


def _typed_value(key: str, text: str, root: Path) -> Any:
    """A path typed in a shell names a file in the current folder, if there is such a file."""

    def locate(name: str) -> str:
        is_file_here = Path(name).suffix and not Path(name).is_absolute() and Path(name).is_file()
        return os.path.relpath(Path(name).resolve(), root) if is_file_here else name

    if key == "plugins":
        return [locate(name) for name in split_list(text)]
    if key == "data.source":
        return locate(unquote(text))
    return text.strip() if "," in text else unquote(text)


def _explain(error: ValidationError) -> InputError:
    first = error.errors()[0]
    key = ".".join(part for part in first["loc"] if isinstance(part, str))
    if first["type"] == "extra_forbidden":
        return unknown("config key", key, all_keys())
    if first["type"] == "too_short" and not first["input"]:
        return InputError(f"{key} is empty")
    message = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not isinstance(first["input"], dict | list | tuple | range):
        message += f" (got {first['input']!r:.80})"
    return InputError(f"{key}: {message}" if key else message)
