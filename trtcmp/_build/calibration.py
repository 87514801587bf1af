"""Runs the source model in eager PyTorch over the calibration samples, once for all precisions."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from trtcmp._build.stages import (
    CalibrationConfig,
    CalibrationResult,
    ShapeRanges,
    golden_calls_file,
    statistics_file,
)
from trtcmp._bundle.calls import STOCK, Tensors, storable
from trtcmp._bundle.manifest import ComponentInfo, EagerSample
from trtcmp._config.sampling import Sample, Sampling, batches
from trtcmp._core.inputs.media import key_frames
from trtcmp._core.pipelines.call_checks import check_output_size
from trtcmp._core.pipelines.calls import Call, first_difference, join_result, split_result
from trtcmp._core.pipelines.components import PipelineComponent, intercepted
from trtcmp._core.pipelines.family import has_own_sampler
from trtcmp._core.pipelines.generation import Generated, generate
from trtcmp._core.pipelines.offload import encoded_first
from trtcmp._core.pipelines.probing import shapes_only
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.quantization.statistics import CALLS, InputReservoir, Statistics, is_held_out
from trtcmp._util.console import progress
from trtcmp._util.errors import InputError
from trtcmp._util.files import sha256

_DECODER = PipelineComponent("vae_decoder")
_EXTRA_TRAJECTORY = -1  # the one that is run only for its golden calls

_Proceed = Callable[[], object]  # makes the call that was intercepted


class GoldenCallRecorder:
    """Keeps an early, a middle and a late call of each component in a trajectory, with PyTorch's outputs."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._calls: dict[str, dict[int, Tensors]] = {}

    def offer(self, component: str, index: int, inputs: Tensors, outputs: Tensors) -> None:
        """Take the component's next call. Their number is not known yet, so up to nine are held."""
        calls = self._calls.setdefault(component, {})
        calls[index] = storable({"input": inputs, "output": outputs})
        stride = 1 << max(0, index.bit_length() - 3)  # those that are held stay evenly spaced
        for dropped in [earlier for earlier in calls if earlier % stride and earlier != index]:
            del calls[dropped]

    def save(self, extra_groups: dict[str, dict[str, Tensors]]) -> dict[str, tuple[int, ...]]:
        """Write each component's calls and extra groups in one file, and return the calls' indices."""
        indices = {}
        for component, calls in self._calls.items():
            last = max(calls)
            indices[component] = tuple(sorted({0, min(calls, key=lambda index: abs(index - last / 2)), last}))
            groups = {str(number): calls[index] for number, index in enumerate(indices[component])}
            groups |= extra_groups.get(component, {})
            save_file(storable(groups), golden_calls_file(self._folder, component))
        return indices


def calibrate(
    pipeline: Pipeline,
    surveyed: dict[str, ComponentInfo],
    config: CalibrationConfig,
    samples: Sequence[Sample],
    folder: Path,
) -> CalibrationResult:
    """Sample the pipeline, and write statistics, golden calls and some denoiser inputs in `folder`."""
    statistics = {name: Statistics(name) for name in surveyed}
    reservoir = InputReservoir(folder / CALLS, config.calibration.budget_bytes)
    golden_calls, decode_blank = GoldenCallRecorder(folder), _BlankDecoder()
    sampling = config.calibration.sampling
    # Golden calls must have the engines' shapes, so calibration at another size cannot supply them.
    golden_sampling = config.sampling.with_(num_inference_steps=sampling.num_inference_steps, latents=None)
    golden_trajectory = 0 if sampling == golden_sampling else _EXTRA_TRAJECTORY
    golden_outputs: list[Generated] = []  # that trajectory's sample, if there was room to decode it

    def observe(trajectory: int, name: str, index: int, call: Call, proceed: _Proceed) -> object:
        module = PipelineComponent(name).module(pipeline)
        with statistics[name].watching(module, call=index, counting=not is_held_out(trajectory)):
            result = proceed()
        outputs, _ = split_result(result)
        if trajectory != _EXTRA_TRAJECTORY and PipelineComponent(name).role == "denoiser":
            reservoir.offer(name, trajectory, call.tensors, outputs)
        if trajectory == golden_trajectory:
            golden_calls.offer(name, index, call.tensors, outputs)
        return result

    def run(trajectory: int, sampling: Sampling, batch: Sequence[Sample]) -> Generated:
        decoded = trajectory == golden_trajectory

        def decode(call: Call, proceed: _Proceed) -> object:
            nonlocal decoded
            if decoded:
                with suppress(torch.OutOfMemoryError):
                    return proceed()
            decoded = False
            return decode_blank(call, proceed)

        with _numbered_calls(pipeline, surveyed, partial(observe, trajectory), decode):
            output = generate(pipeline, sampling, batch)[0]
        check_output_size(pipeline, sampling, output.frames.shape)
        if decoded and output.finite and not output.blanked:
            golden_outputs.append(output)
        return output

    with (
        encoded_first(pipeline, sampling, samples, statistics),
        progress("Recording" if config.prequantized else "Calibrating", len(samples)) as advance,
    ):
        for trajectory, batch in enumerate(batches(samples, sampling.batch_size)):
            output = run(trajectory, sampling, batch)
            advance(len(batch))
    if golden_trajectory == _EXTRA_TRAJECTORY:
        output = run(_EXTRA_TRAJECTORY, golden_sampling, samples[:1])
    for name in surveyed:
        save_file(statistics[name].tensors(), statistics_file(folder, name))
    stock_sample, extra_groups = None, {}
    if golden_outputs:
        stock_sample = EagerSample(
            sample=samples[0],
            num_inference_steps=golden_sampling.num_inference_steps,
            inputs={name: sha256(path) for name, path in golden_sampling.files().items()},
        )
        frames = torch.from_numpy(key_frames(golden_outputs[0].frames))
        extra_groups = {next(iter(surveyed)): {STOCK: {"frames": frames}}}
    indices = golden_calls.save(extra_groups)
    return CalibrationResult(
        recorded={
            name: info.with_(overflows=statistics[name].overflows(), control_calls=indices[name])
            for name, info in surveyed.items()
        },
        served=_served(config, output),
        prompted=samples[0].prompt is not None,
        stock_sample=stock_sample,
        public_calls=not (config.calibration.samples or golden_sampling.files() or has_own_sampler(pipeline)),
    )


def _served(config: CalibrationConfig, output: Generated) -> ShapeRanges:
    """Return the engines' shape ranges. A size that was left to the pipeline is read from its output."""
    *frames, height, width, _ = output.frames.shape
    sizes = {"batch_size": config.sampling.batch_size, "height": height, "width": width}
    sizes |= {"num_frames": frames[0]} if frames else {}
    sizes = {name: getattr(config.sampling, name) or size for name, size in sizes.items()}
    return {name: config.layout.ranges.get(name, (size, size)) for name, size in sizes.items()}


class _BlankDecoder:
    """Answers the VAE's calls with zeros, since nobody looks at these images and each costs about a step.

    Each shape is worked out once, since an offloaded VAE would send the denoiser to the host and back.
    """

    def __init__(self) -> None:
        self._results: dict[str, Callable[[], object]] = {}

    def __call__(self, call: Call, proceed: _Proceed) -> object:
        if (key := str(call.shapes())) not in self._results:
            with shapes_only():
                outputs, nesting = split_result(proceed())
            # Only a scalar of each output's dtype and device is held between calls.
            zeros = {name: partial(t.new_zeros(()).new_zeros, t.shape) for name, t in outputs.items()}
            self._results[key] = lambda: join_result({name: make() for name, make in zeros.items()}, nesting)
        return self._results[key]()


@contextmanager
def _numbered_calls(
    pipeline: Pipeline,
    components: Collection[str],
    observe: Callable[[str, int, Call, _Proceed], object],
    decode: Callable[[Call, _Proceed], object],
) -> Iterator[None]:
    """Send each call of these components to `observe`, with the component's name and the call's index.

    The VAE's calls go to `decode`, unless it is one of the components.
    """
    counts: Counter[str] = Counter()
    first_calls: dict[str, Mapping[str, object]] = {}

    def numbered(name: str, call: Call, proceed: _Proceed) -> object:
        arguments = dict.fromkeys(call.tensors, "a tensor") | call.frozen()
        if differing := first_difference(first := first_calls.setdefault(name, arguments), arguments):
            raise InputError(
                f"{type(pipeline).__name__} calls its {name} in two ways, which one engine cannot serve: "
                f"{differing} is {first.get(differing)} in one call and {arguments.get(differing)} in "
                "another."
            )
        counts[name] += 1
        return observe(name, counts[name] - 1, call, proceed)

    with ExitStack() as stack:
        for name in components:
            stack.enter_context(intercepted(pipeline, PipelineComponent(name), partial(numbered, name)))
        if hasattr(getattr(pipeline, "vae", None), "decode") and _DECODER.name not in components:
            stack.enter_context(intercepted(pipeline, _DECODER, decode))
        yield
