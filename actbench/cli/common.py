"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A Python file with get_config(), or a study folder to continue.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A study folder.")]
Out = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="The study folder.", show_default="runs/<config's stem>")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. May be repeated.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def study_folder(config: Path, out: Path | None) -> Path:
    return out or (config if config.is_dir() else Path("runs", config.stem))
