"""This module fetches files of pretrained models and tokenizers, from a folder or from the Hugging Face Hub."""

import contextlib
import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from actbench import activity
from actbench.errors import InputError, brief, expanded, local_path

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def llm_library(module: str, purpose: str) -> ModuleType:
    """Import a library of the `llm` extra. `purpose` is the subject of the message if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the `llm` extra ({brief(error)}). Give scripts/actbench ACTBENCH_EXTRAS=llm, "
            "or run: pip install 'PATH[llm]', where PATH is a checkout or git+URL"
        ) from None


def fetch(name: str, file: str, root: Path) -> Path | None:
    """Return a file of the folder `name`, relative to `root`, or else of the hub's repository of that name.

    The result is None if there is no such file. A downloaded file is used from then on, so a study needs no network to
    continue.
    """
    return fetch_first(name, (file,), root)


def fetch_first(name: str, files: Sequence[str], root: Path) -> Path | None:
    """Return the first of these alternatives that `fetch` finds. One that is already downloaded goes before others."""
    folder = root / expanded(name)
    if folder.is_dir():
        return next((folder / file for file in files if (folder / file).is_file()), None)
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"there is no folder {folder}. Paths are relative to the config file.")
    hub = llm_library("huggingface_hub", f"fetching {name} from the Hugging Face Hub")
    local_path(importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE, "HF_HOME or HF_HUB_CACHE")
    known = {}
    with contextlib.suppress(ValueError, OSError):  # The download says what is wrong with a name.
        known = {file: hub.try_to_load_from_cache(name, file) for file in files}
    if path := next((path for path in known.values() if isinstance(path, str)), None):
        return Path(path)
    listed = _listed(hub, name)
    possible = (file for file in files if known.get(file) is None and (listed is None or file in listed))
    return next(filter(None, (_download(hub, name, file) for file in possible)), None)


def _listed(hub: ModuleType, name: str) -> set[str] | None:
    """Return the files of a repository as `hf download` noted them, or None if it or an older library did not."""
    with contextlib.suppress(Exception):  # The library's error for a missing note is as new as the function.
        return {file.path for file in hub.get_cached_repo_tree(name)}
    return None


def _download(hub: ModuleType, name: str, file: str) -> Path | None:
    errors = importlib.import_module("huggingface_hub.errors")
    try:
        # Without a network this fails at once, whereas a download would retry and log each attempt.
        with contextlib.suppress(errors.EntryNotFoundError):
            hub.get_hf_file_metadata(hub.hf_hub_url(name, file))
        with activity.doing(f"downloading {file}"):
            return Path(hub.hf_hub_download(name, file))
    except errors.GatedRepoError:
        problem = "it is gated on the Hugging Face Hub. Ask for access there and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "the Hugging Face Hub has no public repository of that name. Check the spelling, or set HF_TOKEN"
    except Exception as error:  # The hub's HTTP client has errors of its own, and differs between its versions.
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404:
            return None
        problem = f"the Hugging Face Hub did not deliver its {file} ({brief(error)}). Check the network and the name"
    raise InputError(f"{name} is not a folder here, and {problem}, or name a folder that holds a copy.")
