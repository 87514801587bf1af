"""The other sizes and the adapters that a comparison covers. Each becomes a row of the report."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtcmp._bundle.model_ref import Lora
from trtcmp._config.commands import CoverageOptions
from trtcmp._config.sampling import MAX_SIDE, Sampling
from trtcmp._core.loaders.lora_files import find_loras
from trtcmp._runtime.config import RunConfig, require_swapping
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, some
from trtcmp._util.files import digest

_RANGE_END_SAMPLES = 4
_LORA_SUFFIX = ".safetensors"

Size = dict[str, int]  # width and height, and num_frames where that has a range


@dataclass(frozen=True)
class Scenario:
    """One more way in which every variant is run: at another size, with an adapter, or both."""

    size: Mapping[str, int] = field(default_factory=dict)  # empty where the pipeline chooses it
    adapter: str | None = None  # its name in --lora-dir
    loras: tuple[Lora, ...] = ()  # that adapter's files
    range_end: bool = False  # nobody asked for it: it is the smallest or largest size of the engines

    @property
    def name(self) -> str:
        """The name of its row and of its gate, such as "at 512x768 with anime"."""
        words = [f"at {describe_size(self.size)}"] if self.size else []
        return " ".join(words + ([f"with {self.adapter}"] if self.adapter else []))

    def applied_to(self, variant: RunConfig) -> RunConfig:
        """Return how a variant runs in this scenario, with a label that can name its folder in the run."""
        parts = ["x".join(map(str, self.size.values()))] if self.size else []
        if self.adapter:
            safe = re.sub(r"[^a-z0-9_-]", "_", self.adapter)[:40]
            parts.append(
                f"lora-{safe}" if safe == self.adapter else f"lora-{safe}.{digest(self.adapter)[:8]}"
            )
        return replace(
            variant,
            sampling=variant.sampling.with_(**self.size),
            loras=(*variant.loras, *self.loras),
            label="~".join([variant.label, *parts]),
        )

    def sample_count(self, main_count: int, batch_size: int) -> int:
        """Return how many of the main row's samples are made again in this scenario."""
        return min(main_count, max(_RANGE_END_SAMPLES, batch_size)) if self.range_end else main_count


def describe_size(size: Mapping[str, int]) -> str:
    frames = f" and {size['num_frames']} frames" if "num_frames" in size else ""
    return f"{size['width']}x{size['height']}{frames}"


def plan_scenarios(variants: Sequence[RunConfig], config: CoverageOptions) -> tuple[Sampling, list[Scenario]]:
    """Return the sampling of the main row, and a scenario for every other row.

    The main row has the size that --height and --width give. Without those it has the bundle's own size,
    unless --sizes leaves that out, and then it has the first of --sizes.
    """
    sampling, served = variants[0].sampling, _shared_ranges(variants)
    sizes = [_parse_size(text, served) for text in config.sizes or ()]
    main_size = _known_size(sampling, served)
    if sizes and main_size not in sizes and not {"height", "width"} & config.sampling.keys():
        main_size = sizes[0]
        sampling = sampling.with_(**main_size)
    scenarios = [Scenario(size) for size in _distinct(sizes) if size != main_size]
    adapters = _find_adapters(variants, config)
    scenarios += [
        Scenario(size, name, loras)
        for size in _distinct([main_size, *sizes])
        for name, loras in adapters.items()
    ]
    ends = _distinct(range_ends(served))
    covered = [size | _frames(sampling, served) for size in (main_size, *sizes)]
    scenarios += [Scenario(end, range_end=True) for end in ends if len(ends) > 1 and end not in covered]
    return sampling, scenarios


def range_ends(served: Mapping[str, tuple[int, int]]) -> list[Size]:
    """Return the smallest and the largest size within these shape ranges."""
    names = ["width", "height", *(["num_frames"] if _has_frame_range(served) else [])]
    return [{name: served[name][end] for name in names} for end in (0, 1)]


def _has_frame_range(served: Mapping[str, tuple[int, int]]) -> bool:
    return len(set(served.get("num_frames", ()))) > 1


def _frames(sampling: Sampling, served: Mapping[str, tuple[int, int]]) -> Size:
    return {"num_frames": sampling.num_frames} if sampling.num_frames and _has_frame_range(served) else {}


def _shared_ranges(variants: Sequence[RunConfig]) -> dict[str, tuple[int, int]]:
    """Return the shape ranges that all the variants serve, which may come from several bundles."""
    shared = dict(variants[0].bundle.manifest.served)
    for variant in variants[1:]:
        for name, (least, most) in variant.bundle.manifest.served.items():
            lowest, highest = shared.get(name, (least, most))
            if max(least, lowest) <= min(most, highest):  # otherwise the main row is refused
                shared[name] = max(least, lowest), min(most, highest)
    return shared


def _known_size(sampling: Sampling, served: Mapping[str, tuple[int, int]]) -> Size:
    """Return the size of a sampling's outputs, or nothing if only running the pipeline would tell."""
    fixed = {name: least for name, (least, most) in served.items() if least == most}
    width, height = sampling.width or fixed.get("width"), sampling.height or fixed.get("height")
    return {"width": width, "height": height} if width and height else {}


def _parse_size(text: str, served: Mapping[str, tuple[int, int]]) -> Size:
    match = re.fullmatch(r"([0-9]{1,5}) ?[xX\u00d7] ?([0-9]{1,5})", text)
    if not match or not all(1 <= int(side) <= MAX_SIDE for side in match.groups()):
        example = f"{served['width'][1]}x{served['height'][1]}"
        raise InputError(f"--sizes has {text!r:.80}, but a size must be WIDTHxHEIGHT, such as {example}.")
    return {"width": int(match[1]), "height": int(match[2])}


def _distinct(sizes: Sequence[Size]) -> list[Size]:
    return [size for position, size in enumerate(sizes) if size not in sizes[:position]]


def adapters_in(folder: Path) -> dict[str, Path]:
    """List the adapters of a --lora-dir by name: safetensors files, and folders from PEFT or diffusers."""
    return {
        path.name.removesuffix(_LORA_SUFFIX): path
        for path in sorted(folder.glob("[!.]*"))
        if path.name.isprintable() and (path.suffix == _LORA_SUFFIX or path.is_dir())
    }


def adapter_files(variant: RunConfig, path: Path) -> tuple[Lora, ...]:
    """Find and hash the files of one of the adapters in a --lora-dir."""
    manifest = variant.bundle.manifest
    return find_loras([path], {*manifest.recorded, *manifest.source.files}, allow_pickle=False)


def _find_adapters(variants: Sequence[RunConfig], config: CoverageOptions) -> dict[str, tuple[Lora, ...]]:
    if config.lora_dir is None:
        return {}
    for variant in variants:
        require_swapping(variant.bundle, "--lora-dir")
    folder = Path(config.lora_dir).expanduser()
    if not config.lora_dir or not folder.is_dir():
        raise InputError(f"--lora-dir is {str(config.lora_dir)!r}, which is not a folder.")
    if not (adapters := adapters_in(folder)):
        raise InputError(f"--lora-dir: {folder} holds no .safetensors file, and no folder of an adapter.")
    if others := [repr(path.name) for path in sorted(folder.glob("[!.]*")) if path not in adapters.values()]:
        warn(f"--lora-dir also holds {some(others)}, which `serve` would not offer and which is not judged.")
    return {name: adapter_files(variants[0], path) for name, path in adapters.items()}
