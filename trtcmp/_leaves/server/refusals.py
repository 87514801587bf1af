"""What a client is told when its request is refused, or is answered with a caveat.

Messages from the layers below are written for the server's owner, with flags, commands and paths. They go to
the log, and a client gets only the `option` and the `reason` that an error carries beside its message.
"""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from trtcmp._util.errors import InputError

ENGINES_BROKEN = "The engines no longer work, so the server is about to exit. Its log has the cause."

# What each field usually needs, for an error that gives no reason.
_ADVICE = {
    "prompt": "A prompt may have more tokens than the engines take, or a safety checker may refuse it.",
    "negative_prompt": "Some models take no negative_prompt, or take one only with guidance.",
    "size": "Width and height must be divisible by 8, and for some models by 16 or more.",
    "num_inference_steps": "A scheduler may limit the steps, and a variant that skips steps takes one count.",
    "guidance_scale": "Guidance must be on the side of 1 that the engines were built for, if they take any.",
    "strength": "Some models take no strength, and a variant that skips steps takes only one value.",
    "image": "Some models cannot edit, nor can a variant whose skipped steps were fitted to text-to-image.",
    "mask": "Some models take no mask, and some need one.",
    "input_reference": "The model may take only images of some sizes.",
    "num_frames": "Some models take only some lengths.",
    "fps": "Some engines have their frame rate built in.",
    "guidance_scale_2": "Only a model with two denoisers takes guidance_scale_2.",
    "true_cfg_scale": "Some models take no true_cfg_scale.",
    "lora": "An adapter may be too strong for the engines. Lower its lora_scale.",
}
# The request's field for each sampling option or pipeline argument. The others keep their names.
_FIELD_OF_OPTION = {
    "height": "size",
    "width": "size",
    "mask_image": "mask",
    "true_cfg_scale": "guidance_scale",
    "timesteps": "num_inference_steps",
    "sigmas": "num_inference_steps",
}
# The methods in which diffusers checks a call's arguments. Their errors speak of nothing but those.
_ARGUMENT_CHECKS = ("check_inputs", "set_timesteps")


class Refusal(Exception):
    """An HTTP error for the client. `param` is the field at fault, and `code` is one of OpenAI's."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, dict[str, str | None]]:
        """Return the response's body, in the shape of OpenAI's errors."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class Notice:
    """One of the `warnings` in a successful response. `param` is the field that it is about."""

    code: str
    message: str
    param: str | None = None


def explain_rejection(error: Exception, changed: Sequence[str]) -> Refusal:
    """Word the refusal of a request that the pipeline or an engine has rejected with `error`.

    Unless the error names the option at fault, the suspects are the `changed` fields: those in which the
    request differs from the server's defaults, which worked when it warmed up.
    """
    option = (error.option or "") if isinstance(error, InputError) else ""
    named = option if option in changed else _FIELD_OF_OPTION.get(option, option)
    suspects = [named] if named in _ADVICE else changed or ["prompt"]
    reason = _reason(error) or f"{' '.join(_ADVICE[name] for name in suspects)} The server's log has more."
    message = f"The model cannot run with this {' or '.join(suspects)}. {reason}"
    return Refusal(400, message, suspects[0] if len(suspects) == 1 else None)


def _reason(error: Exception) -> str | None:
    """Return the error's cause in words that a client may see, if it has any."""
    if isinstance(error, InputError):
        return error.reason
    functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_about_arguments = isinstance(error, ValueError) and functions[-1] in _ARGUMENT_CHECKS
    return f"diffusers says: {error!s:.300}" if is_about_arguments else None
