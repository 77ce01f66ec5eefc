"""Files: the study folder and the cache."""

from actbench.store.files import cache_folder, read_arrays, write_arrays, write_bytes
from actbench.store.folder import StudyFolder

__all__ = ["StudyFolder", "cache_folder", "read_arrays", "write_arrays", "write_bytes"]
