"""Makes the report's images: previews, error heat maps and the contact sheet."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from trtcmp._core.inputs.media import frame_files, read_image
from trtcmp._core.metrics.schema import Report, SampleResult
from trtcmp._util.errors import InputError

PREVIEW_SIDE = 512
_LOSSLESS_SIDE = 256
# One scale for every sample and run, so that two maps can be compared. Each colour is 4 times the last.
HEAT_LEVELS = (0, 1, 4, 16, 64)
HEAT_COLOURS = ((0, 0, 0), (40, 20, 90), (150, 40, 110), (245, 125, 35), (255, 250, 190))

_SHEET_ROWS = 8
_CELL, _GAP, _LABEL = 192, 8, 22


class Lineup(NamedTuple):
    """One sample as every variant made it. An image that cannot be shown is None."""

    sample: SampleResult
    reference: np.ndarray | None
    candidates: dict[str, tuple[SampleResult | None, np.ndarray | None]]


def _badness(sample: SampleResult) -> tuple[int, float]:
    """Sort failures and ruined samples first, then by rising PSNR, and what is not comparable last."""
    if sample.metrics is None:
        return (0 if sample.failure else 2), 0
    return (0 if sample.ruin else 1), sample.metrics.get("psnr_db") or 0


def worst_first(samples: Iterable[SampleResult]) -> list[SampleResult]:
    return sorted(samples, key=_badness)


def load(run: Path, file: str | None, frame: int | None) -> np.ndarray | None:
    """Read an image, or one frame of a video (by default the middle one). Return None if that fails."""
    if file is None:
        return None
    path = run / file
    try:
        if path.is_dir():
            frames = frame_files(path)
            path = frames[len(frames) // 2 if frame is None else frame]
        return read_image(path)
    except (InputError, IndexError):
        return None


def heat_map(reference: np.ndarray | None, candidate: np.ndarray | None) -> np.ndarray | None:
    """Colour each pixel by its largest error over the channels."""
    if reference is None or candidate is None or reference.shape != candidate.shape:
        return None
    red, green, blue = np.moveaxis(np.abs(reference.astype(np.int16) - candidate), -1, 0)
    place = np.interp(np.log1p(np.arange(256)), np.log1p(HEAT_LEVELS), range(len(HEAT_LEVELS)))
    palette = [
        np.interp(place, range(len(HEAT_LEVELS)), channel) for channel in zip(*HEAT_COLOURS, strict=True)
    ]
    return np.stack(palette, axis=-1).round().astype(np.uint8)[np.maximum(np.maximum(red, green), blue)]


def data_uri(pixels: np.ndarray | None) -> str | None:
    """Encode an image for the page: a small one exactly, and a large one as a reduced JPEG.

    Large images as they are would make a page of hundreds of megabytes.
    """
    if pixels is None:
        return None
    image, data = Image.fromarray(pixels), io.BytesIO()
    kind = "png" if is_exact(pixels) else "jpeg"
    image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    image.save(data, kind, quality=90, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"


def is_exact(pixels: np.ndarray) -> bool:
    return max(pixels.shape[:2]) <= _LOSSLESS_SIDE


def across_variants(report: Report, run: Path, sample: SampleResult) -> Lineup:
    """Load one sample from every variant. Of a video, all show the frame that is worst in `sample`."""
    images: dict[str, tuple[SampleResult | None, np.ndarray | None]] = {}
    for name, candidate in report.candidates.items():
        result = next((other for other in candidate.samples if other.index == sample.index), None)
        images[name] = result, load(run, result.file if result else None, sample.worst_frame)
    return Lineup(sample, load(run, sample.reference_file, sample.worst_frame), images)


def worst_samples(report: Report) -> list[SampleResult]:
    """Return each sample once, as the candidate that did worst on it made it, with the worst first."""
    worst: dict[int, SampleResult] = {}
    for sample in worst_first(s for candidate in report.candidates.values() for s in candidate.samples):
        worst.setdefault(sample.index, sample)
    return list(worst.values())


def contact_sheet(report: Report, run: Path) -> Image.Image:
    """Draw a row for each of the worst samples: the reference, then each candidate and its error."""
    rows = []
    for sample in worst_samples(report)[:_SHEET_ROWS]:
        _, reference, candidates = across_variants(report, run, sample)
        row = [(f"{report.reference.variant}, seed {sample.seed}", reference)]
        for name, (result, pixels) in candidates.items():
            row += [(f"{name}, {outcome(result)}", pixels), (f"{name}, error", heat_map(reference, pixels))]
        rows.append([(label, None if pixels is None else _scaled_to_cell(pixels)) for label, pixels in row])
    return _draw(rows)


def outcome(sample: SampleResult | None) -> str:
    """Sum up a sample in a few words, for a caption."""
    if sample is None or sample.failure:
        return "failed"
    if sample.metrics is None:
        return "not comparable"
    return f"{sample.metrics['psnr_db']:.2f} dB{', ruined' if sample.ruin else ''}"


def _scaled_to_cell(pixels: np.ndarray) -> Image.Image:
    height, width, _ = pixels.shape
    scale = _CELL / max(height, width)
    method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC
    return Image.fromarray(pixels).resize(
        (max(round(width * scale), 1), max(round(height * scale), 1)), method
    )


def _draw(rows: list[list[tuple[str, Image.Image | None]]]) -> Image.Image:
    height = max((image.height for row in rows for _, image in row if image), default=_CELL)
    across, down = _CELL + _GAP, height + _LABEL + _GAP
    sheet = Image.new(
        "RGB", (_GAP + across * max(map(len, rows), default=1), _GAP + down * len(rows)), "white"
    )
    font = ImageFont.load_default(13)
    for y, row in enumerate(rows):
        for x, (label, image) in enumerate(row):
            cell = Image.new("RGB", (_CELL, _LABEL + height), "white")  # its edge cuts a long label
            ImageDraw.Draw(cell).text((0, 3), label, fill="black", font=font)
            cell.paste(image or Image.new("RGB", (_CELL, height), "gainsboro"), (0, _LABEL))
            sheet.paste(cell, (_GAP + x * across, _GAP + y * down))
    return sheet
