"""A folder's study.json, which holds the latest manifest and the number of looks that the folder has had."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from actbench.errors import InputError, brief
from actbench.records import FORMAT_VERSION, Manifest
from actbench.store.files import write_bytes, writing_to

NAME = "study.json"


class ManifestFile:
    """The file as it was when this object was made. It may be missing or damaged, but a newer format is refused."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / NAME
        self._content: dict[str, Any] = {}
        self.fault = ""
        """Why there is no manifest, once `manifest` has returned None."""
        try:
            content = json.loads(self._file.read_bytes())
            version = int(content["format"])
        except (FileNotFoundError, NotADirectoryError):
            self.fault = "is missing"
            return
        except OSError as error:
            raise InputError(f"cannot read {self._file}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError) as error:
            self.fault = _damaged(error)
            return
        if version > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format {version}, which is newer than this actbench reads ({FORMAT_VERSION}). "
                "Upgrade actbench."
            )
        self._content = content

    def manifest(self) -> Manifest | None:
        try:
            return None if self.fault else Manifest.model_validate(self._content)
        except ValidationError as error:
            self.fault = _damaged(error)
            return None

    @property
    def looks(self) -> int:
        count = self._content.get("looks")
        return count if isinstance(count, int) else 0

    def before_freezing(self) -> Manifest | None:
        """The manifest, if it was written by a version of actbench whose looks recorded no config."""
        return None if "looks" in self._content else self.manifest()

    def replace(self, manifest: Manifest, looks: int) -> None:
        """Write the file anew. What a damaged one held is kept beside it."""
        with writing_to(self._file.parent):
            if self.manifest() is None and self._file.is_file():
                write_bytes(self._file.with_name(f"{NAME}.damaged"), self._file.read_bytes())
            write_bytes(self._file, to_json(manifest.model_dump(mode="json") | {"looks": looks}))


def _damaged(error: Exception) -> str:
    return f"is damaged, or is not actbench's ({brief(error)})"
