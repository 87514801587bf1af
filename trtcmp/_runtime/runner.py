"""Making samples with one variant of a bundle. Every command opens one through `open_runner`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import Component
from trtcmp._config.sampling import MAX_BATCH, Sample, Sampling
from trtcmp._core.device import cuda
from trtcmp._core.pipelines.calls import with_defaults
from trtcmp._core.pipelines.conditioning import starting_latents
from trtcmp._core.pipelines.family import Arguments
from trtcmp._core.pipelines.generation import Generated, bare_if_single, generate
from trtcmp._core.pipelines.offload import encoded_first
from trtcmp._core.pipelines.patching import intercepted_calls
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._leaves.fused_loop.serving import FusedLoops
from trtcmp._leaves.lora_swap import Adapters
from trtcmp._leaves.ranks.guidance import Branches
from trtcmp._leaves.ranks.launching import lead
from trtcmp._runtime.backends import open_engines
from trtcmp._runtime.batching import in_batches
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.engine import Engine, Engines
from trtcmp._runtime.patch_forward import FaultWatch, patch_forward
from trtcmp._runtime.skipping import StepCache, before_steps, settings_of, validate_schedule


@dataclass(frozen=True)
class Runner:
    pipeline: Pipeline
    engines: Engines
    sampling: Sampling
    loops: FusedLoops
    batch_range: tuple[int, int] = (1, MAX_BATCH)
    memory: cuda.PeakMemory = field(default_factory=cuda.PeakMemory)  # final once the runner is closed
    skipping: RunConfig | None = None  # its own, if it skips steps
    adapters: Adapters | None = None  # of engines built with --swap-lora
    branches: Branches | None = None  # with --cfg-parallel

    @property
    def streamed_bytes(self) -> int:
        return sum(engine.streamed_bytes for engine in self.engines.values())

    def generate(self, samples: Sequence[Sample], sampling: Sampling | None = None) -> list[Generated]:
        """One batch, by default with the runner's own sampling."""
        runner, watch = replace(self, sampling=sampling or self.sampling), FaultWatch()
        with runner.serving(watch, samples):
            outputs = generate(self.pipeline, runner.sampling.with_(latents=None), samples)
        fault = watch.fault()
        return [replace(output, fault=fault, engine_calls=watch.denoiser_calls) for output in outputs]

    def serving(
        self, watch: FaultWatch | None = None, samples: Sequence[Sample] = ()
    ) -> AbstractContextManager[None]:
        """Within the block, which may last as long as the engines, `call` answers the pipeline's calls."""
        return intercepted_calls(self.pipeline, partial(self.call, watch=watch, samples=samples))

    def call(
        self,
        arguments: Arguments,
        proceed: Callable[..., Any],
        watch: FaultWatch | None = None,
        samples: Sequence[Sample] = (),
    ) -> Any:
        """`proceed(**arguments)` on the engines, in batches that they take, and in a fused loop if asked.

        An output starts from its sample's row of the sampling's latents, or else from the row of its place.
        """
        if self.adapters:
            self.adapters.repair()
        if self.skipping:
            validate_schedule(self.skipping, settings_of(self.pipeline, with_defaults(proceed, arguments)))
        predictor = StepCache(self.loops.schedule) if self.loops.schedule else None
        sampling = self.sampling if arguments.get("latents") is None else self.sampling.with_(latents=None)

        def batch(given: Arguments, places: Sequence[int]) -> Any:
            rows = [samples[place].index if place < len(samples) else place for place in places]

            def start() -> Any:  # each time anew, since a rehearsal uses up the latents
                if predictor:
                    predictor.restart()
                with (
                    starting_latents(self.pipeline, sampling, rows) as latents,
                    self.branches.batch(len(places)) if self.branches else nullcontext(),
                ):
                    return proceed(**bare_if_single(self.pipeline, given) | latents)

            return self.loops.call(self.pipeline, self.engines, with_defaults(proceed, given), start, watch)

        with (
            patch_forward(
                self.pipeline, self.engines, watch, predictor.skips if predictor else None, self.branches
            ),
            before_steps(self.pipeline.scheduler, predictor) if predictor else nullcontext(),
        ):
            return in_batches(self.pipeline, arguments, self.batch_range, batch)


@contextmanager
def open_runner(
    spec: RunConfig, pipeline: Pipeline, samples: Sequence[Sample] = (), *, watch_memory: bool = False
) -> Iterator[Runner]:
    """Under offloading, the prompts of `samples` are encoded before any engine takes memory."""
    with ExitStack() as stack:
        adapters = Adapters(spec, pipeline) if spec.bundle.manifest.layout.swap_lora else None
        if adapters:
            stack.enter_context(closing(adapters)).merge(adapters.read(spec.loras))
        if samples:  # in a whole pipeline, only what the variant quantizes may compute otherwise
            built = [name for name, one in spec.variant.components.items() if one.precision or not spec.whole]
            stack.enter_context(encoded_first(pipeline, spec.sampling, samples, built))
        memory = stack.enter_context(cuda.peak_memory()) if watch_memory else cuda.PeakMemory()
        if spec.whole:
            yield Runner(pipeline, {}, spec.sampling, FusedLoops("pipeline"))
            return
        shared = partial(_open_shared, 1 + spec.cfg_parallel) if spec.ranks > 1 else None
        engines = stack.enter_context(open_engines(spec.bundle, spec.name, spec.runtime, shared))
        stack.callback((loops := FusedLoops(spec.loop, spec.schedule)).clear)
        if adapters:
            adapters.attach(engines)
        yield Runner(
            pipeline,
            engines,
            spec.sampling,
            loops,
            spec.bundle.manifest.served["batch_size"],
            memory,
            spec if spec.schedule else None,
            adapters,
            Branches(spec.bundle) if spec.cfg_parallel else None,
        )


def _open_shared(
    teams: int, bundle: Bundle, component: Component, runtime: str, leave_bytes: int | None
) -> Engine:
    from trtcmp._leaves.ranks.engine import Opening, SharedEngine

    leading = lead.get()
    assert leading is not None
    place = leading.folders.index(bundle.root.resolve())
    return SharedEngine(leading.group, bundle, Opening(place, component, runtime, leave_bytes, teams))
