"""Works out the sizes of a ranged plan's tensors at the bundle's own shapes.

TensorRT-RTX lists a dynamic dimension as -1, and gives its own names to the tensors between kernels. It does
say which ONNX nodes each kernel came from, so a tensor is matched with the values that those nodes read and
write. The match is by shape, and where several values fit it can take the wrong one.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]


class ListedTensor(NamedTuple):
    """A kernel's input or output. Another kernel may list the same name with another shape."""

    name: str
    shape: Shape  # with -1 for each dynamic dimension

    @property
    def fixed_values(self) -> int:
        return prod(size for size in self.shape if size >= 0)


class NodeValue(NamedTuple):
    """A dynamic value that an ONNX node reads or writes."""

    shape: Shape  # at the bundle's own shapes
    fixed_values: int  # the product of its dimensions that are not dynamic


class ListedKernel(NamedTuple):
    """A kernel's dynamic tensors, and the dynamic values of its ONNX nodes."""

    tensors: Sequence[ListedTensor]
    node_values: set[NodeValue]


def count_values(kernels: Sequence[ListedKernel], inputs: Mapping[str, Shape]) -> dict[ListedTensor, int]:
    """Return how many values each tensor holds. `inputs` are the shapes of the plan's own inputs."""
    # By name and fixed size, what each kernel that touches the tensor takes its size to be.
    opinions = defaultdict(list)
    for kernel in kernels:
        for tensor in kernel.tensors:
            # A value with the same fixed part is the most likely, unless the tensor is a matrix of any rows.
            exact = {value.shape for value in kernel.node_values if value.fixed_values == tensor.fixed_values}
            exact = exact if len(tensor.shape) > 2 else set()
            shapes = {inputs[tensor.name]} if tensor.name in inputs else {v.shape for v in kernel.node_values}
            if fitting := (shapes & exact) or {shape for shape in shapes if _fits(tensor, shape)}:
                opinions[tensor.name, tensor.fixed_values].append((tensor, fitting))

    by_view = {view: _most_likely(views) for view, views in opinions.items()}
    by_name = {name: count for (name, _), count in by_view.items()}
    counts: dict[ListedTensor, int] = {}
    for kernel in kernels:
        unmatched = []
        for tensor in kernel.tensors:
            if count := by_view.get((tensor.name, tensor.fixed_values)):
                counts[tensor] = count
            elif tensor not in counts:
                unmatched.append(tensor)
        # A tensor that is in no node, such as the result of stacked products, has the rows of its neighbours.
        rows = max((counts[t] // max(t.fixed_values, 1) for t in kernel.tensors if t in counts), default=0)
        for tensor in unmatched:
            counts[tensor] = rows * tensor.fixed_values or by_name.get(tensor.name, tensor.fixed_values)
    return counts


def _fits(tensor: ListedTensor, shape: Shape) -> bool:
    """Tell whether the tensor could be a value of this shape, with its axes reordered, merged or split."""
    reordered = Counter(size for size in tensor.shape if size > 1) <= Counter(shape)
    return reordered or any(prod(shape[axis:]) == tensor.fixed_values for axis in range(len(shape)))


def _most_likely(opinions: Sequence[tuple[ListedTensor, set[Shape]]]) -> int:
    """Choose the size that the most kernels allow, then one with the listed axes, and then the largest."""
    votes = Counter(count for _, shapes in opinions for count in set(map(prod, shapes)))
    same_axes = {
        prod(shape)
        for tensor, shapes in opinions
        for shape in shapes
        if len(shape) == len(tensor.shape) and (Counter(tensor.shape) - Counter(shape)).keys() == {-1}
    }
    return max(votes, key=lambda count: (votes[count], count in same_axes, count))
