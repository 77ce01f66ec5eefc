"""Text and figures for `check`, `inspect` and `probe`."""

import json
from collections.abc import Sequence

from actbench.records import Record


def as_json(found: Record | Sequence[Record]) -> str:
    data = found.model_dump(mode="json") if isinstance(found, Record) else [r.model_dump(mode="json") for r in found]
    return json.dumps(data, allow_nan=False)


def number(value: float | None, digits: int = 6) -> str:
    return "n/a" if value is None else f"{value:.{digits}g}"
