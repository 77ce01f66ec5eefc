"""This module fetches files of pretrained models and tokenizers, from a folder or from the Hugging Face Hub."""

import contextlib
import importlib
import re
from pathlib import Path
from types import ModuleType

from actbench import activity
from actbench.errors import InputError, brief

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
    folder = root / Path(name).expanduser()
    if folder.is_dir():
        return folder / file if (folder / file).is_file() else None
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"there is no folder {folder}. Paths are relative to the config file.")
    hub = llm_library("huggingface_hub", f"fetching {name} from the Hugging Face Hub")
    errors = importlib.import_module("huggingface_hub.errors")
    try:
        if (known := hub.try_to_load_from_cache(name, file)) is not None:
            return Path(known) if isinstance(known, str) else None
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
