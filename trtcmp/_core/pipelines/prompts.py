"""Preparing prompts for a pipeline, and learning how its components' calls depend on a prompt's length."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

import diffusers
import transformers

from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.pipelines.calls import first_difference
from trtcmp._core.pipelines.probing import Probe
from trtcmp._core.pipelines.protocol import Pipeline, parameters
from trtcmp._core.pipelines.truncation import call_truncations, warn_of_truncations
from trtcmp._util.errors import InputError

Probes = dict[str, Probe]  # by component

# A long prompt is made by repeating a filler, which is two or three tokens in any tokenizer. The first count
# is more than pipelines keep. The others are for pipelines that refuse a long prompt instead of cutting it.
_FILLER = ", 1"
_FILLER_COUNTS = (512, 128, 32)


def prepare_prompts(
    pipeline: Pipeline, samples: Sequence[Sample], sampling: Sampling | None = None, *, from_user: bool
) -> list[Sample]:
    """Return the samples to generate, without their prompts if the model takes none.

    `from_user` says that the prompts are the user's and not the built-in ones. Then they are refused if the
    model takes none. A warning tells of any text of the user's that the pipeline truncates.
    """
    sampling = sampling or Sampling()
    if "prompt" in parameters(pipeline):
        users = samples if from_user else [Sample(0, 0)]  # which still has the sampling's negative prompt
        prompts = {
            "prompt": [sample.prompt for sample in users],
            "negative_prompt": [sampling.negative_for(sample) for sample in users],
        }
        with silenced_library_logs():
            warn_of_truncations(call_truncations(pipeline, sampling.pipeline_args | prompts))
        return list(samples)
    if from_user:
        raise InputError(
            f"Prompts would have no effect: {type(pipeline).__name__} takes none. Leave them out.",
            option="prompt",
        )
    return [replace(sample, prompt=None, negative_prompt=None) for sample in samples]


@dataclass(frozen=True)
class PromptLengths:
    """What the export needs to know about prompts of different lengths."""

    # The calls to trace, which have the shapes of the sample's calls. Where possible they are of another
    # prompt, so that the export's check fails if the trace has frozen anything that depends on the prompt.
    traced: Probes
    # Samples with the shortest and the longest prompt, if any shape depends on the prompt's length.
    # The graphs serve every length between them.
    ends: tuple[Sample, ...] = ()


def prompt_lengths(
    pipeline: Pipeline, sample: Sample, sample_probes: Probes, probe: Callable[[Sample], Probes]
) -> PromptLengths:
    """Probe a very short and a very long prompt, and compare their calls with `sample_probes`.

    `sample_probes` is the result of `probe(sample)`. An argument that depends on the prompt and is not a
    tensor is refused, because a graph would freeze it.
    """
    if sample.prompt is None:
        return PromptLengths(sample_probes)

    def first_that_runs(prompts: Sequence[str]) -> tuple[Sample, Probes]:
        for prompt in prompts:
            with suppress(InputError, LookupError):  # a user's sampler may know only some prompts
                return (candidate := replace(sample, prompt=prompt)), probe(candidate)
        return sample, sample_probes

    with silenced_library_logs():
        short, short_probes = first_that_runs(["", "a"])
        long, long_probes = first_that_runs([sample.prompt + _FILLER * count for count in _FILLER_COUNTS])
    for name in sample_probes:
        if argument := first_difference(short_probes[name].call.frozen(), long_probes[name].call.frozen()):
            raise InputError(
                f"{name}'s {argument} depends on the prompt and is not a tensor, so an engine would "
                "serve only one prompt. It must be passed as a tensor."
            )
    if all(
        short_probes[name].call.shapes() == long_probes[name].call.shapes() == probed.call.shapes()
        for name, probed in sample_probes.items()
    ):
        return PromptLengths(short_probes)
    if "negative_prompt" in parameters(pipeline):  # it may be a separate tensor of the same call
        with (
            silenced_library_logs(),
            suppress(InputError, LookupError),
        ):  # it is refused where guidance is off
            probe(replace(short, negative_prompt=_FILLER))
            short, long = (replace(end, negative_prompt=end.prompt) for end in (short, long))
    return PromptLengths(sample_probes, (short, long))


@contextmanager
def silenced_library_logs() -> Iterator[None]:
    """Silence diffusers and transformers, which would warn of truncating a prompt that is only probed."""
    with ExitStack() as stack:
        for logging in (diffusers.utils.logging, transformers.utils.logging):
            stack.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
        yield
