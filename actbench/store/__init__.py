"""Files: the study folder and the cache."""

from actbench.store.files import CannotWrite, cache_folder, read_arrays, write_arrays, write_bytes, writing_to
from actbench.store.folder import StudyFolder

__all__ = ["CannotWrite", "StudyFolder", "cache_folder", "read_arrays", "write_arrays", "write_bytes", "writing_to"]
