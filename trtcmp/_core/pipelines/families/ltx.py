"""LTX-Video."""

from collections.abc import Callable

from trtcmp._core.pipelines.family import Arguments, Family


def _without_frame_count(arguments: Arguments) -> Arguments:
    """Leave out the number of frames, which a graph would freeze. The number of tokens gives it too."""
    return {name: value for name, value in arguments.items() if name != "num_frames"}


def _with_frame_count(method: Callable[..., object], arguments: Arguments) -> object:
    if not (arguments.get("height") and arguments.get("width")):  # the call has each token's coordinates
        return method(**arguments)
    frames = arguments["hidden_states"].shape[1] // (arguments["height"] * arguments["width"])
    return method(**arguments, num_frames=frames)


FAMILY = Family(
    denoisers=("LTXVideoTransformer3DModel",),
    skip_list=lambda denoiser: ["proj_in", "caption_projection", "proj_out"],
    dtype="bfloat16",
    denoiser_arguments=_without_frame_count,
    eager_call=_with_frame_count,
)
