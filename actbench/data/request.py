"""What a data source is asked to load."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

from actbench.config import DataSettings
from actbench.errors import InputError


@dataclass(frozen=True)
class Request:
    """The settings, and the folder that their paths are relative to."""

    settings: DataSettings
    root: Path

    @property
    def path(self) -> Path:
        return self.root / Path(self.settings.source).expanduser()

    def read_text(self) -> str:
        """The file's characters, without a byte-order mark, with accents composed and every line end a line feed."""
        name, encoding = self.settings.source, self.settings.encoding
        mend = 'Save it as UTF-8, or set data.encoding, such as to "cp1252" or "utf-16".'
        try:
            text = self.path.read_text(encoding)
        except UnicodeError as error:
            raise InputError(f"{name} is not in the {encoding} encoding ({error}). {mend}") from None
        if "\0" in text:
            raise InputError(f"{name} has NUL characters, so it is not text in the {encoding} encoding. {mend}")
        return unicodedata.normalize("NFC", text.removeprefix("\ufeff"))
