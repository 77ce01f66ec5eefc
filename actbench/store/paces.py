"""`paces.json`, which keeps the step times from which `budget.match = "time"` sets each arm's steps."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import PositiveFloat, TypeAdapter, ValidationError

from actbench.errors import InputError
from actbench.store.files import write_bytes, writing_to

_FILE = "paces.json"
_PACES = TypeAdapter(dict[str, PositiveFloat])


def read_paces(folder: Path) -> dict[str, float]:
    """Each ratio of step times, by `Manifest.pace_key`."""
    try:
        return _PACES.validate_json((folder / _FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValidationError):
        raise InputError(
            f"{folder / _FILE} cannot be read. Restore it, or delete it to measure the steps anew and train again."
        ) from None


def add_paces(folder: Path, paces: Mapping[str, float]) -> None:
    """A ratio that is there already stays, since runs may have been trained by it."""
    with writing_to(folder):
        write_bytes(folder / _FILE, _PACES.dump_json({**paces, **read_paces(folder)}))
