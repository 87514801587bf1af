"""Which components of two variants a diagnosis can hold against each other."""

import math

from trtcmp._runtime.config import RunConfig
from trtcmp._util.errors import InputError

_DEFAULT_BUDGET_BYTES = 2 << 30


def shared_components(reference: RunConfig, candidate: RunConfig) -> list[str]:
    """Those that take the same calls on both sides."""

    def names(side: RunConfig, part: str) -> list[set[str]]:
        signature = side.variant.components[part].signature
        return [{spec.name for spec in specs} for specs in (signature.inputs, signature.outputs)]

    def layers(side: RunConfig, part: str) -> set[tuple[str, tuple[int, ...]]]:
        return {(name, one.weight_shape) for name, one in side.bundle.manifest.recorded[part].layers.items()}

    return [
        part
        for part in reference.variant.components
        if part in candidate.variant.components
        and names(reference, part) == names(candidate, part)
        and layers(reference, part) & layers(candidate, part)
    ]


def is_denoiser(side: RunConfig, part: str) -> bool:
    return side.bundle.manifest.recorded[part].role == "denoiser"


def diffed_components(reference: RunConfig, candidate: RunConfig) -> list[str]:
    """The denoisers, and any other component that differs. Refuses a pair with no layer in common."""
    ours, theirs = reference.variant.components, candidate.variant.components
    shared = shared_components(reference, candidate)
    if not any(is_denoiser(reference, part) for part in shared):
        raise InputError(
            f"--layers matched no layer of {candidate.bundle.root}:{candidate.name} with one of "
            f"{reference.bundle.root}:{reference.name}: their denoisers differ in inputs, layer names or "
            "sizes. Compare two builds of one architecture, or leave --layers out."
        )
    parts = [part for part in shared if is_denoiser(reference, part) or ours[part].key != theirs[part].key]
    for side in (reference, candidate):
        if side.bundle.manifest.packed.slim:
            raise InputError(
                f"--layers needs the ONNX graphs, and {side.bundle.root} was packed without them. "
                "Give the bundle that it was packed from."
            )
        for part in parts:  # on TensorRT, nothing else has checked them
            side.bundle.file(side.variant.components[part].onnx)
            side.bundle.file(side.variant.components[part].data)
    return parts


def budget_bytes(budget_gib: float | None, layers: bool) -> int:
    if budget_gib is None:
        return _DEFAULT_BUDGET_BYTES
    if not layers:
        raise InputError("--layers-budget would have no effect without --layers.")
    if not 0 < budget_gib < math.inf:
        raise InputError(f"--layers-budget is {budget_gib}, but must be a positive number of GiB.")
    return math.ceil(budget_gib * 2**30)
