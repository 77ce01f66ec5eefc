"""The base class of all records, and the digest by which they are identified."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A frozen value that is stored as JSON. Its numbers are finite, and an unknown one is None.

    Released folders must stay readable, so a new field needs a default or a step in `store.migrate`.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def digest(value: Any) -> str:
    """Return sixteen hexadecimal digits that identify a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
