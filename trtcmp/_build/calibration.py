"""Running the stock pipeline over the calibration set, once for all precisions."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from trtcmp._build.stages import Job, Recording
from trtcmp._bundle.calls import Tensors, storable
from trtcmp._bundle.manifest import Recorded
from trtcmp._core.console import progress
from trtcmp._inputs.sampling import Sample, batches
from trtcmp._pipelines.calls import Call, join_result, split_result
from trtcmp._pipelines.parts import Part, intercepted
from trtcmp._pipelines.running import generate
from trtcmp._pipelines.shapes_only import shapes_only
from trtcmp._quantize.kept_calls import CALLS, Keeper, is_held_out
from trtcmp._quantize.statistics import Statistics
from trtcmp._runner.offload import encoded_first

_DECODER = Part("vae_decoder")


class Controls:
    """An early, a middle and a late call of each part with PyTorch's outputs, from one trajectory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, dict[int, Tensors]] = {}

    def offer(self, part: str, index: int, inputs: Tensors, outputs: Tensors) -> None:
        held = self._held.setdefault(part, {})
        held[index] = storable({"input": inputs, "output": outputs})
        stride = 1 << max(0, index.bit_length() - 3)  # holds at most nine, evenly spaced
        for dropped in [earlier for earlier in held if earlier % stride and earlier != index]:
            del held[dropped]

    def save(self) -> dict[str, tuple[int, ...]]:
        calls = {}
        for part, held in self._held.items():
            last = max(held)
            calls[part] = tuple(sorted({0, min(held, key=lambda index: abs(index - last / 2)), last}))
            tensors = storable({str(i): held[index] for i, index in enumerate(calls[part])})
            save_file(tensors, self._folder / f"{part}.controls.safetensors")
        return calls


def calibrate(
    pipeline: Any, surveyed: dict[str, Recorded], job: Job, samples: Sequence[Sample], folder: Path
) -> Recording:
    """Leave in `folder` each part's statistics and controls, and the kept calls."""
    statistics = {name: Statistics(name) for name in surveyed}
    kept, controls = Keeper(folder / CALLS, job.calibration.budget_bytes), Controls(folder)
    sampling = job.calibration.sampling
    # Controls must fit the engines, so calibration at another size cannot supply them.
    fitting = job.sampling.with_(num_inference_steps=sampling.num_inference_steps, latents=None)

    def handle(trajectory: int, name: str, index: int, call: Call, proceed: Callable[[], Any]) -> Any:
        module = Part(name).module(pipeline)
        with statistics[name].watching(module, call=index, counting=not is_held_out(trajectory)):
            result = proceed()
        outputs, _ = split_result(result)
        if trajectory >= 0 and Part(name).role == "denoiser":
            kept.offer(name, trajectory, call.tensors, outputs)
        if trajectory == (0 if sampling == fitting else -1):
            controls.offer(name, index, call.tensors, outputs)
        return result

    decode = partial(_for_its_shape, {})
    with (
        encoded_first(pipeline, sampling, samples, statistics),
        progress("Recording" if job.prequantized else "Calibrating", len(samples)) as advance,
    ):
        for trajectory, batch in enumerate(batches(samples, sampling.batch_size)):
            with _numbered_calls(pipeline, surveyed, partial(handle, trajectory), decode):
                outputs = generate(pipeline, sampling, batch)
            advance(len(batch))
    if sampling != fitting:
        with _numbered_calls(pipeline, surveyed, partial(handle, -1), decode):
            outputs = generate(pipeline, fitting, samples[:1])
    for name, gathered in statistics.items():
        save_file(gathered.tensors(), folder / f"{name}.statistics.safetensors")
    calls = controls.save()
    recorded = {
        name: part.with_(overflows=statistics[name].overflows(), control_calls=calls[name])
        for name, part in surveyed.items()
    }
    *frames, height, width, _ = outputs[0].frames.shape
    sizes = {"batch_size": job.sampling.batch_size, "height": height, "width": width}
    sizes |= {"num_frames": frames[0]} if frames else {}
    asked = {name: getattr(job.sampling, name) or size for name, size in sizes.items()}
    served = {name: job.layout.ranges.get(name, (size, size)) for name, size in asked.items()}
    return Recording(recorded=recorded, served=served, prompted=samples[0].prompt is not None)


def _for_its_shape(known: dict[str, Any], call: Call, proceed: Callable[[], Any]) -> Any:
    """Nobody looks at calibration's images, and decoding one costs about as much as a step.

    Each shape is worked out once, since an offloaded VAE would send the denoiser to the host and back.
    """
    if (key := str(call.shapes())) not in known:
        with shapes_only():
            outputs, nesting = split_result(proceed())
        known[key] = {n: partial(t.new_zeros(()).new_zeros, t.shape) for n, t in outputs.items()}, nesting
    makers, nesting = known[key]
    return join_result({name: zeros() for name, zeros in makers.items()}, nesting)


@contextmanager
def _numbered_calls(
    pipeline: Any, parts: Collection[str], handle: Callable[..., Any], decode: Callable[..., Any]
) -> Iterator[None]:
    counts: Counter[str] = Counter()

    def numbered(name: str, call: Call, proceed: Callable[[], Any]) -> Any:
        counts[name] += 1
        return handle(name, counts[name] - 1, call, proceed)

    with ExitStack() as stack:
        for name in parts:
            stack.enter_context(intercepted(pipeline, Part(name), partial(numbered, name)))
        if hasattr(getattr(pipeline, "vae", None), "decode") and _DECODER.name not in parts:
            stack.enter_context(intercepted(pipeline, _DECODER, decode))
        yield
