"""`programs.json`, which remembers what each key has stood for in a folder, under every config that it has run."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from actbench.records import KeyUse
from actbench.store.files import write_bytes, writing_to

_FILE = "programs.json"
_USES = TypeAdapter(list[KeyUse])


def read_key_uses(folder: Path) -> list[KeyUse]:
    """Losing the file can cost retraining, but serves no stale run, since each record has its own signature."""
    try:
        return _USES.validate_json((folder / _FILE).read_bytes())
    except (OSError, ValidationError):
        return []


def add_key_uses(folder: Path, uses: Sequence[KeyUse]) -> None:
    known = read_key_uses(folder)
    if (merged := list(dict.fromkeys([*known, *uses]))) != known:
        with writing_to(folder):
            write_bytes(folder / _FILE, _USES.dump_json(merged))
