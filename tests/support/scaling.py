"""The smallest bundle, and what two runs of it must have in common."""

from miniatures import unets

SMALLEST = {"precision": "int8", "recipe": "max", "num_inference_steps": 1, "batch_range": "1:2"}


def smallest(built):
    return built(unets.ddpm, **SMALLEST)


def images(run):
    return {path.relative_to(run).as_posix(): path.read_bytes() for path in run.glob("[!.]*/*.png")}
