"""Previews, error heat maps and the contact sheet."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path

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


def badness(sample: SampleResult) -> tuple[int, float]:
    """Sorts failures and ruined samples first, then by rising PSNR, and what is not comparable last."""
    if sample.metrics is None:
        return (0 if sample.failure else 2), 0
    return (0 if sample.ruin else 1), sample.metrics.get("psnr_db") or 0


def worst_first(samples: Iterable[SampleResult]) -> list[SampleResult]:
    return sorted(samples, key=badness)


def load(run: Path, file: str | None, frame: int | None) -> np.ndarray | None:
    """An image, or one frame of a video (by default the middle one). None if it cannot be shown."""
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
    """Each pixel's largest error over its channels, as a colour."""
    if reference is None or candidate is None or reference.shape != candidate.shape:
        return None
    red, green, blue = np.moveaxis(np.abs(reference.astype(np.int16) - candidate), -1, 0)
    place = np.interp(np.log1p(np.arange(256)), np.log1p(HEAT_LEVELS), range(len(HEAT_LEVELS)))
    palette = [
        np.interp(place, range(len(HEAT_LEVELS)), channel) for channel in zip(*HEAT_COLOURS, strict=True)
    ]
    return np.stack(palette, axis=-1).round().astype(np.uint8)[np.maximum(np.maximum(red, green), blue)]


def data_uri(pixels: np.ndarray | None) -> str | None:
    """Small images go in exactly. Large ones would make a page of hundreds of megabytes."""
    if pixels is None:
        return None
    image, data = Image.fromarray(pixels), io.BytesIO()
    kind = "png" if is_exact(pixels) else "jpeg"
    image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    image.save(data, kind, quality=90, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"


def is_exact(pixels: np.ndarray) -> bool:
    return max(pixels.shape[:2]) <= _LOSSLESS_SIDE


def contact_sheet(report: Report, run: Path) -> Image.Image:
    """A row for each of the worst samples: the reference, then each candidate and its error."""
    by_index = {name: {one.index: one for one in side.samples} for name, side in report.candidates.items()}
    worst: dict[int, SampleResult] = {}
    for sample in worst_first(one for side in report.candidates.values() for one in side.samples):
        worst.setdefault(sample.index, sample)
    rows = []
    for sample in list(worst.values())[:_SHEET_ROWS]:
        ours = load(run, sample.reference_file, sample.worst_frame)
        row = [(f"{report.reference.variant}, seed {sample.seed}", ours)]
        for name, samples in by_index.items():
            result = samples.get(sample.index)
            theirs = load(run, result.file if result else None, sample.worst_frame)
            row += [(f"{name}, {outcome(result)}", theirs), (f"{name}, error", heat_map(ours, theirs))]
        rows.append([(label, None if pixels is None else _fit(pixels)) for label, pixels in row])
    return _draw(rows)


def outcome(sample: SampleResult | None) -> str:
    if sample is None or sample.failure:
        return "failed"
    if sample.metrics is None:
        return "not comparable"
    return f"{sample.metrics['psnr_db']:.2f} dB{', ruined' * bool(sample.ruin)}"


def _fit(pixels: np.ndarray) -> Image.Image:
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
