"""What all records share."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Frozen, and written as JSON. Numbers are finite: what is unknown is None.

    Released folders must stay readable, so a new field needs a default.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def digest(value: Any) -> str:
    """Sixteen hexadecimal digits that identify a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
