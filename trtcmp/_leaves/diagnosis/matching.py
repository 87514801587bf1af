"""Which components of two variants a diagnosis can compare. This module imports no torch."""

from trtcmp._runtime.config import RunConfig
from trtcmp._util.errors import InputError


def is_denoiser(variant: RunConfig, component: str) -> bool:
    return variant.bundle.manifest.recorded[component].role == "denoiser"


def diffed_components(reference: RunConfig, candidate: RunConfig) -> list[str]:
    """List the denoisers, and any other component that differs. Refuse a pair with no layer in common."""
    expected, actual = reference.variant.components, candidate.variant.components
    for variant in (reference, candidate):
        _check_traced(variant)
    comparable = [
        name
        for name in expected
        if name in actual
        and _tensor_names(reference, name) == _tensor_names(candidate, name)
        and _layers(reference, name) & _layers(candidate, name)
    ]
    if not any(is_denoiser(reference, name) for name in comparable):
        raise InputError(
            f"--layers matched no layer of {candidate.bundle.root}:{candidate.name} with one of "
            f"{reference.bundle.root}:{reference.name}: their denoisers differ in inputs, layer names or "
            "sizes. Compare two builds of one architecture, or leave --layers out."
        )
    names = [n for n in comparable if is_denoiser(reference, n) or expected[n].key != actual[n].key]
    for variant in (reference, candidate):
        if variant.bundle.manifest.packed.slim:
            raise InputError(
                f"--layers needs the ONNX graphs, and {variant.bundle.root} was packed without them. "
                "Give the bundle that it was packed from."
            )
        for name in names:  # on TensorRT, nothing else has checked these files
            variant.bundle.file((graph := variant.variant.components[name].with_all_weights).onnx)
            variant.bundle.file(graph.data)
    return names


def _check_traced(variant: RunConfig) -> None:
    """Refuse another tool's file if its layers cannot be told apart."""
    for graph in variant.variant.graphs:
        if graph.foreign and not graph.foreign.traced_share:
            unnamed = "the names of its nodes and weights do not say which modules they came from"
            cause = unnamed if graph.has_graph else "it is a finished plan, with no graph"
            raise InputError(
                f"--layers cannot find the layers of {variant.name}: {cause}. Leave --layers out, or "
                "give the graph as PyTorch exported it."
            )


def _tensor_names(variant: RunConfig, component: str) -> list[set[str]]:
    signature = variant.variant.components[component].signature
    return [{spec.name for spec in specs} for specs in (signature.arguments, signature.outputs)]


def _layers(variant: RunConfig, component: str) -> set[tuple[str, tuple[int, ...]]]:
    layers = variant.bundle.manifest.recorded[component].layers
    return {(name, layer.weight_shape) for name, layer in layers.items()}
