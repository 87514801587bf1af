"""A search's options, checked and completed before any model is loaded."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

from trtcmp._build.request import variant_name
from trtcmp._build.stages import MODEL_PACKAGES
from trtcmp._bundle.bundle import Bundle, open_bundle
from trtcmp._bundle.manifest import REFERENCE, Variant
from trtcmp._bundle.update import Update, updating
from trtcmp._compare.run_folder import default_folder
from trtcmp._config.commands import TuneConfig
from trtcmp._config.options import flag
from trtcmp._config.precisions import PRECISIONS
from trtcmp._config.sampling import Sample
from trtcmp._core.inputs.prompts import builtin_prompts, read_prompts
from trtcmp._core.loaders.trust import for_running
from trtcmp._leaves.tuning.groups import in_nvfp4, macs_shares
from trtcmp._leaves.tuning.report import MARK, REPORT
from trtcmp._runtime.backends import choose_runtime
from trtcmp._runtime.config import RunConfig, check_ranks
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError
from trtcmp._util.files import cache_dir, is_taken, require_writable, versions, write_text
from trtcmp._util.records import read_json

FIRST_SEED = 2_000_000_000  # far from compare's and calibration's
_SEEDS_PER_SET = 1_000_000

Purpose = Literal["ranking", "search", "confirmation"]


class TuneRequest:
    def __init__(self, config: TuneConfig) -> None:
        self.config = config
        self.computed_steps: int | None = config.computed_steps
        self.skipping: bool = config.skip_steps or config.computed_steps is not None  # in place of layers
        _check_goal(config, self.skipping)
        self.min_psnr_db: float | None = config.min_psnr
        self.min_quantized: float | None = config.min_quantized
        self.bundle = for_running(open_bundle(config.bundle), config, whole=not self.skipping)
        self.source_name, self.variant = self.bundle.variant(config.variant)  # the one that is tuned
        if self.variant.skipping:
            raise InputError(
                f"{self.source_name} skips steps already. Tune {self.variant.parent}, whose engines it runs."
            )
        if not self.skipping:
            _check_tunable(self.bundle, self.source_name, self.variant, self.min_quantized)
        # Without the bundle's latents: every sample of a search has a seed of its own.
        self.sampling = self.bundle.sampling.updated(config.sampling).with_(latents=None)
        self.quantized = {part: c for part, c in self.variant.components.items() if c.precision}
        self.bits = 4 if in_nvfp4(self.variant) else 8  # shares are of the work in this many

        usual = f"{self.source_name[:48]}-{_goal(config)}"
        self.name = variant_name(usual if config.name is None else config.name)
        variants = self.bundle.manifest.variants
        old, shared = (
            variants.get(self.name),
            {variant.parent for variant in variants.values()},
        )
        of_its_kind = old and (
            old.skipping if self.skipping else (old.recipe or {}).get("unquantized_layers")
        )
        if old and (self.name in (self.source_name, *shared) or not of_its_kind):
            raise InputError(f"Tuning would replace the variant {self.name}. Give --name another name.")
        self.out = out = Path(
            config.out or default_folder(self.bundle.root, f"-{self.name}", _tuned)
        ).expanduser()
        require_writable(out, "--out")
        require_writable(self.bundle.root, "a copy of the bundle")
        cache_dir(to_write=True)
        if not (out / MARK).exists() and is_taken(out):
            raise InputError(f"{out} holds files that are not a tuning's. Give --out a new or empty folder.")

        self.prompts_given = config.prompts is not None
        if self.prompts_given and not self.bundle.manifest.prompted:
            raise InputError("--prompts would have no effect: the bundle's model takes none. Leave it out.")
        self.model = config.model  # in place of the bundle's own source
        self.runtime = choose_runtime(config.runtime)
        self.offload: bool = config.offload
        self.most_groups: int = config.groups
        self.prompts = builtin_prompts("tuning") if config.prompts is None else read_prompts(config.prompts)
        counts = (
            config.fit_samples if self.skipping else config.rank_samples,
            config.search_samples,
            config.confirm_samples,
        )
        self.counts: dict[Purpose, int] = dict(zip(get_args(Purpose), counts, strict=True))
        for side in (REFERENCE, self.source_name):
            self.spec(side).check()
        check_ranks([self.spec(self.source_name)])
        self._calibrated = self.variant.calibration.samples if self.variant.calibration else ()
        if {prompt.text for prompt in self.prompts} & {each.prompt for each in self._calibrated}:
            warn(f"{self.source_name} was calibrated on some of these prompts, so it may score too well.")

    @contextmanager
    def updating(self) -> Iterator[Update]:
        """Hold the bundle for the whole search, so that no build changes it in the meantime."""
        write_text(self.out / MARK, "")  # first, so that a folder which cannot be written is found early
        with updating(self.bundle.root) as update:
            if not update.previous or update.previous.manifest.files != self.bundle.manifest.files:
                raise InputError(f"{self.bundle.root} was rebuilt before the search began. Run it again.")
            yield update

    def spec(self, variant: str) -> RunConfig:
        return RunConfig(
            self.bundle, variant, self.sampling, self.runtime, model=self.model, offload=self.offload
        )

    def samples(self, purpose: Purpose, attempt: int = 0) -> list[Sample]:
        """No two sets share a seed. Confirmation has the prompts that ranking and search leave."""
        split = max(1, len(self.prompts) // 3)
        confirming = purpose == "confirmation"
        prompts = (self.prompts[split:] if confirming else self.prompts[:split]) or self.prompts
        first = FIRST_SEED + _SEEDS_PER_SET * (list(self.counts).index(purpose) + attempt)
        calibrated = {sample.seed for sample in self._calibrated}
        seeds = (seed for seed in itertools.count(first) if seed not in calibrated)
        chosen = zip(range(self.counts[purpose]), seeds, itertools.cycle(prompts))
        if not self.bundle.manifest.prompted:
            return [Sample(index, seed) for index, seed, _ in chosen]
        return [Sample(index, seed, prompt.text, prompt.negative) for index, seed, prompt in chosen]


def _goal(config: TuneConfig) -> str:
    if config.computed_steps:
        return f"{config.computed_steps}calls"
    if config.min_psnr:
        return f"{'skip-' * config.skip_steps}{config.min_psnr:g}db"
    return f"{100 * (config.min_quantized or 0):g}pct"


def _check_goal(config: TuneConfig, skipping: bool) -> None:
    min_psnr, min_quantized = config.min_psnr, config.min_quantized
    sampled = [name for name, value in config.sampling.items() if value != {}]
    if skipping and min_psnr is None and config.computed_steps is None:
        raise InputError("--skip-steps needs a target, such as --min-psnr 30, or --computed-steps.")
    if skipping and min_quantized is not None:
        raise InputError(
            "--min-quantized is for layers. Tune those first, and then skip that variant's steps."
        )
    if "latents" in sampled:
        raise InputError("--latents would have no effect: each sample of a search has a seed of its own.")
    if sampled and not skipping:
        raise InputError(
            f"{flag(sampled[0])} is for skipped steps. Layers are tuned at the bundle's sampling."
        )
    if min_psnr is None and min_quantized is None and not skipping:
        raise InputError(
            "Give a target, such as --min-psnr 30, a budget, such as --min-quantized 0.9, "
            "or --computed-steps."
        )
    if min_psnr is not None and not 0 < min_psnr < math.inf:
        raise InputError(f"--min-psnr is {min_psnr}, but must be a number of dB above 0.")
    if min_quantized is not None and not 0 < min_quantized <= 1:
        raise InputError(f"--min-quantized is {min_quantized}, but must be a share above 0 and up to 1: 0.9.")


def _check_tunable(bundle: Bundle, name: str, variant: Variant, min_quantized: float | None) -> None:
    precisions = {precision for c in variant.components.values() for precision in c.quantized.values()}
    if not precisions or variant.recipe is None or variant.calibration is None:
        raise InputError(f"{name} is not a variant that trtcmp quantized. Give --variant an fp8 or int8 one.")
    if variant.ranks > 1:
        raise InputError(
            f"{name} is split over ranks, and layers are ranked in one process. Tune a variant that is not, "
            "and then split the result with `trtcmp build --parent NAME --context-parallel N`."
        )
    if others := precisions - PRECISIONS.keys():
        raise InputError(f"{name} has layers in {min(others)}, which cannot be ranked. Tune fp8 or int8.")
    for package, installed in versions(*MODEL_PACKAGES, "onnx", "onnx-ir").items():
        if (built := bundle.manifest.versions.get(package, installed)) != installed:
            raise InputError(
                f"{bundle.root} was built with {package} {built}, and this is {installed}, so a rebuilt "
                "variant might not fit its reference. Run `trtcmp build` again first."
            )
    shares, narrow = macs_shares(bundle.manifest, variant), in_nvfp4(variant)
    share = round(sum(shares[layer] for layer in narrow or shares), 9)
    if min_quantized is not None and share < min_quantized:
        raise InputError(
            f"--min-quantized is {min_quantized}, but {name} has only {share:.4f} of its "
            f"multiply-adds in {4 if narrow else 8} bits, and tuning only lowers that. Ask for less, or "
            "skip fewer layers."
        )


def _tuned(folder: Path) -> list[str]:
    """The bundle whose tuning a folder holds."""
    return [str(read_json(folder / REPORT).get("bundle"))]
