"""This module loads a folder of pictures with one subfolder for each class, as torchvision's `ImageFolder` lays it out.

The classes may lie in `train`, `val` and `test` folders. A class's pictures may lie at any depth below it.
"""

import collections
import contextlib
import functools
import io
import os
import re
import statistics
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from actbench import activity
from actbench.data.cache import Arrays, cached, in_memory_or_on_disk
from actbench.data.dataset import Dataset
from actbench.data.examples import Examples, assemble
from actbench.data.memory import check_room, contiguous, empty, is_spilling
from actbench.data.pictures import LUMA, decode_rgba, is_16_bit
from actbench.data.request import Request
from actbench.data.splits import SPLIT_NAMES, SPLITS
from actbench.errors import InputError, brief
from actbench.records.base import digest

if TYPE_CHECKING:
    from PIL import Image

PICTURES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".avif")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
"""Pillow's readers that may open a file, whatever its suffix says. Some of its others would run further programs."""
_LITTER = ("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini")
"""What systems leave in folders, beside names that start with a dot."""
MOST_PICTURES = 2_000_000
LONGEST_KEPT_SIDE, USUAL_SIDE = 256, 64
"""Pictures of one size keep it up to the first of these. Any others are scaled to a square of at most the second."""
_MOST_PIXELS = 80_000_000
_FILES_SEEN = 200
_MOST_NAMED = 3
_COPIES = 3
"""Loading holds this many copies of the pixels: those that were decoded, the bytes of their cache, and their splits."""
_CACHE_REVISION = 1
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
"""The EXIF tag of a picture's orientation, and those of its values that swap the width and the height."""
LAYOUT = "Put each class's pictures into a subfolder with its name, as in FOLDER/cat/1.jpg or FOLDER/train/cat/1.jpg."

Labelled = list[tuple[str, str]]
"""The path and the class of each picture of a split."""
Size = tuple[int, int]
"""A width and a height."""


def is_picture_folder(request: Request) -> bool:
    """Whether the source is a folder with pictures in several subfolders, and not a text that has some pictures."""
    settings, folder = request.settings, str(request.path)
    if settings.task == "language" or settings.tokenizer or not os.path.isdir(folder):  # noqa: PTH112 (It never raises.)
        return False
    try:
        first = list(islice(_files(folder), _FILES_SEEN))
        return 3 * sum(map(is_picture, first)) > len(first) and len(_branches(folder)) > 1
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def load_picture_folder(request: Request) -> Dataset:
    """Load any folder with a subfolder of pictures for each class, or with those in `train`, `val` and `test`.

    It may hold up to 2 million pictures. They are turned upright, brought to one size, and cached until a file changes.
    """
    settings = request.settings
    splits, warnings = _find_pictures(request)
    stats = [(path, os.stat(path)) for files in splits.values() for path, _ in files]  # noqa: PTH116 (It is faster.)
    versions = [(ascii(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    key = digest([_CACHE_REVISION, versions, settings.image_size])

    def load() -> Dataset:
        read = functools.partial(_read, splits, request)
        arrays = read() if is_spilling() else cached(f"pictures-{key}", read)
        given = {name: Examples(arrays[name], np.array([label for _, label in each])) for name, each in splits.items()}
        dataset = assemble(given, settings, "classification")
        return replace(dataset, warnings=(*arrays["warnings"].tolist(), *dataset.warnings))

    dataset = in_memory_or_on_disk(settings, key, load)
    return replace(dataset, warnings=(*warnings, *dataset.warnings))


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURES)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """List a folder without what is hidden, in an order that is the same on every system."""
    with os.scandir(folder) as found:
        shown = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in _LITTER]
    return sorted(shown, key=_name)


def _name(entry: os.DirEntry[str]) -> str:
    """Return the name as valid text, with the accents composed that macOS stores apart."""
    return unicodedata.normalize("NFC", os.fsencode(entry.name).decode(errors="backslashreplace"))


def _files(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the files below a folder. Links are followed, except back to a folder that they lie in."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in _entries(folder):
            yield from _files(entry.path, above | {real}) if entry.is_dir() else (entry.path,)


def _branches(folder: str) -> list[os.DirEntry[str]]:
    """Return the subfolders that hold pictures. A lone one that only wraps others, as unzipping leaves, is entered."""
    found = [entry for entry in _entries(folder) if entry.is_dir() and any(map(is_picture, _files(entry.path)))]
    if len(found) == 1 and not found[0].is_symlink() and len(inner := _branches(found[0].path)) > 1:
        return inner
    return found


def _split_of(entry: os.DirEntry[str]) -> str | None:
    """Return the split that a folder is named after, as `Train`, `seg_test` and `val2017` are."""
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", entry.name).lower()))
    return next((split for split, names in SPLIT_NAMES.items() if words & {*names, f"{split}set"}), None)


def _split_folders(request: Request, warnings: list[str]) -> dict[str, str]:
    """Return the folder of each split's classes. A class may be called `train`, so the name alone makes no split."""
    source, top = request.settings.source, _branches(root := str(request.path.absolute()))
    named = [(split, entry) for entry in top if (split := _split_of(entry))]
    if not any(len(_branches(entry.path)) > 1 for _, entry in named):
        if len(named) == len(top):
            raise InputError(f"data.source: {source} has pictures in splits, but no folders of classes. {LAYOUT}")
        return {"train": root}
    folders: dict[str, str] = {}
    for split, entry in named:
        if split in folders:
            both = f"{Path(folders[split]).name} and {_name(entry)}"
            raise InputError(f"data.source: in {source}, both {both} name the {split} split. Rename or move one.")
        # Competitions ship their test pictures without labels, often in one folder such as test/images.
        if split == "train" or len(_branches(entry.path)) > 1:
            folders[split] = entry.path
    if "train" not in folders or len(_branches(folders["train"])) < 2:
        raise InputError(f"data.source: {source} has held-out splits, but no train folder with classes. {LAYOUT}")
    if unused := [_name(entry) for entry in top if entry.path not in folders.values()]:
        warnings.append(f"{source}: these folders are no split with classes, and are not used: {_some(unused)}.")
    return {split: folders[split] for split in SPLITS if split in folders}


def _find_pictures(request: Request) -> tuple[dict[str, Labelled], list[str]]:
    """Return each split's pictures, and warnings about the files and folders that are left out."""
    source, splits, count = request.settings.source, {}, 0
    warnings: list[str] = []
    strays: list[str] = []
    for split, folder in _split_folders(request, warnings).items():
        classes, found = _branches(folder), list[tuple[str, str]]()
        for entry in classes:
            label = _name(entry)
            for path in _files(entry.path):
                if not is_picture(path):
                    strays.append(path)
                elif (count := count + 1) > MOST_PICTURES:
                    raise InputError(f"{source} has over {MOST_PICTURES:,} pictures, which is the limit. Use a part.")
                else:
                    found.append((path, label))
        splits[split], used = found, {entry.path for entry in classes}
        beside = [entry for entry in _entries(str(Path(classes[0].path).parent)) if entry.path not in used]
        strays += [entry.path for entry in beside if not entry.is_dir() and is_picture(entry.name)]
        if bare := [_shown(entry.path, request) for entry in beside if entry.is_dir()]:
            warnings.append(f"{source}: these folders have no picture, and are no class: {_some(bare)}.")
    if strays:
        warnings.append(
            f"Files left out because they are no picture of a class: {len(strays):,}. "
            f"They are {_some([_shown(path, request) for path in strays])}. The types are {', '.join(PICTURES)}."
        )
    return splits, warnings


def _shown(path: str, request: Request) -> str:
    return os.fsencode(os.path.relpath(path, request.path)).decode(errors="backslashreplace")


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)


def _read(splits: Mapping[str, Labelled], request: Request) -> Arrays:
    """Decode each split into uint8 of shape (pictures, height, width, channels), and add the `warnings`.

    The training pictures alone decide the size, and whether one channel is enough.
    """
    source, broken = request.settings.source, list[str]()

    @contextlib.contextmanager
    def noting(path: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # Each of Pillow's readers has errors of its own.
            is_unknown = type(error).__name__ == "UnidentifiedImageError"
            cause = "it is no picture" if is_unknown else getattr(error, "strerror", None) or brief(error)
            broken.append(f"{_shown(path, request)} ({cause})")

    sizes = []
    for path, _ in activity.counted("measuring pictures", splits["train"][:: len(splits["train"]) // 5000 + 1]):
        with contextlib.suppress(Exception), _opened(path) as image:  # Decoding meets the error again, and names it.
            sizes.append(image.size[::-1] if image.getexif().get(_ORIENTATION) in _SIDEWAYS else image.size)
    width, height = size = _common_size(sizes or [(1, 1)], request.settings.image_size)
    total, scaled, arrays = sum(map(len, splits.values())), 0, {}
    check_room(source, _COPIES * total * height * width * 3)
    is_grey = True
    for split, files in splits.items():
        arrays[split] = x = empty((len(files), height, width, 3), np.uint8)
        for row, (path, _) in enumerate(activity.counted(f"decoding the {split} pictures", files)):
            with noting(path):
                x[row], was_scaled = _pixels(Path(path).read_bytes(), size)
                scaled += was_scaled
                if split == "train":
                    is_grey = is_grey and bool((x[row] == x[row, ..., :1]).all())
                elif is_grey:
                    x[row, ..., 0] = np.rint(x[row] @ LUMA)
    if broken:
        raise InputError(
            f"{source}: {len(broken):,} of the {total:,} pictures cannot be read: {_some(broken)}. "
            "Replace or remove each."
        )
    note = (
        f"{scaled:,} of the {total:,} pictures were scaled and cropped about their centre to {width} × {height} "
        "pixels. Set data.image_size for another size."
    )
    arrays = {split: contiguous(x[..., :1]) if is_grey else x for split, x in arrays.items()}
    return arrays | {"warnings": np.array([note] * bool(scaled and not request.settings.image_size), str)}


def _common_size(sizes: Sequence[Size], asked: int | None) -> Size:
    """Return the size that most pictures have if that is small, and otherwise a square."""
    ((commonest, count),) = collections.Counter(sizes).most_common(1)
    if not asked and 2 * count > len(sizes) and max(commonest) <= LONGEST_KEPT_SIDE:
        return commonest
    side = asked or min(USUAL_SIDE, statistics.median_low(map(min, sizes)))
    return side, side


def _opened(file: str | io.BytesIO) -> "Image.Image":
    from PIL import Image

    Image.init()
    image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    if image.width * image.height > _MOST_PIXELS:
        image.close()
        raise ValueError(f"it has over {_MOST_PIXELS:,} pixels")
    return image


def _pixels(content: bytes, size: Size) -> tuple[np.ndarray, bool]:
    """Return a picture's first frame in RGB at this size, laid on white, and whether it had another size."""
    from PIL import Image, ImageOps

    with _opened(io.BytesIO(content)) as image:
        if image.mode in ("I", "F") and image.format == "TIFF":
            raise ValueError("its values have no fixed range. Save it with 8 or 16 bits")
        if min(image.size) >= 4 * max(size):
            image.draft(None, (2 * max(size),) * 2)  # A JPEG decodes many times faster at a fraction of its size.
        if is_16_bit(content):
            upright = Image.fromarray((decode_rgba(image, content, upright=True) >> 8).astype(np.uint8))
        elif image.mode.startswith("I"):  # Pillow would clip these 16-bit greys at 255.
            upright = Image.fromarray((np.asarray(ImageOps.exif_transpose(image)) >> 8).astype(np.uint8))
        else:
            upright = ImageOps.exif_transpose(image)
    if upright.has_transparency_data:
        upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    colours, is_other = upright.convert("RGB"), upright.size != size
    return np.asarray(ImageOps.fit(colours, size, Image.Resampling.BICUBIC) if is_other else colours), is_other
