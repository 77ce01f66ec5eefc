"""Turns a config file or a ConfigDict, with overrides and a table of defaults, into validated settings."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from pydantic import ValidationError

from actbench.config.defaults import DEFAULTS, KEYS, Defaults, Facts, Row, default_settings, layered
from actbench.config.fields import TOO_DEEP, Many, Natural, checked_as, is_json
from actbench.config.recipe import giving_way
from actbench.config.section import Section, flattened
from actbench.config.settings import Settings
from actbench.config.suite import for_each_task
from actbench.errors import InputError, concerning, expanded, unknown
from actbench.plugins import Definition, blamed_on, execute, load_plugins, watching_definitions
from actbench.specs import split_list, unquote

if TYPE_CHECKING:
    from ml_collections import ConfigDict

S = TypeVar("S", bound=Section)
Source: TypeAlias = "str | os.PathLike[str] | ConfigDict | Mapping[str, ConfigDict]"


@dataclass(frozen=True)
class Config:
    """A study's settings, with all that is needed to resolve them again under other defaults.

    Attributes:
        settings: The values that the user gave, and the defaults for all other keys.
        root: The folder that the settings' paths are relative to.
        script: The config file, if running it registers activations, models or other plugins.
        given: The dotted keys whose values the user gave.
        defaults: The table that supplied the other values, and that supplies the arguments of built-in models.
        imports: Translations that stand in for their PyTorch originals, as a study folder's manifest has them.
    """

    settings: Settings
    root: Path
    script: Path | None = None
    given: frozenset[str] = frozenset(KEYS)
    defaults: Defaults = field(default_factory=lambda: DEFAULTS)
    imports: tuple[Any, ...] = ()

    def under(self, defaults: Defaults, facts: Facts | None = None) -> "Config":
        """Return the config with the keys that the user left alone taken from this table, for these facts."""
        if self.given.issuperset(KEYS):
            return replace(self, defaults=defaults)
        return replace(self, settings=_resolved(self._given_values(), defaults, facts or {}), defaults=defaults)

    def fixed(self, **sections: Any) -> "Config":
        """Return the config with these parts of its settings replaced, and with no key left for a default to fill."""
        return replace(self, settings=self.settings.model_copy(update=sections), given=frozenset(KEYS))

    def overridden(self, overrides: Iterable[str]) -> "Config":
        """Return the config with overrides of the form `KEY=VALUE` applied."""
        changed = _config(self._given_values(), overrides, self.root, self.script, self.defaults)
        return replace(changed, imports=self.imports)

    def with_script_run(self) -> "Config":
        """Register what the config file defines, for settings that come from a study folder."""
        if self.script:
            _read(self.script)
        return self

    def load_plugins(self) -> None:
        """Run the config's plugin files, so that the names which they register can be used."""
        load_plugins(self.root / Path(name).expanduser() for name in self.settings.plugins)

    def _given_values(self) -> Row:
        return {key: value for key, value in flattened(self.settings.model_dump()).items() if key in self.given}


def default_config() -> "ConfigDict":
    """Return every setting at its default, in a locked ConfigDict in which a mistyped key is an error.

    A key that is left alone takes the default that suits the study's data and models. In an existing study folder, it
    takes the default that the folder began with.
    """
    from actbench.config.editable import Editable

    return Editable.of(_nested(default_settings(DEFAULTS))).lock()


def load_config(source: Source, overrides: Iterable[str] = (), defaults: Defaults | None = None) -> Config:
    """Validate the config of one study.

    Args:
        source: The path of a config file, or what `default_config` returned.
        overrides: Changes of the form `KEY=VALUE`, as `--set` takes them.
        defaults: The table for the keys that the user left alone. It is today's if none is given.
    """
    found = load_configs(source, overrides, lambda _: defaults)
    if not isinstance(found, Config):
        raise InputError(
            f"this takes one study, and the config is a suite of the tasks {', '.join(found)}. Give one task's config."
        )
    return found


def load_configs(
    source: Source, overrides: Iterable[str] = (), defaults: Callable[[str | None], Defaults | None] = lambda _: None
) -> Config | dict[str, Config]:
    """Validate the config of one study, or those of a suite, which are returned by the names of their tasks.

    Args:
        source: The path of a config file, what `default_config` returned, or a dictionary of those by task name.
        overrides: Changes of the form `KEY=VALUE`, or `TASK:KEY=VALUE` for one task of a suite.
        defaults: Gives a task's table of defaults, as `load_config` takes it. For one study its argument is None.
    """
    from actbench.config.editable import given_values

    written: Any = source
    root, script, defined = Path.cwd(), None, watching_definitions()
    if isinstance(source, str | os.PathLike):
        written, root = _read(Path(source)), Path(source).resolve().parent
        script = Path(source).resolve() if not all(each.is_stored for each in defined()) else None

    def validated(config: Any, changes: Iterable[str], task: str | None) -> Config:
        if not hasattr(config, "to_dict"):
            raise InputError(f"a config is what actbench.default_config() returns, not {type(config).__name__}")
        try:
            return _config(given_values(config), changes, root, script, defaults(task) or DEFAULTS)
        except RecursionError:
            raise InputError(f"a value of the config {TOO_DEEP}") from None

    if isinstance(written, list | tuple) and any(hasattr(each, "to_dict") for each in written):
        raise InputError('a suite names its tasks, so give a dictionary such as {"digits": first, "text": second}')
    if not isinstance(written, Mapping) or (written and not any(hasattr(c, "to_dict") for c in written.values())):
        return validated(written, overrides, None)
    _refuse_redefinitions(defined())
    return for_each_task(written, overrides, lambda task, changes: validated(written[task], changes, task))


def _refuse_redefinitions(definitions: Sequence[Definition]) -> None:
    """Refuse a suite's file that registers a name for each task, since every task would get the last of them."""
    for (kind, name), count in Counter((each.kind, each.name) for each in definitions).items():
        if count > 1:
            raise InputError(
                f"the config defines the {kind} {name!r} {count} times, and all tasks would use the last definition. "
                "Define it once, with arguments for what differs, or give each definition a name of its own."
            )


def _config(given: Row, overrides: Iterable[str], root: Path, script: Path | None, defaults: Defaults) -> Config:
    changes = _changes(overrides, root)
    if isinstance(rungs := changes.get("ladder"), str) and rungs.strip()[:1] not in ("", "{"):
        changes["ladder"] = _named_rungs(split_list(rungs), given.get("ladder") or {})
        first, others = next(iter(given["ladder"])), {**given, **changes}
        if first not in changes["ladder"] and re.search(r"""init['"]?[ :=]+['"]?mup\b""", str(others)):
            raise InputError(f"ladder: under muP the first rung is the base model of all others. Add {first} to them.")
    given = {**given, **changes}
    settings = _resolved(given, defaults, {})
    _check_text(settings)
    return Config(settings, root, script, frozenset(given), defaults)


def _check_text(settings: Settings) -> None:
    """Refuse text that cannot be stored, and paths that no file here can have. Stored settings need no such check."""
    for key, value in flattened(settings.model_dump()).items():
        if not is_json(value):
            raise InputError(f"{key}: holds a character that is not valid in UTF-8 (got {value!r:.80})")
    data = settings.data
    source = data.source if data.names_file or data.source.startswith("~") else None
    paths = [("data.source", source), ("data.tokenizer", data.tokenizer), ("data.tfds_dir", data.tfds_dir)]
    for key, name in (*paths, *(("plugins", name) for name in settings.plugins)):
        with concerning(key):
            expanded(name or "")


def _resolved(given: Row, defaults: Defaults, facts: Facts) -> Settings:
    """Lay the user's values over the defaults for these facts, and for the facts that those values tell."""
    known: Facts = {"given": frozenset(given)}
    general = default_settings(defaults, known)
    given = {**_fresh_tuning_seeds(general["tune.seeds"], given.get("seeds", ())), **given}
    alone = validate(layered(general, given))
    variants = [flattened(each) for each in (*alone.ladder.values(), *alone.ablations.values())]
    is_shared = not any("train.optimizer" in each for each in (alone.tune.recipe, *variants))
    chosen = default_settings(defaults, {**facts, **known, "optimizer": alone.train.optimizer if is_shared else None})
    plain = validate(layered(chosen, {"tune.recipe": {}, "train.warmup_fraction": None}, given))
    return validate(layered(giving_way(chosen, plain.dotted(), given, variants), given))


def _fresh_tuning_seeds(usual: list[int], seeds: Any) -> Row:
    """Return other tuning seeds if the user reports on the usual ones, as `seeds = [0, 1, 2]` does."""
    try:
        taken = set(checked_as(Many[Natural], seeds))
    except ValueError:
        return {}  # Validation names the fault.
    free = (seed for seed in itertools.count() if seed not in taken)
    return {"tune.seeds": list(itertools.islice(free, len(usual)))} if taken & set(usual) else {}


def _changes(overrides: Iterable[str], root: Path) -> dict[str, Any]:
    changes = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise InputError(f"--set {override}: write KEY=VALUE, such as train.steps=2000")
        changes[key.strip()] = _typed_value(key.strip(), value, root)
    return changes


def validate(values: Row) -> Settings:
    """Turn values by dotted key into settings, or raise an InputError that names the first wrong key."""
    for key in (key for key in values if key not in KEYS):
        if inner := [known for known in KEYS if known.startswith(f"{key}.")]:
            raise InputError(f"{key} is a section. Set its keys one by one, such as {inner[0]}.")
        raise unknown("config key", key, KEYS)
    return validate_section(Settings, _nested(values))


def _nested(values: Row) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return tree


def _named_rungs(names: list[str], ladder: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rungs of the config's ladder that `--set ladder=XS,S` names, in the ladder's order."""
    if not ladder:
        raise InputError("ladder: the config has no rungs to choose from. Give a dictionary of rungs.")
    for name in names:
        if name not in ladder:
            raise unknown("rung", name, list(ladder))
    return {name: overrides for name, overrides in ladder.items() if name in names}


def validate_section(kind: type[S], values: Mapping[str, Any]) -> S:
    """Validate one section by itself."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise _explain(error) from None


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
    """Unquote an override. A path typed in a shell names a file in the current folder, if there is such a file."""

    def locate(name: str) -> str:
        is_file_here = Path(name).suffix and not Path(name).is_absolute() and os.path.isfile(name)  # noqa: PTH113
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
        return unknown("config key", key, KEYS)
    if first["type"] == "too_short" and not first["input"]:
        return InputError(f"{key} is empty")
    message = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not isinstance(first["input"], dict | list | tuple | range):
        message += f" (got {first['input']!r:.80})"
    return InputError(f"{key}: {message}" if key else message)
