import io

import jax
import numpy as np
import pytest
from PIL import Image

from actbench.errors import InputError
from actbench.tasks.metrics import summarise

PIXELS = np.random.default_rng(0).integers(1, 256, (40, 16, 8, 3), dtype=np.uint8)
LABELS = np.arange(40) % 2
WHOLE = {"val_fraction": 0, "test_fraction": 0}


def test_images_stay_uint8_until_a_batch_is_scaled(load_arrays):
    data = load_arrays({"x": PIXELS, "y": LABELS}).training
    assert data.train.x.dtype == data.val.x.dtype == np.uint8
    expected = (data.val.x - data.train.x.mean(axis=(0, 1, 2))) / data.train.x.std(axis=(0, 1, 2))
    np.testing.assert_allclose(data.inputs(data.val.x), expected, atol=1e-5)
    assert data.fingerprint != load_arrays({"x": PIXELS, "y": LABELS}, scale=False).training.fingerprint


@pytest.mark.parametrize(
    ("x", "layout", "expected"),
    [
        (PIXELS.transpose(0, 3, 1, 2), None, PIXELS),
        (PIXELS[..., 0], None, PIXELS[..., :1]),
        (PIXELS[:, 0].transpose(0, 2, 1), None, PIXELS[:, 0]),
        (PIXELS[..., 0], "NLC", PIXELS[..., 0]),
    ],
)
def test_channels_come_last_and_a_guess_is_announced(load_arrays, x, layout, expected):
    dataset = load_arrays({"x": x, "y": LABELS}, layout=layout, scale=False, **WHOLE)
    np.testing.assert_array_equal(dataset.training.train.x, expected)
    assert any("data.layout" in warning for warning in dataset.warnings) == (layout is None)


def test_augmentations_are_seeded_shifts_and_mirrors(load_arrays):
    data = load_arrays({"x": PIXELS, "y": LABELS}, scale=False).training
    batch = np.repeat(PIXELS[:1], 300, axis=0)
    padded = np.pad(PIXELS[0], ((1, 1), (1, 1), (0, 0)))
    shifts = [padded[row : row + 16, column : column + 8] for row in range(3) for column in range(3)]

    def augmented(augment, seed=0):
        return np.rint(np.asarray(data.inputs(batch, augment, jax.random.key(seed))) * 255).astype(np.uint8)

    def distinct(images):
        return {image.tobytes() for image in images}

    assert distinct(augmented(["flip"])) == distinct([PIXELS[0], PIXELS[0, :, ::-1]])
    assert distinct(augmented(["crop"])) == distinct(shifts)
    assert distinct(augmented(["crop", "flip"])) == distinct(shifts + [shift[:, ::-1] for shift in shifts])
    assert (augmented(["crop", "flip"]) == augmented(["flip", "crop"])).all()
    assert (augmented(["crop"]) != augmented(["crop"], seed=1)).any()


def test_only_images_are_augmented(load_arrays):
    with pytest.raises(InputError, match=r"flip needs images.* shape \(3,\)"):
        load_arrays({"x": PIXELS[:, 0, 0], "y": LABELS}).training.check_augment(["flip"])


def saved(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def test_a_picture_is_a_function_of_its_coordinates(load_file):
    data = load_file("a.png", saved(Image.fromarray(PIXELS[0])), **WHOLE).training
    assert (data.task.name, data.in_shape, data.task.out_dim) == ("field", (2,), 3)
    np.testing.assert_array_equal(data.train.x[[0, 7, -1]], [[-1, -1], [-1, 1], [1, 1]])
    np.testing.assert_allclose(data.train.y[7], PIXELS[0, 0, 7] / 127.5 - 1, atol=1e-6)
    found = summarise(data.task.scores(data.task.constant_outputs(data.train.y), data.train.y), ["psnr"])
    assert found["psnr"] == pytest.approx(10 * np.log10(255**2 / PIXELS[0].var(axis=(0, 1)).mean()), rel=1e-5)


def test_every_way_to_save_a_picture_gives_the_same_data(load_file):
    grey = Image.fromarray(PIXELS[0, ..., 0])
    upright = Image.Exif()
    upright[0x0112] = 6  # To show it, turn it a quarter clockwise.
    files = [saved(grey.convert(mode)) for mode in ("L", "LA", "P", "RGB", "RGBA")]
    files += [saved(Image.fromarray(PIXELS[0, ..., 0].astype(np.uint16) * 257))]
    files += [saved(grey.transpose(Image.Transpose.ROTATE_90), exif=upright)]
    assert len({load_file("a.PNG", file).training.fingerprint for file in files}) == 1


def test_jpeg_and_transparency(load_file):
    assert len(load_file("a.jpg", saved(Image.fromarray(PIXELS[0]).convert("CMYK"), "JPEG")).test) == 26
    dataset = load_file("a.png", saved(Image.fromarray(np.array([[[0, 255], [0, 0]]], np.uint8))), **WHOLE)
    assert dataset.training.train.y.tolist() == [[-1], [1]]
    assert "laid on white" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"not a picture", "not a readable PNG or JPEG"),
        (saved(Image.fromarray(PIXELS[0]))[:200], "not a readable PNG or JPEG"),
        (saved(Image.new("RGB", (4, 4), "red")), "all one colour"),
    ],
    ids=["text", "truncated", "plain"],
)
def test_bad_pictures(load_file, content, message):
    with pytest.raises(InputError, match=message):
        load_file("a.png", content)
