"""Reading and writing images and videos, as arrays of 8-bit RGB."""

import importlib.util
import io
import re
import subprocess
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError

from trtcmp._config.sampling import MAX_FRAMES
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, StageError, install_command
from trtcmp._util.files import atomic, atomic_folder

MAX_PIXELS = 8192 * 8192  # of one image or frame
MAX_VIDEO_PIXELS = 2**31  # over all frames: 6 GiB in memory
DEFAULT_FPS = 16
KEY_FRAMES_SUFFIX = ".keyframes.png"

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
# Pillow recognizes these formats, but either cannot decode them or runs an outside program to do so.
_UNREAD_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
# Images and videos that may be unreadable here. They count as media, so that none is silently skipped.
_OTHER_SUFFIXES = {".heic", ".heif", ".jxl", ".exr", ".hdr", ".svg", ".eps", ".dng", ".cr2", ".nef", ".arw"}
_OTHER_SUFFIXES |= {".mpg", ".mpeg", ".ogv", ".flv", ".wmv", ".y4m", ".3gp", ".mts", ".mxf"}
# A file named like a video could hold a playlist, which would make ffmpeg open other files and addresses.
_ONLY_THIS_FILE = ["-protocol_whitelist", "file", "-format_whitelist", "mov,matroska,avi"]
_SAVED_FRAME = "[0-9][0-9][0-9][0-9].png"


def read_image(path: Path | str) -> np.ndarray:
    """Read an image as HxWx3 uint8, the way a viewer shows it: upright, in sRGB, and over white."""
    with open_still(path := Path(path).expanduser()) as image:
        return to_rgb(image, path)


@contextmanager
def open_still(path: Path) -> Iterator[Image.Image]:
    """Open an image, and refuse an animation."""
    with _open(path) as image:
        if _is_animated(image):
            raise InputError(f"{path} holds several frames, but one image was expected. Save one frame.")
        yield image


def read_frames(path: Path | str) -> np.ndarray:
    """Read an image, an animation, a folder of frames or a video file as FxHxWx3 uint8."""
    path = Path(path).expanduser()
    check_video_size(path)
    if path.is_dir():
        return _stack(map(read_image, frame_files(path)), path)
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return _stack(_decode_video(path), path)
    with _open(path) as image:
        frames = ImageSequence.Iterator(image) if _is_animated(image) else [image]
        return _stack((to_rgb(frame, path) for frame in frames), path)


def check_video_size(path: Path) -> None:
    """Refuse a video that is past the limits, from its headers and without decoding it."""
    if path.is_dir():
        if not (files := frame_files(path)):
            return
        with _open(files[0]) as image:
            count, (width, height) = len(files), image.size
    elif path.suffix.lower() in VIDEO_SUFFIXES:
        count, width, height = _probe_video(path)
    else:
        with _open(path) as image:
            count, (width, height) = getattr(image, "n_frames", 1) if _is_animated(image) else 1, image.size
    _check_length(count, width * height, path)


def is_media(path: Path) -> bool:
    """Return whether the file is meant as an image or a video, by its suffix or else by its content."""
    if path.suffix.lower() in (*VIDEO_SUFFIXES, *_OTHER_SUFFIXES):
        return True
    if Image.registered_extensions().get(path.suffix.lower()) in (*_formats(), "MPO"):
        return True
    try:
        with _open(path):
            return True
    except InputError:
        return False


def frame_files(folder: Path) -> list[Path]:
    """List the folder's images, in playing order."""
    files = (path for path in list_folder(folder) if not path.is_dir())
    return [path for path in files if path.suffix.lower() not in VIDEO_SUFFIXES and is_media(path)]


def list_folder(folder: Path, hidden: bool = False) -> list[Path]:
    """List a folder's entries in natural order, with 2.png before 10.png. `hidden` includes dot files."""

    def by_number(path: Path) -> tuple[list[str | int], str]:
        pieces = re.split(r"([0-9]+)", path.name.lower())
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name

    try:
        return sorted((path for path in folder.iterdir() if hidden or path.name[0] != "."), key=by_number)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from None


def save_output(frames: np.ndarray, stem: Path, fps: int | None = None) -> Path:
    """Save an image (HxWxC) or a video (FxHxWxC) as `to_uint8` reads it, and return the path to score.

    An image becomes `stem.png`. A video becomes the folder `stem` of PNG frames, with an MP4 and a strip of
    key frames beside it for viewing.
    """
    frames = np.asarray(frames)
    if frames.ndim not in (3, 4) or frames.shape[-1] not in (1, 3) or not frames.size:
        raise StageError(f"The output has shape {frames.shape}; expected HxWxC or FxHxWxC with C 1 or 3.")
    if frames.ndim == 3:
        path = stem.with_name(f"{stem.name}.png")
        _save_png(to_uint8(frames), path)
        return path
    pixels = [to_uint8(frame) for frame in frames]
    if stem.exists() and not (stem.is_dir() and all(file.match(_SAVED_FRAME) for file in stem.iterdir())):
        raise InputError(f"{stem} holds something other than a video's frames. Choose another folder.")
    strip = np.hstack([pixels[0], pixels[len(pixels) // 2], pixels[-1]])
    _save_png(strip, stem.with_name(stem.name + KEY_FRAMES_SUFFIX))
    save_mp4(pixels, stem.with_name(f"{stem.name}.mp4"), fps)
    with atomic_folder(stem, replace=True) as folder:  # last, so that it implies that the rest exists
        for index, frame in enumerate(pixels):
            _save_png(frame, folder / f"{index:04d}.png")
    return stem


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _UNREAD_FORMATS]


@contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    """Open an image, and turn Pillow's errors into InputErrors, in the block too since it decodes lazily."""
    _require_file(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is lower
            with Image.open(path, formats=_formats()) as image:
                _check_size(*image.size, path)
                yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise InputError(f"{path} is not an image that Pillow can read. Save it as PNG.") from None
    except (OSError, SyntaxError, ValueError, EOFError, NotImplementedError) as error:
        raise InputError(f"{path} cannot be read as an image: {error}. Save or copy it again.") from None


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")


def _check_size(width: int, height: int, path: Path) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{path} is {width}x{height}; the limit is {MAX_PIXELS:,} pixels. Scale it down.")


def _check_length(frames: int, frame_pixels: int, path: Path) -> None:
    if frames > MAX_FRAMES or frames * frame_pixels > MAX_VIDEO_PIXELS:
        raise InputError(
            f"{path} is over the limit of {MAX_FRAMES} frames or {MAX_VIDEO_PIXELS:,} pixels in all. "
            "Cut it shorter."
        )


def _is_animated(image: Image.Image) -> bool:
    # A camera's JPEG (MPO) carries previews and depth maps as further frames, and a PSD its layers.
    return image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False)


def to_rgb(image: Image.Image, path: Path) -> np.ndarray:
    """Convert an open image as `read_image` does. `path` is for error messages."""
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these at 255
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise InputError(
                f"{path} has values from {values.min()} to {values.max()}; expected 0 to {white}. "
                "Save it with 8 or 16 bits."
            )
        return to_uint8(values[..., None] / white)
    if not image.has_transparency_data:
        return np.array(_in_srgb(image))
    alpha = image.convert("RGBA").getchannel("A")
    return np.array(Image.composite(_in_srgb(image), Image.new("RGB", image.size, "white"), alpha))


def _in_srgb(image: Image.Image) -> Image.Image:
    """Convert an image to sRGB by its colour profile. As in a viewer, one that does not fit it is ignored."""
    colours = image if image.mode in ("L", "CMYK") else image.convert("RGBA").convert("RGB")
    if data := image.info.get("icc_profile"):
        with suppress(OSError, ImageCms.PyCMSError):
            profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
            # Copies of the sRGB profile differ a little, so converting between them would add noise.
            if "srgb" not in ImageCms.getProfileDescription(profile).lower():
                srgb = ImageCms.createProfile("sRGB")
                colours = ImageCms.profileToProfile(colours, profile, srgb, outputMode="RGB") or colours
    return colours.convert("RGB")


def _stack(frames: Iterable[np.ndarray], path: Path) -> np.ndarray:
    """Stack frames into a video, and refuse frames of different sizes."""
    shape, count, data = None, 0, bytearray()  # it grows in place; np.stack would hold the video twice
    for count, frame in enumerate(frames, 1):
        shape = shape or frame.shape
        if frame.shape != shape:
            raise InputError(
                f"Frame {count - 1} of {path} is {frame.shape[1]}x{frame.shape[0]}, but the first is "
                f"{shape[1]}x{shape[0]}. A video's frames must have one size."
            )
        data += frame.tobytes()
    if shape is None:
        raise InputError(f"{path} holds no frames. Expected images such as 0000.png, or a video.")
    return np.frombuffer(data, np.uint8).reshape(count, *shape)


def _probe_video(path: Path) -> tuple[int, int, int]:
    """Return a video's frame count, width and height, without decoding it.

    Its packets are counted, and counting stops at one past the limit.
    """
    _require_file(path)
    if importlib.util.find_spec("imageio_ffmpeg") is None:
        raise InputError(f"Reading {path} needs ffmpeg. Run {install_command('video')}.")
    import imageio_ffmpeg

    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-v", "error", *_ONLY_THIS_FILE]
    command += ["-i", str(path.resolve()), "-an", "-sn", "-c", "copy", "-frames:v", str(MAX_FRAMES + 1)]
    listing = subprocess.run(
        [*command, "-f", "framecrc", "-"], capture_output=True, text=True, errors="replace"
    )
    if not (size := re.search(r"^#dimensions 0: (\d+)x(\d+)", listing.stdout, re.MULTILINE)):
        cause = (listing.stderr.strip().splitlines() or ["it has no frames"])[-1].rstrip(".")
        raise InputError(f"{path} cannot be read as a video: {cause}. Save or copy it again.")
    width, height = map(int, size.groups())
    _check_size(width, height, path)
    return len(re.findall("^0,", listing.stdout, re.MULTILINE)), width, height


def _decode_video(path: Path) -> Iterator[np.ndarray]:
    import imageio_ffmpeg

    every_frame_once = ["-fps_mode", "passthrough"]
    reader = imageio_ffmpeg.read_frames(
        str(path.resolve()), input_params=_ONLY_THIS_FILE, output_params=every_frame_once
    )
    try:
        with closing(reader):
            width, height = next(reader)["size"]
            for frame in reader:
                yield np.frombuffer(frame, np.uint8).reshape(height, width, 3)
    except (OSError, RuntimeError, IndexError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f"{path} cannot be read as a video: {cause} Save or copy it again.") from None


def to_uint8(frame: np.ndarray) -> np.ndarray:
    """Convert HxWxC values in [0, 1] to 8-bit RGB, clipping those outside. uint8 keeps its values."""
    if frame.dtype != np.uint8:
        if not np.isfinite(frame).all():  # a cast would turn them into black
            raise StageError("The output holds NaN or infinity, so it cannot be saved as an image.")
        frame = np.rint(frame.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)
    return frame.repeat(3, axis=-1) if frame.shape[-1] == 1 else frame


def _save_png(pixels: np.ndarray, path: Path) -> None:
    with atomic(path) as partial:
        Image.fromarray(pixels).save(partial, compress_level=3)


def save_mp4(pixels: list[np.ndarray], path: Path, fps: int | None) -> None:
    """Write an H.264 video. It is only for viewing, so a missing ffmpeg gives a warning and no error."""
    if importlib.util.find_spec("imageio_ffmpeg") is None:
        warn(f"{path.name} was not written; the PNG frames were. Run {install_command('video')}.")
        return
    import imageio_ffmpeg

    height, width, _ = pixels[0].shape
    even = ((0, height % 2), (0, width % 2), (0, 0))  # players need 4:2:0, which needs even sizes
    size = (width + width % 2, height + height % 2)
    with atomic(path) as partial:
        writer = imageio_ffmpeg.write_frames(
            str(partial.resolve()),
            size,
            fps=fps or DEFAULT_FPS,
            codec="libx264",
            quality=7,
            macro_block_size=2,
        )
        with closing(writer):
            writer.send(None)
            for frame in pixels:
                writer.send(np.pad(frame, even, mode="edge").tobytes())
        # The writer ignores ffmpeg's exit status, and an MP4's index is written last.
        try:
            complete = imageio_ffmpeg.count_frames_and_secs(str(partial.resolve()))[0] == len(pixels)
        except RuntimeError:
            complete = False
        if not complete:
            raise StageError(f"ffmpeg did not finish {path}. Check that the disk has room.")


def key_frames(output: np.ndarray, count: int = 5) -> np.ndarray:
    """Pick up to `count` evenly spaced frames of a video, or an image's one frame, as FxHxWx3 uint8."""
    frames = output[None] if output.ndim == 3 else output
    indices = np.linspace(0, len(frames) - 1, min(len(frames), count)).round().astype(int)
    return np.stack([to_uint8(frames[index]) for index in indices])
