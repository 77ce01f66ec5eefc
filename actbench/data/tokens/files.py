"""The files that a name, a folder or a glob stands for, and the split that each belongs to."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path

from actbench.data.request import Request, suffix_of, text_suffixes
from actbench.data.splits import SPLIT_NAMES, fractions
from actbench.errors import InputError

TOKEN_SUFFIXES = (".bin", ".npy")
LINES_SUFFIXES = tuple(text_suffixes(".jsonl", ".ndjson"))
TEXT_SUFFIXES = (*text_suffixes(".txt"), *LINES_SUFFIXES, ".parquet")
JSON_SUFFIXES = tuple(text_suffixes(".json"))
_ON_REQUEST = (*JSON_SUFFIXES, *text_suffixes(".md", ".text"))
"""These are read when a name or a glob asks for their type. In a folder they are taken for its metadata."""


@dataclass(frozen=True)
class File:
    name: str
    """Its path, starting as the config's does."""
    path: Path


@dataclass(frozen=True)
class Files:
    by_split: dict[str, list[File]]
    """`train` is always there. A split that is wanted and absent is to be drawn from it."""
    warnings: tuple[str, ...]

    @property
    def are_tokens(self) -> bool:
        return suffix_of(self.by_split["train"][0].name) in TOKEN_SUFFIXES


def is_glob(request: Request) -> bool:
    return bool(re.search(r"[*?[]", request.settings.source)) and not os.path.exists(request.path)  # noqa: PTH110


def is_token_source(request: Request) -> bool:
    """Whether the source is read here. One .txt or .parquet file is, only if the settings ask for tokens."""
    settings, suffix = request.settings, request.suffix
    if settings.target is not None or settings.task not in (None, "language"):
        return False
    if os.path.isdir(request.path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long.)
        return not any(request.path.glob("**/dataset_info.json")) and bool(_readable(_listed(request), request))
    if settings.source.endswith(")"):
        return False
    wants_tokens = settings.tokenizer is not None or (suffix == ".parquet" and settings.task == "language")
    return is_glob(request) or (wants_tokens and suffix in (*TEXT_SUFFIXES, *_ON_REQUEST) and request.path.is_file())


def find_files(request: Request) -> Files:
    source, listed = request.settings.source, _listed(request)
    files = _readable(listed, request)
    if not files:
        raise InputError(
            f"data.source: no file of tokens or text matches {request.path}. Paths are relative to the config file."
        )
    common = Path(os.path.commonpath([file.path.parent for file in files]))
    named: dict[str | None, list[File]] = {}
    for file in files:
        named.setdefault(_role(file, common), []).append(file)
    warnings, others = [], named.pop(None, [])
    if suffix_of(files[0].name) not in TOKEN_SUFFIXES and (unread := sorted(set(listed) - set(files), key=repr)):
        warnings.append(f"These files are not read, because of their type: {listing(unread)}.")
    if len(files) == 1:
        warning = f"{files[0].name} is named as held-out data, but it is the only file, so most of it is trained on."
        return Files({"train": files}, (*warnings, *[warning] * bool(named.keys() & {"val", "test"})))
    if "train" in named and others:
        warnings.append(f"These files are not named as train, validation or test, and are not used: {listing(others)}.")
    elif others:
        warnings += [
            f"By their names, these files are the {role} split: {listing(own)}." for role, own in named.items()
        ]
        named["train"] = others
    if "train" not in named:
        raise InputError(f"{source} has only files named as validation or test data, and none to train on")
    wanted = ("train", *reversed(fractions(request.settings)))
    return Files({split: named[split] for split in wanted if split in named}, tuple(warnings))


def listing(files: list[File]) -> str:
    names = [Path(file.name).name for file in files]
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1:,} more files"


def _listed(request: Request) -> list[File]:
    """All files but hidden ones, in the order of their numbers."""
    source = request.settings.source
    if is_glob(request):
        pattern = source
    elif request.path.is_dir():
        pattern = f"{glob.escape(source.rstrip('/'))}/**/*"
    else:
        return [File(source, request.path)]
    names = glob.glob(os.path.expanduser(pattern), root_dir=request.root, recursive=True)  # noqa: PTH111, PTH207
    files = [File(name, request.root / name) for name in sorted(set(names), key=_by_numbers)]
    return [file for file in files if not file.path.is_dir()]


def _readable(files: list[File], request: Request) -> list[File]:
    """Token files go before text, which they may have been made from."""
    texts = TEXT_SUFFIXES + (_ON_REQUEST if request.suffix in _ON_REQUEST else ())
    tokens = [file for file in files if suffix_of(file.name) in TOKEN_SUFFIXES]
    return tokens or [file for file in files if suffix_of(file.name) in texts]


def _by_numbers(name: str) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))], name


def _role(file: File, common: Path) -> str | None:
    """The split that is a word of the file's name, or else of the nearest folder that sets it apart from the others."""
    for part in reversed(file.path.relative_to(common).parts):
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower())
        roles = [role for role, names in SPLIT_NAMES.items() if set(names) & set(words)]
        if len(roles) > 1:
            raise InputError(f"{file.name} is named as both {roles[0]} and {roles[1]} data. Rename it.")
        if roles:
            return roles[0]
    return None
