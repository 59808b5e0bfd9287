"""What identifies a compiled kernel."""

from dataclasses import dataclass

Dimension = int | str  # a name stands for a size that is given at run time


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    shape: tuple[Dimension, ...]  # as stored
    format: str = "ND"
    ori_shape: tuple[Dimension, ...] | None = None  # the logical shape, where it differs
    ori_format: str = "ND"


@dataclass(frozen=True)
class KernelSpec:
    stem: str
    op_type: str
    inputs: tuple[TensorSpec | None, ...]
    outputs: tuple[TensorSpec, ...]
    # In their declared order. The type `float` in place of a value stands for a number given at run time.
    attributes: tuple[object, ...]

    @property
    def size_names(self) -> tuple[str, ...]:
        """The run-time sizes, in the order in which the kernel takes them."""
        tensors = (tensor for tensor in self.inputs + self.outputs if tensor)
        return tuple(dict.fromkeys(size for tensor in tensors for size in tensor.shape if isinstance(size, str)))
