"""This module loads TensorFlow Datasets. Only `prepare_tfds` needs TensorFlow or a network.

Without a version, the newest prepared one is read, from `array_record` or TFRecord files. Inputs must be images or
arrays of one shape, and community data sets are not read. An official validation split is used as one if a labelled
test split exists too, and is otherwise sealed as the test split. Other splits are named in a warning, and not read.
"""

import functools
import importlib
import io
import os
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from actbench.config import DataSettings
from actbench.data.cache import cached, in_memory_or_on_disk
from actbench.data.dataset import Dataset
from actbench.data.examples import Examples, assemble
from actbench.data.memory import check_room, empty, is_spilling
from actbench.data.pictures import LUMA, decode_rgba, is_16_bit
from actbench.data.request import Request
from actbench.data.scaling import first_not_finite
from actbench.data.splits import SPLIT_NAMES, SPLITS
from actbench.errors import InputError, brief, local_path, unknown
from actbench.records.base import digest

_NAME = re.compile(r"tfds:(?P<name>\w+)(?:/(?P<config>\w[\w.+-]*))?(?::(?P<version>\d+\.\d+\.\d+))?")
_CACHE_REVISION = 3
_COPIES = 3
"""Loading holds this many copies of the data: the arrays as read, the bytes of their cache, and their splits."""


def prepare_tfds(request: Request) -> None:
    """Download and convert the data set, unless that is done."""
    name = _parse(request)
    if _find_prepared(request):
        return
    tfds = _import_tfds()
    try:
        # `tfds.builder` would ask a remote registry about a name that it does not know.
        builder_class = tfds.core.registered.imported_builder_cls(name["name"])
        options = {"config": name["config"], "version": name["version"], "data_dir": _data_folder(request)}
        builder = builder_class(**options, file_format=_file_format())
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except tfds.core.registered.DatasetNotFoundError:
        raise unknown("TFDS data set", name["name"], tfds.core.registered.list_imported_builders()) from None
    except ImportError as error:
        if not re.search(r"\btensorflow(?![\w-])", str(error), re.IGNORECASE):
            raise InputError(f"preparing {name[0]} needs a package that is not installed: {brief(error)}") from None
        raise InputError(
            f"preparing {name[0]} needs the `prepare` extra ({brief(error)}). Give scripts/actbench "
            "ACTBENCH_EXTRAS=prepare, or run: pip install tensorflow"
        ) from None
    except Exception as error:  # Each builder is its own program, and fails in its own way.
        raise InputError(f"cannot prepare {name[0]}: {brief(error)}") from None


def load_tfds(request: Request) -> Dataset:
    """Load a TensorFlow data set that `actbench data CONFIG --prepare` has prepared. Its arrays are cached."""
    settings = request.settings
    folder = _find_prepared(request)
    if folder is None:
        raise InputError(
            f"{settings.source} is not prepared in {_data_folder(request)}. Run `actbench data CONFIG --prepare`, "
            "or set data.tfds_dir to the folder that holds it."
        )
    files = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in folder.iterdir())
    key = digest([_CACHE_REVISION, str(folder.resolve()), files, settings.target])
    read, name = functools.partial(_read, folder, request), f"tfds-{_parse(request)['name']}-{key}"
    return in_memory_or_on_disk(
        settings, key, lambda: _assembled(read() if is_spilling() else cached(name, read), settings)
    )


def _assembled(arrays: Mapping[str, np.ndarray], settings: DataSettings) -> Dataset:
    given = {
        split: Examples(arrays[f"x_{split}"], arrays[f"y_{split}"], f"{settings.source}, {split} example {{}}".format)
        for split in SPLITS
        if f"x_{split}" in arrays
    }
    names = arrays["names"].tolist()
    dataset = assemble(given, settings, "classification" if names else None)
    classes = tuple(names[int(label)] for label in dataset.classes) if names else dataset.classes
    return replace(dataset, classes=classes, warnings=(*arrays["warnings"].tolist(), *dataset.warnings))


def _file_format() -> str:
    """Return the format to write. ArrayRecord needs no TensorFlow, but has no build for some systems, such as macOS."""
    try:
        importlib.import_module("array_record.python.array_record_module")
    except ImportError:
        return "tfrecord"
    return "array_record"


def _parse(request: Request) -> re.Match[str]:
    if match := _NAME.fullmatch(request.settings.source):
        return match
    raise InputError(
        f"data.source: cannot read {request.settings.source!r}. Write tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:1.2.3. "
        "Community data sets (namespace:name) are not read."
    )


def _data_folder(request: Request) -> Path:
    if request.settings.tfds_dir:
        return request.root / local_path(request.settings.tfds_dir, "data.tfds_dir")
    return local_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets", "TFDS_DATA_DIR").absolute()


def _import_tfds() -> ModuleType:
    import tensorflow_datasets as tfds

    # Some releases look up every builder in a cloud bucket, and have no public switch for that.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds


def _find_prepared(request: Request) -> Path | None:
    """Return the folder of the prepared version that is asked for, or else of the newest, or None."""
    name = _parse(request)
    folder = _data_folder(request) / name["name"]
    config = name["config"]
    if not config and (folder / ".config").is_dir():
        config = _import_tfds().core.dataset_builder.load_default_config_name(folder)
    found = [path.parent for path in (folder / (config or "")).glob(f"{name['version'] or '*'}/dataset_info.json")]
    finished = [path for path in found if re.fullmatch(r"\d+\.\d+\.\d+", path.name)]
    return max(finished, key=lambda path: tuple(map(int, path.name.split("."))), default=None)


def _read(folder: Path, request: Request) -> dict[str, np.ndarray]:
    """Decode the data set into the arrays `x_SPLIT` and `y_SPLIT`, the class `names`, and `warnings`."""
    name, tfds = request.settings.source, _import_tfds()
    try:
        builder = tfds.builder_from_directory(folder)
        info = builder.info
        x_key, y_key = _choose_features(info, request)
        splits = _choose_splits(list(info.splits))
        if "train" not in splits:
            raise InputError(f"{name} has no train split, only {', '.join(info.splits)}")
        count = sum(info.splits[split].num_examples for split in splits.values())
        read = {
            role: _stack(builder, split, (x_key, y_key), name, count if role == "train" else 0)
            for role, split in splits.items()
        }
    except InputError:
        raise
    except Exception as error:  # Damaged files surface as errors of protobuf, Pillow or the record reader.
        raise InputError(f"cannot read {name} in {folder} ({brief(error)}). Delete it and prepare it again.") from None

    is_class = isinstance(info.features[y_key], tfds.features.ClassLabel)
    warnings = []
    for role in ("test", "val"):
        if is_class and role in read and (read[role][1] < 0).all():
            del read[role]
            warnings.append(f"{name}: the official {splits[role]} split has no labels, and is not used.")
    if "val" in read and "test" not in read:
        warnings.append(f"{name}: the official {splits['val']} split is sealed as the test split.")
        read["test"] = read.pop("val")
    if unread := [split for split in info.splits if split not in splits.values()]:
        warnings.append(f"{name}: these splits are not used: {', '.join(unread)}.")
    arrays = {
        "names": np.array(info.features[y_key].names if is_class else [], str),
        "warnings": np.array(warnings, str),
    }
    for split, (x, y) in read.items():
        if (wrong := (y < 0) if is_class else ~np.isfinite(y)).any() or first_not_finite(x):
            raise InputError(f"{name}: the {split} split has {'missing targets' if wrong.any() else 'NaN or infinity'}")
        if x.shape[1:] != read["train"][0].shape[1:]:
            raise InputError(f"{name}: the {split} split's examples differ in shape from the train split's")
        arrays |= {f"x_{split}": x[:, None] if x.ndim == 1 else x, f"y_{split}": y}
    return arrays


def _choose_splits(offered: list[str]) -> dict[str, str]:
    """Return the data set's own name for each of `train`, `val` and `test` that it has."""
    chosen = {}
    for role, names in SPLIT_NAMES.items():
        if found := [split for split in names if split in offered]:
            chosen[role] = found[0]
    return chosen


def _choose_features(info: Any, request: Request) -> tuple[str, str]:
    """Return the keys of the input feature and the target feature."""
    name, features = request.settings.source, dict(info.features.items())
    x_key, y_key = (info.supervised_keys or ("image", "label"))[:2]
    y_key = request.settings.target or y_key
    if not isinstance(y_key, str) or y_key not in features or y_key == x_key:
        raise InputError(f"data.target: name the feature of {name} to predict. It has {', '.join(features)}.")
    for key, most_axes in ((x_key, 3), (y_key, 1)):
        feature = features.get(key) if isinstance(key, str) else None
        is_array = feature is not None and isinstance(feature.shape, tuple) and len(feature.shape) <= most_axes
        if not is_array or np.dtype(features[key].np_dtype).kind not in "biuf":
            raise InputError(
                f"{name}: its feature {key!r} is not an image or an array of numbers. Export it as a file."
            )
    return x_key, y_key


def _stack(builder: Any, split: str, keys: tuple[str, str], name: str, to_hold: int) -> list[np.ndarray]:
    """Return a split's inputs and targets, after checking that `to_hold` examples like its first one have room."""
    tfds, features = _import_tfds(), builder.info.features
    images = [key for key in keys if isinstance(features[key], tfds.features.Image)]
    arrays, count, total = [], 0, builder.info.splits[split].num_examples
    for count, example in enumerate(_examples(builder, split, {key: tfds.decode.SkipDecoding() for key in images}), 1):
        values = [_decode(example[key], features[key]) if key in images else np.asarray(example[key]) for key in keys]
        if count == 1:
            check_room(name, _COPIES * to_hold * sum(value.nbytes for value in values))
            arrays = [empty((total, *value.shape), value.dtype) for value in values]
        for key, array, value in zip(keys, arrays, values, strict=True):
            if value.shape != array.shape[1:]:
                raise InputError(
                    f"{name}: {key!r} varies in shape ({array.shape[1:]}, then {value.shape}). Resize it into an .npz."
                )
            array[count - 1] = value
    if count != total or not count:
        raise ValueError(f"its {split} split has {count:,} of {total:,} examples")
    return arrays


def _decode(content: bytes, feature: Any) -> np.ndarray:
    """Decode an image to its colours. Without OpenCV, TFDS would return palette indices, single bits or CMYK ink."""
    from PIL import Image

    with Image.open(io.BytesIO(content)) as image:
        if image.mode in ("L", "LA", "RGB", "RGBA") and not is_16_bit(content) and feature.np_dtype != np.uint16:
            return feature.decode_example_np(content)
        rgba = decode_rgba(image, content, upright=False)
    if rgba.dtype != feature.np_dtype:
        rgba = (rgba >> 8).astype(np.uint8) if rgba.dtype == np.uint16 else rgba * np.uint16(257)
    channels = feature.shape[-1] or 3
    if channels >= 3:
        return rgba[..., :channels]
    grey = np.rint(rgba[..., :3] @ LUMA).astype(rgba.dtype)
    return np.stack([grey, rgba[..., 3]], axis=-1)[..., :channels]


def _examples(builder: Any, split: str, decoders: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    info = builder.info
    if info.file_format is not None and info.file_format.value != "tfrecord":
        records = builder.as_data_source(split, decoders=decoders or None)
        for start in range(0, len(records), 256):
            yield from records.__getitems__(list(range(start, min(start + 256, len(records)))))
        return
    # TFDS reads its default format only through TensorFlow. A record is its length, a checksum, bytes and a checksum.
    for shard in info.splits[split].filenames:
        with Path(builder.data_dir, shard).open("rb") as stream:
            while header := stream.read(12):
                record = stream.read(struct.unpack("<QI", header)[0])
                yield info.features.deserialize_example_np(record, decoders=decoders or None)
                stream.read(4)
