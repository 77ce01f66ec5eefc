"""The ConfigDict that a user edits, which remembers the keys that the user has set.

A user who writes `c.train.beta2 = 0.999` has chosen that value, even while it equals the default. A key that the user
leaves alone may get another default later, from the task, the model family or an existing study folder.
"""

import copy
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from actbench.config.defaults import DEFAULTS, KEYS, Row, default_settings
from actbench.config.section import flattened


class Editable(ConfigDict):
    """A config or one of its sections. `untouched` has the first value of each key that was not assigned to since."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        object.__setattr__(self, "untouched", None)
        super().__init__(*args, **kwargs)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if self.untouched:
            self.untouched.pop(key, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Keep the note of untouched keys in a deep copy, which ConfigDict makes by assigning to every key."""
        super().__setstate__(state)
        object.__setattr__(self, "untouched", state["untouched"])

    @classmethod
    def of(cls, values: Mapping[str, Any], is_section: bool = False) -> "Editable":
        # Dictionaries stay plain, because the keys of `tune.knobs` and `ablations` hold dots.
        result = cls(type_safe=False, convert_dict=False)
        for name, value in values.items():
            result[name] = copy.deepcopy(value) if is_section or name in KEYS else cls.of(value, is_section=True)
        object.__setattr__(result, "untouched", copy.deepcopy(values))
        return result


def given_values(config: ConfigDict) -> Row:
    """Return the values that the user has assigned or changed in place, by dotted key.

    A ConfigDict that was made in another way has no note of assignments, so it is compared with today's defaults.
    """
    given, today = {}, default_settings(DEFAULTS)
    for key, value in flattened(config.to_dict()).items():
        section, _, name = key.rpartition(".")
        untouched = getattr(config.get(section) if section else config, "untouched", None)
        first = today.get(key, ...) if untouched is None else untouched.get(name, ...)
        if repr(value) != repr(first):  # A user's value may be an array, whose `==` gives no plain answer.
            given[key] = value
    return given
