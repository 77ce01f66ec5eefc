"""The base class of every group of settings, and the dotted keys by which its values are known."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    model_validator,
)

from actbench.config.defaults import DEFAULTS, FROZEN, KEYS, departures


class Section(BaseModel):
    """A frozen group of settings that refuses unknown keys.

    A key that is left out takes its value in `defaults.FROZEN`, so settings that were stored before the key existed
    keep their meaning. `Config` is what applies today's defaults.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    prefix: ClassVar[str] = ""
    """The start of the dotted keys of this section."""

    @model_validator(mode="before")
    @classmethod
    def _with_missing_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {name: FROZEN["all"].get(cls.prefix + name, {}) for name in cls.model_fields} | dict(values)

    def dotted(self) -> dict[str, Any]:
        """Return every value as JSON, by its dotted config key."""
        return flattened(self.model_dump(mode="json"), self.prefix)

    def customised(self) -> dict[str, Any]:
        """Return the values, by dotted key, that are a default neither today nor in `defaults.FROZEN`."""
        return {
            key: value
            for key, value in departures(self.dotted()).items()
            if all(key not in row or row[key] != value for row in DEFAULTS.values())
        }


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into one dictionary with dotted keys. A setting that is a dictionary stays whole."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        is_section = isinstance(value, Mapping) and not prefix and name not in KEYS and "." not in str(name)
        found |= flattened(value, f"{name}.") if is_section else {f"{prefix}{name}": value}
    return found
