"""The folder of a search. docs/activations.md describes its files."""

import os
from pathlib import Path

from pydantic import ValidationError

from actbench.errors import InputError, local_path
from actbench.records.search import Search, Spent
from actbench.store.files import write_bytes, writing_to
from actbench.store.folder import StudyFolder
from actbench.store.written import write_keeping_edits


class SearchFolder:
    """Reads and writes one search's files.

    Its runs are kept in a study folder, `rungs`, whose lock protects the search's other files too.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path)
        self.rungs = StudyFolder(self.path / "rungs")
        self.config = self.path / "confirm.py"
        self._spent, self._result = self.path / "spent.json", self.path / "search.json"

    def check_usable(self) -> None:
        if not self.rungs.path.is_dir() and self.path.is_dir() and any(self.path.iterdir()):
            raise InputError(f"{self.path} is not empty and is not a search's folder. Choose another --out.")
        self.rungs.check_usable()
        self.spent()

    def spent(self) -> Spent:
        try:
            return Spent.model_validate_json(self._spent.read_bytes()) if self._spent.exists() else Spent()
        except (OSError, ValidationError):
            raise InputError(f"{self._spent} is damaged, so the search's cost cannot be counted. Restore it.") from None

    def result(self) -> Search | None:
        try:
            return Search.model_validate_json(self._result.read_bytes())
        except (OSError, ValidationError):
            return None

    def write_spent(self, spent: Spent) -> None:
        self._write(self._spent, spent.model_dump_json())

    def write_result(self, search: Search, config: str) -> None:
        """Write confirm.py and then search.json. The latter comes last because it marks the search as finished."""
        with writing_to(self.path):
            write_keeping_edits(self.path, {self.config.name: config.encode()})
        self._write(self._result, search.model_dump_json(indent=1))

    def _write(self, file: Path, text: str) -> None:
        with writing_to(self.path):
            write_bytes(file, text.encode())
