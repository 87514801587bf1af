"""Checks and completes a search's options before any model is loaded."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from trtcmp._build.request import variant_name
from trtcmp._build.stages import MODEL_PACKAGES
from trtcmp._bundle.bundle import Bundle, open_bundle
from trtcmp._bundle.manifest import REFERENCE, Component, Variant
from trtcmp._bundle.update import Update, updating
from trtcmp._compare.run_folder import default_folder
from trtcmp._config.commands import TuneConfig
from trtcmp._config.options import flag
from trtcmp._config.precisions import PRECISIONS
from trtcmp._config.sampling import Sample
from trtcmp._core.compiler.estimate import CARDS, Card, NoEstimate
from trtcmp._core.compiler.kernels import macs_shares
from trtcmp._core.inputs.prompts import builtin_prompts, read_prompts
from trtcmp._core.loaders.trust import with_permissions
from trtcmp._leaves.ranking.groups import in_nvfp4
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
    """A search's config, with the bundle, the variant and the samples that it stands for.

    `variant` is the one that is tuned, and `source_name` is its name. `name` is that of the new variant.
    """

    def __init__(self, config: TuneConfig) -> None:
        self.config = config
        self.skipping = config.skip_steps or config.computed_steps is not None  # otherwise layers are tuned
        _check_goal(config, self.skipping)
        self.bundle = with_permissions(open_bundle(config.bundle), config, eager=not self.skipping)
        self.source_name, self.variant = self.bundle.variant(config.variant)
        if self.variant.skipping:
            raise InputError(
                f"{self.source_name} skips steps already. Tune {self.variant.parent}, whose engines it runs."
            )
        if not self.skipping:
            _check_tunable(self.bundle, self.source_name, self.variant, config.min_quantized)
        # The bundle's latents are left out, since every sample of a search has a seed of its own.
        self.sampling = self.bundle.sampling.updated(config.sampling).with_(latents=None)
        self.quantized = {name: graph for name, graph in self.variant.components.items() if graph.precision}
        self.bits = 4 if in_nvfp4(self.variant) else 8  # a quantized share counts the work in this many bits
        self.name = self._new_name()
        self.out = self._out_folder()

        if config.prompts is not None and not self.bundle.manifest.prompted:
            raise InputError("--prompts would have no effect: the bundle's model takes none. Leave it out.")
        self.runtime = choose_runtime(config.runtime)
        self.prompts = builtin_prompts("tuning") if config.prompts is None else read_prompts(config.prompts)
        self.counts: dict[Purpose, int] = {
            "ranking": config.fit_samples if self.skipping else config.rank_samples,
            "search": config.search_samples,
            "confirmation": config.confirm_samples,
        }
        for name in (REFERENCE, self.source_name):
            self.spec(name).check()
        check_ranks([self.spec(self.source_name)])
        self._calibrated = self.variant.calibration.samples if self.variant.calibration else ()
        if {prompt.text for prompt in self.prompts} & {sample.prompt for sample in self._calibrated}:
            warn(f"{self.source_name} was calibrated on some of these prompts, so it may score too well.")

    def _new_name(self) -> str:
        """Return the new variant's name. It may replace only a childless result of this kind of search."""
        config, variants = self.config, self.bundle.manifest.variants
        name = variant_name(
            f"{self.source_name[:48]}-{_goal(config)}" if config.name is None else config.name
        )
        old = variants.get(name)
        replaceable = old is None or (
            old.skipping if self.skipping else (old.recipe or {}).get("unquantized_layers")
        )
        # A parent's name is taken even if a pack has left that variant out.
        if not replaceable or name in (self.source_name, *(variant.parent for variant in variants.values())):
            raise InputError(f"Tuning would replace the variant {name}. Give --name another name.")
        return name

    def missed_target(self) -> str:
        """Give the new variant a name that claims no figure, and return the failure for the manifest."""
        if self.config.name is None and not self.config.computed_steps:
            ending = "skip-closest" if self.skipping else "closest"
            self.config = self.config.with_(name=f"{self.source_name[:48]}-{ending}")
            self.name = self._new_name()
        return f"Its tuning did not reach {self.config.min_psnr:g} dB."

    def _out_folder(self) -> Path:
        """Return the report's folder, after checking that the search can write wherever it has to."""
        out = Path(self.config.out or default_folder(self.bundle.root, f"-{self.name}", _tuned)).expanduser()
        require_writable(out, "--out")
        require_writable(self.bundle.root, "a copy of the bundle")
        cache_dir(to_write=True)
        if not (out / MARK).exists() and is_taken(out):
            raise InputError(f"{out} holds files that are not a tuning's. Give --out a new or empty folder.")
        return out

    @contextmanager
    def updating(self) -> Iterator[Update]:
        """Hold the bundle for the whole search, so that no build changes it in the meantime."""
        write_text(self.out / MARK, "")  # first, so that a folder which cannot be written is found early
        with updating(self.bundle.root) as update:
            if not update.previous or update.previous.manifest.files != self.bundle.manifest.files:
                raise InputError(f"{self.bundle.root} was rebuilt before the search began. Run it again.")
            yield update
            update.empty_store()  # a search that adds no variant has made no commit

    def spec(self, variant: str) -> RunConfig:
        """Return how one of the bundle's variants runs in this search."""
        model, offload = self.config.model, self.config.offload
        return RunConfig(self.bundle, variant, self.sampling, self.runtime, model=model, offload=offload)

    def samples(self, purpose: Purpose, attempt: int = 0) -> list[Sample]:
        """Return the samples for one purpose. Each attempt at confirmation gets fresh ones.

        No two sets share a seed. Ranking and search take the first third of the prompts, and confirmation the
        rest.
        """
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


def card_for(component: Component) -> Card:
    """Return the first card with known peaks that the component's plan is for, or raise NoEstimate."""
    target = component.current_plan.target if component.current_plan else "a variant with no plan"
    for card in CARDS:
        if f"sm{card.capability}" == target:
            return card
    raise NoEstimate(f"no card's peaks are known for {target}")


def _goal(config: TuneConfig) -> str:
    """Return the search's goal as the end of a variant's name."""
    if config.computed_steps:
        return f"{config.computed_steps}calls"
    if config.min_psnr:
        return f"skip-{config.min_psnr:g}db" if config.skip_steps else f"{config.min_psnr:g}db"
    return f"{100 * (config.min_quantized or 0):g}pct"


def _check_goal(config: TuneConfig, skipping: bool) -> None:
    """Refuse options that state no goal, or that belong to the other kind of search."""
    min_psnr, min_quantized = config.min_psnr, config.min_quantized
    sampling_options = [name for name, value in config.sampling.items() if value != {}]
    if skipping and min_psnr is None and config.computed_steps is None:
        raise InputError("--skip-steps needs a target, such as --min-psnr 30, or --computed-steps.")
    if skipping and min_quantized is not None:
        raise InputError(
            "--min-quantized is for layers. Tune those first, and then skip that variant's steps."
        )
    if "latents" in sampling_options:
        raise InputError("--latents would have no effect: each sample of a search has a seed of its own.")
    if sampling_options and not skipping:
        raise InputError(
            f"{flag(sampling_options[0])} is for skipped steps. Layers are tuned at the bundle's sampling."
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
    """Refuse a variant whose layers cannot be tuned, or a budget that it cannot meet."""
    precisions = {name for graph in variant.components.values() for name in graph.quantized.values()}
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
                "variant might not match its reference. Run `trtcmp build` again first."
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
    """Return the bundle that the report in `folder` is about."""
    return [str(read_json(folder / REPORT).get("bundle"))]
