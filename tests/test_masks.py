import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from trtcmp._config.sampling import Sampling
from trtcmp._core.inputs.masks import read_mask
from trtcmp._core.inputs.media import read_image
from trtcmp._core.pipelines.conditioning import check_images
from trtcmp._util.errors import InputError

REGION = np.pad(np.ones((8, 6), np.uint8), ((2, 6), (14, 4)))  # 1 where the image is to be repainted
WHITE = 255 * REGION
NOISE = np.random.default_rng(0).integers(0, 256, REGION.shape, np.uint8)


def planes(*values):
    return Image.fromarray(np.dstack([np.broadcast_to(np.uint8(value), REGION.shape) for value in values]))


def with_palette(*colours):
    image = Image.fromarray(REGION)
    image.putpalette([value for colour in colours for value in colour])
    return image


MASKS = {
    "grey": Image.fromarray(WHITE),
    "one bit": Image.fromarray(REGION.astype(bool)),
    "labels 0 and 1": Image.fromarray(REGION),
    "class 15": Image.fromarray(15 * REGION),
    "labels in RGB": planes(REGION, REGION, REGION),
    "labels in 16 bits": Image.fromarray(REGION.astype(np.uint16)),
    "255 in 16 bits": Image.fromarray(WHITE.astype(np.uint16)),
    "white in 16 bits": Image.fromarray(65535 * REGION.astype(np.uint16)),
    "Pascal VOC's palette": with_palette((0, 0, 0), (128, 0, 0)),
    "red on black": planes(WHITE, 0, 0),
    "opaque with an alpha channel": planes(WHITE, WHITE, WHITE, 255),
    "erased from a picture": planes(NOISE, 200, 200, 255 - WHITE),
    "erased from black": planes(0, 0, 0, 255 - WHITE),
    "white strokes": planes(255, 255, 255, WHITE),
}


@pytest.mark.parametrize("kind", MASKS)
def test_every_kind_of_mask_marks_the_same_region(tmp_path, kind):
    MASKS[kind].save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png"), WHITE)


def test_soft_edges_and_jpeg_noise_are_not_taken_for_labels(tmp_path):
    ramp = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (4, 1))
    Image.fromarray(ramp).save(tmp_path / "soft.png")
    assert np.array_equal(read_mask(tmp_path / "soft.png"), ramp)
    Image.fromarray(WHITE).save(tmp_path / "mask.jpg")
    assert np.array_equal(np.asarray(read_mask(tmp_path / "mask.jpg")) >= 128, REGION)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (Image.new("L", (4, 4)), "selects nothing"),
        (Image.fromarray(REGION + 2 * REGION[:, ::-1]), r"several labels \(0, 1, 2\)"),
        (
            Image.fromarray(np.pad(REGION[:8, 14:20], 1) + np.uint8(255) * np.eye(10, 8, 7, np.uint8)),
            "labels",
        ),
        (planes(255, 0, 0, WHITE), "strokes of one colour"),
    ],
)
def test_an_unclear_mask_is_refused(tmp_path, mask, cause):
    mask.save(tmp_path / "mask.png")
    with pytest.raises(InputError, match=cause) as refusal:
        read_mask(tmp_path / "mask.png")
    assert refusal.value.option == "mask_image" and str(tmp_path) not in refusal.value.reason


def test_a_mask_must_be_turned_as_its_photo_is(tmp_path):
    (exif := Image.Exif())[0x0112] = 6  # a quarter turn clockwise
    files = {"image": tmp_path / "photo.jpg", "mask_image": tmp_path / "mask.png"}
    Image.fromarray(NOISE).save(files["image"], exif=exif)
    Image.fromarray(WHITE).save(files["mask_image"])
    with pytest.raises(InputError, match="The mask is 24x16, but the image is 16x24"):
        check_images(Sampling().updated(files))
    Image.fromarray(WHITE).save(files["mask_image"], exif=exif)
    check_images(Sampling().updated(files))
    assert np.array_equal(read_mask(files["mask_image"]), np.rot90(WHITE, -1))


def test_a_colour_profile_applies_to_an_image_and_not_to_a_mask(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    assert "BGR" in ImageCms.getProfileDescription(io.BytesIO(swapped))
    for profile, shown in ((swapped, (30, 90, 200)), (srgb, (200, 90, 30)), (b"damaged", (200, 90, 30))):
        planes(200, 90, 30).save(tmp_path / "photo.png", icc_profile=profile)
        assert read_image(tmp_path / "photo.png")[0, 0].tolist() == pytest.approx(shown, abs=1)
    planes(250, 200, 100).save(tmp_path / "mask.png", icc_profile=swapped)
    assert read_mask(tmp_path / "mask.png").getpixel((0, 0)) == round(0.299 * 250 + 0.587 * 200 + 0.114 * 100)
