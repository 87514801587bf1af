import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from harness.reports import picture
from trtcmp._core.inputs import media
from trtcmp._core.inputs.media import read_frames, read_image, save_output
from trtcmp._util.errors import InputError, StageError

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), dtype=np.uint8)
GREY = RGB[..., 0]
VIDEO = np.stack([picture(seed, 33) for seed in range(5)])


def saved(path, image, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def raw_png(path, width, height, depth, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )
    return path


@pytest.mark.parametrize("name", ["a.png", "A.PNG", "a.bmp", "a.tiff", "a.ppm", "a.webp", "é à 猫.png"])
def test_lossless_formats_give_the_same_pixels(tmp_path, name):
    assert np.array_equal(read_image(saved(tmp_path / name, RGB, lossless=True)), RGB)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("grey.png", GREY),
        ("grey-alpha.png", np.dstack([GREY, np.full_like(GREY, 255)])),
        ("16.png", GREY.astype(np.uint16) * 257),
        ("16.pgm", GREY.astype(np.uint16) * 257),
        ("16.tiff", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("float.tiff", GREY.astype(np.float32) / 255),
    ],
)
def test_grey_of_any_depth_becomes_three_equal_channels(tmp_path, name, values):
    assert np.array_equal(read_image(saved(tmp_path / name, values)), np.dstack([GREY] * 3))


def test_sixteen_bit_colour(tmp_path):
    rows = b"".join(b"\0" + (row.astype(np.uint16) * 257).astype(">u2").tobytes() for row in RGB)
    assert np.array_equal(read_image(raw_png(tmp_path / "a.png", 10, 6, 16, rows)), RGB)


def test_transparency_is_laid_over_white(tmp_path):
    rgba = np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 0, 128]]], np.uint8)
    assert read_image(saved(tmp_path / "a.png", rgba)).tolist() == [[[10, 20, 30], [255] * 3, [127] * 3]]
    palette = Image.frombytes("P", (2, 1), bytes([1, 0]))
    palette.putpalette([1, 2, 3, 200, 100, 50])
    assert read_image(saved(tmp_path / "b.png", palette)).tolist() == [[[200, 100, 50], [1, 2, 3]]]
    assert read_image(saved(tmp_path / "c.png", palette, transparency=0))[0, 1].tolist() == [255] * 3


def test_exif_rotation_and_home_folder(tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    saved(tmp_path / "a.png", np.rot90(RGB), exif=exif)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert np.array_equal(read_image("~/a.png"), RGB)


def test_bad_images_are_named(tmp_path):
    whole = saved(tmp_path / "whole.png", RGB).read_bytes()
    (tmp_path / "cut.png").write_bytes(whole[:100])
    (tmp_path / "text.png").write_text("hello")
    saved(tmp_path / "range.tiff", GREY.astype(np.float32))
    raw_png(tmp_path / "large.png", 9000, 9000, 8, b"")
    raw_png(tmp_path / "huge.png", 10**6, 10**6, 8, b"")
    causes = {"cut.png": "truncated", "text.png": "not an image", "gone.png": "does not exist"}
    causes |= {"range.tiff": "expected 0 to 1", "large.png": "9000x9000; the limit", "huge.png": "limit"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_image(tmp_path / name)


def test_an_animation_is_a_video_and_no_image(tmp_path):
    path = saved(tmp_path / "a.gif", RGB, save_all=True, append_images=[Image.fromarray(255 - RGB)])
    assert np.array_equal(read_frames(path), [RGB, 255 - RGB])
    with pytest.raises(InputError, match="several frames"):
        read_image(path)


def test_frames_are_read_in_number_order(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no frames"):
        read_frames(tmp_path)
    for number in (10, 2, 1):
        saved(tmp_path / f"frame{number}.png", np.full_like(RGB, number))
    (tmp_path / "._frame1.png").write_text("macOS leaves these")
    (tmp_path / "notes.txt").write_text("")
    assert read_frames(tmp_path)[:, 0, 0, 0].tolist() == [1, 2, 10]
    saved(tmp_path / "frame11.png", RGB[:3])
    with pytest.raises(InputError, match=r"Frame 3 .* 10x3, but the first is 10x6"):
        read_frames(tmp_path)
    monkeypatch.setattr(media, "MAX_VIDEO_PIXELS", 100)
    with pytest.raises(InputError, match="over the limit"):
        read_frames(tmp_path)


@pytest.mark.parametrize("name", ["clip", "clip.mp4", "clip.gif"])
@pytest.mark.parametrize(("limit", "most"), [("MAX_FRAMES", 5), ("MAX_VIDEO_PIXELS", 5 * 32 * 32)])
def test_a_video_past_a_limit_is_refused_before_it_is_decoded(tmp_path, monkeypatch, name, limit, most):
    first, *rest = map(Image.fromarray, read_frames(save_output(VIDEO[:, :32, :32], tmp_path / "clip", 8)))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=rest)
    monkeypatch.setattr(media, limit, most)
    assert len(read_frames(tmp_path / name)) == 5
    monkeypatch.setattr(media, limit, most - 1)
    monkeypatch.setattr(media, "_stack", lambda frames, path: pytest.fail("decoded"))
    with pytest.raises(InputError, match="over the limit"):
        read_frames(tmp_path / name)


def test_postscript_is_never_handed_to_ghostscript(tmp_path):
    with pytest.raises(InputError, match="not an image that Pillow can read"):
        read_image(saved(tmp_path / "a.png", RGB, format="EPS"))


def test_an_image_is_rounded_clipped_and_keeps_its_dotted_name(tmp_path):
    values = np.array([[[-1], [0.6 / 255], [0.5], [2]]], np.float16)
    path = save_output(values, tmp_path / "new" / "v1.5", None)
    assert path == tmp_path / "new" / "v1.5.png"
    assert read_image(path).tolist() == [[[0] * 3, [1] * 3, [128] * 3, [255] * 3]]


@pytest.mark.parametrize("values", [np.full((4, 4, 3), np.nan), VIDEO * np.inf, np.zeros((3, 8, 8))])
def test_what_is_no_picture_leaves_no_file(tmp_path, values):
    with pytest.raises(StageError):
        save_output(values, tmp_path / "a", None)
    assert not list(tmp_path.iterdir())


def test_a_video_becomes_frames_an_mp4_and_key_frames(tmp_path):
    import imageio_ffmpeg

    save_output(np.concatenate([VIDEO, VIDEO]), tmp_path / "clip", 5)
    folder = save_output(VIDEO, tmp_path / "clip", 10)  # no frame of the longer one may stay
    exact = np.rint(VIDEO.astype(np.float32) * 255)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clip", "clip.keyframes.png", "clip.mp4"]
    assert np.array_equal(read_frames(folder), exact)
    assert np.array_equal(read_image(tmp_path / "clip.keyframes.png"), np.hstack(exact[[0, 2, 4]]))
    assert np.abs(read_frames(tmp_path / "clip.mp4")[:, :33, :33] - exact).mean() < 10
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "clip.mp4") == (5, pytest.approx(0.5, abs=0.11))


def test_without_the_extra_frames_are_saved_and_mp4_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert len(read_frames(save_output(VIDEO, tmp_path / "clip", 8))) == 5
    assert "'imageio-ffmpeg>=" in capsys.readouterr().err
    assert not (tmp_path / "clip.mp4").exists()
    (tmp_path / "a.mp4").touch()
    with pytest.raises(InputError, match=r"pip install .*imageio-ffmpeg"):
        read_frames(tmp_path / "a.mp4")


def test_a_video_that_is_cut_short_is_refused(tmp_path):
    save_output(VIDEO, tmp_path / "clip", 8)
    path = tmp_path / "clip.mp4"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="cannot be read as a video"):
        read_frames(path)


def test_a_folder_of_other_files_is_never_replaced(tmp_path):
    (tmp_path / "clip").mkdir()
    (tmp_path / "clip" / "thesis.txt").write_text("mine")
    with pytest.raises(InputError, match="other than a video's frames"):
        save_output(VIDEO, tmp_path / "clip", 8)
    assert [path.name for path in tmp_path.rglob("*")] == ["clip", "thesis.txt"]
