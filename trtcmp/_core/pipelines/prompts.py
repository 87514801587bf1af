"""Preparing prompts for a pipeline, and learning how its calls depend on their length."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

import diffusers
import transformers

from trtcmp._config.sampling import Sample
from trtcmp._core.pipelines.calls import first_difference
from trtcmp._core.pipelines.generation import parameters
from trtcmp._core.pipelines.probing import Probe
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError

Probes = dict[str, Probe]

_FILLER = ", 1"  # two or three tokens, whatever the tokenizer
_FILLER_COUNTS = (512, 128, 32)  # the first is more than pipelines keep; some refuse it rather than cut it


def prepare_prompts(pipeline: Pipeline, samples: Sequence[Sample], *, given: bool) -> list[Sample]:
    """The samples without their prompts, for a model that takes none. `given` is false for built-in ones."""
    if "prompt" in parameters(pipeline):
        if given:
            _warn_of_truncation(pipeline, samples)
        return list(samples)
    if given:
        raise InputError(
            f"Prompts would have no effect: {type(pipeline).__name__} takes none. Leave them out."
        )
    return [replace(sample, prompt=None, negative_prompt=None) for sample in samples]


def _warn_of_truncation(pipeline: Pipeline, samples: Sequence[Sample]) -> None:
    tokenizer = getattr(pipeline, "tokenizer", None)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # it may be a processor of text and pictures
    if tokenizer is None:
        return
    limit = tokenizer.model_max_length
    texts = dict.fromkeys(
        text for sample in samples for text in (sample.prompt, sample.negative_prompt) if text
    )
    cut = [text for text in texts if len(tokenizer(text, verbose=False).input_ids) > limit]
    if cut:
        warn(
            f"The tokenizer truncates {len(cut)} of the prompts to {limit} tokens. "
            f"The first is {cut[0][:80]!r}."
        )


@dataclass(frozen=True)
class Lengths:
    # The calls to trace, at the shapes of the sample's own. Where they can be, they are of another prompt,
    # so that the export's check fails if the trace has frozen anything of that prompt's.
    traced: Probes
    # The shortest and the longest prompt, if the shapes depend on it. The graphs serve all between.
    ends: tuple[Sample, ...] = ()


def prompt_lengths(
    pipeline: Pipeline, sample: Sample, own: Probes, probe: Callable[[Sample], Probes]
) -> Lengths:
    """`own` is what `probe` gives for `sample`."""
    if sample.prompt is None:
        return Lengths(own)

    def first_that_runs(prompts: Sequence[str]) -> tuple[Sample, Probes]:
        for prompt in prompts:
            with suppress(InputError, LookupError):  # a sampler of the user's may know only some prompts
                return (other := replace(sample, prompt=prompt)), probe(other)
        return sample, own

    with quiet_libraries():
        short, least = first_that_runs(["", "a"])
        long, most = first_that_runs([sample.prompt + _FILLER * count for count in _FILLER_COUNTS])
    for part in own:
        if changing := first_difference(least[part].call.frozen(), most[part].call.frozen()):
            raise InputError(
                f"{part}'s {changing} depends on the prompt and is not a tensor, so an engine would "
                "serve only one prompt. It must be passed as a tensor."
            )
    if all(least[part].call.shapes() == most[part].call.shapes() == own[part].call.shapes() for part in own):
        return Lengths(least)
    if "negative_prompt" in parameters(pipeline):  # which may have a tensor of its own in the same call
        short, long = (replace(each, negative_prompt=each.prompt) for each in (short, long))
    return Lengths(own, (short, long))


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """They warn of cutting a prompt that the user never gave."""
    with ExitStack() as stack:
        for logging in (diffusers.utils.logging, transformers.utils.logging):
            stack.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
        yield
