"""A pipeline that runs on one variant's engines. Every command opens one through `open_runner`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from trtcmp._config.sampling import MAX_BATCH, Sample, Sampling
from trtcmp._core.device import cuda
from trtcmp._core.pipelines.calls import with_defaults
from trtcmp._core.pipelines.conditioning import starting_latents
from trtcmp._core.pipelines.embeddings import EmbeddingCache
from trtcmp._core.pipelines.family import Arguments
from trtcmp._core.pipelines.generation import Generated, bare_if_single, generate
from trtcmp._core.pipelines.offload import encoded_first
from trtcmp._core.pipelines.patching import intercepted_calls
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.fused_loop.serving import FusedLoops
from trtcmp._leaves.lora_clipping import ClippingCheck
from trtcmp._leaves.lora_swap import Adapters
from trtcmp._leaves.ranks.engine import RankUsage
from trtcmp._leaves.ranks.guidance import Branches
from trtcmp._runtime.backends import open_engines
from trtcmp._runtime.batching import in_batches
from trtcmp._runtime.config import RunConfig, rank_driver
from trtcmp._runtime.engine import Engines
from trtcmp._runtime.fault_watch import FaultWatch
from trtcmp._runtime.patch_forward import patch_forward
from trtcmp._runtime.skipping import EveryStepFallback, StepSkipper, settings_of, validate_schedule
from trtcmp._runtime.steps import Hook, hooked


@dataclass(frozen=True)
class Runner:
    """Runs a pipeline's own denoising loop on engines, with the hooks that its variant needs."""

    pipeline: Pipeline
    engines: Engines
    sampling: Sampling
    loops: FusedLoops = field(default_factory=FusedLoops)
    batch_range: tuple[int, int] = (1, MAX_BATCH)
    memory: cuda.PeakMemory = field(default_factory=cuda.PeakMemory)  # final once the runner is closed
    run_config: RunConfig | None = None  # None if the engines come from no bundle, as in a benchmark
    adapters: Adapters | None = None  # of engines built with --swap-lora
    clipping: ClippingCheck | None = None  # of those adapters, unless a comparison is to measure the damage
    branches: Branches | None = None  # with --cfg-parallel
    rank_usage: RankUsage | None = None  # on several ranks
    fallback: EveryStepFallback = field(default_factory=EveryStepFallback)
    embeddings: EmbeddingCache | None = None  # never in a comparison, which times one batch again and again

    @property
    def streamed_bytes(self) -> int:
        return sum(engine.streamed_bytes for engine in self.engines.values())

    def generate(
        self, samples: Sequence[Sample], sampling: Sampling | None = None, *, eight_bit: bool = False
    ) -> list[Generated]:
        """Generate a batch, by default with the runner's sampling. `eight_bit` allows uint8 frames."""
        runner, watch = replace(self, sampling=sampling or self.sampling), FaultWatch()
        with runner.serving(samples), hooked(self.pipeline, watch):
            outputs = generate(
                self.pipeline, runner.sampling.with_(latents=None), samples, eight_bit=eight_bit
            )
        fault, calls, reason = watch.fault(), watch.denoiser_calls, self.fallback.reason
        return [
            replace(output, fault=fault, engine_calls=calls, unskipped_reason=reason) for output in outputs
        ]

    def serving(self, samples: Sequence[Sample] = ()) -> AbstractContextManager[None]:
        """Answer the pipeline's calls with `call` for one block, which may last as long as the engines."""
        return intercepted_calls(self.pipeline, partial(self.call, samples=samples))

    def call(
        self, arguments: Arguments, proceed: Callable[..., object], samples: Sequence[Sample] = ()
    ) -> object:
        """Run `proceed(**arguments)` on the engines, in batches that they take, and fused if that was asked.

        If the sampling has starting latents, an output starts from the row with its sample's index, or
        without `samples` from the row of its position in the call.
        """
        if self.adapters:
            self.adapters.repair()
        if self.run_config and self.run_config.schedule:
            settings = settings_of(self.pipeline, with_defaults(proceed, arguments))
            self.fallback.record(validate_schedule(self.run_config, settings))
        sampling = self.sampling if arguments.get("latents") is None else self.sampling.with_(latents=None)

        def run_batch(batch: Arguments, positions: Sequence[int]) -> object:
            rows = [
                samples[position].index if position < len(samples) else position for position in positions
            ]

            def call_pipeline(hooks: Sequence[Hook]) -> object:  # a fused loop's dry run calls it too
                with (
                    starting_latents(self.pipeline, sampling, rows) as latents,
                    self.on_engines(len(positions), *hooks),
                ):
                    return proceed(**bare_if_single(self.pipeline, batch) | latents)

            completed, every_step = with_defaults(proceed, batch), bool(self.fallback.reason)
            return self.loops.call(self.pipeline, self.engines, completed, call_pipeline, every_step)

        return in_batches(self.pipeline, arguments, self.batch_range, run_batch)

    @contextmanager
    def on_engines(self, batch_size: int, *outer_hooks: Hook) -> Iterator[None]:
        """Patch the pipeline for one batch. Each hook in the list wraps those before it."""
        with ExitStack() as stack:
            hooks: list[Hook] = []
            if self.rank_usage:
                hooks.append(self.rank_usage.for_batch())
            if self.branches:
                hooks.append(stack.enter_context(self.branches.batch(batch_size)))
            if self.loops.schedule and not self.fallback.reason:
                hooks.append(StepSkipper(self.loops.schedule))
            hooks += [*outer_hooks, *filter(None, [self.clipping])]
            loop = stack.enter_context(hooked(self.pipeline, *hooks))
            stack.enter_context(patch_forward(self.pipeline, self.engines, loop.call))
            if self.embeddings:
                stack.enter_context(self.embeddings.answering(self.pipeline))
            yield


def guidance_branches(run_config: RunConfig) -> Branches | None:
    """Make the hook that puts each guidance branch on its own ranks, if --cfg-parallel asks for that."""
    return Branches(run_config.bundle) if run_config.cfg_parallel else None


@contextmanager
def open_runner(
    run_config: RunConfig, pipeline: Pipeline, samples: Sequence[Sample] = (), *, watch_memory: bool = False
) -> Iterator[Runner]:
    """Open a variant's engines, with its LoRAs merged, and leave the pipeline as it was afterwards.

    Under offloading, the prompts of `samples` are encoded before any engine takes memory.
    """
    bundle, sampling, eager = run_config.bundle, run_config.sampling, run_config.eager
    with ExitStack() as stack:
        adapters = Adapters(run_config, pipeline) if bundle.manifest.layout.swap_lora else None
        if adapters:
            stack.enter_context(closing(adapters)).merge(adapters.read(run_config.loras))
        if samples:  # in eager PyTorch, only a component that the variant quantizes may compute differently
            components = run_config.variant.components
            built = [name for name, component in components.items() if component.precision or not eager]
            stack.enter_context(encoded_first(pipeline, sampling, samples, built))
        memory = stack.enter_context(cuda.peak_memory()) if watch_memory else cuda.PeakMemory()
        if eager:
            yield Runner(pipeline, {}, sampling)
            return
        open_shared = None
        if run_config.ranks > 1:
            driver = rank_driver.get()
            assert driver is not None
            open_shared = partial(driver.open_engine, run_config)
        engines = stack.enter_context(
            open_engines(
                bundle, run_config.name, run_config.runtime, open_shared, getattr(pipeline, "vae", None)
            )
        )
        loops = FusedLoops(run_config.loop, run_config.schedule)
        stack.callback(loops.clear)
        clipping, embeddings = None, EmbeddingCache() if run_config.deployed else None
        if adapters:
            adapters.attach(engines)
            if embeddings:
                adapters.on_change = embeddings.drop
                clipping = ClippingCheck(pipeline, adapters, first_call_only=run_config.loop == "fused")
        yield Runner(
            pipeline,
            engines,
            sampling,
            loops,
            batch_range=bundle.manifest.served["batch_size"],
            memory=memory,
            run_config=run_config,
            adapters=adapters,
            clipping=clipping,
            branches=guidance_branches(run_config),
            rank_usage=RankUsage(run_config, engines) if open_shared else None,
            embeddings=embeddings,
        )
