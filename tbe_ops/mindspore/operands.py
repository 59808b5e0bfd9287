"""How a cell brings its tensors to what the operators take. Mixed precision leaves them in several dtypes."""

import mindspore as ms
from mindspore import Tensor, ops


def suited(weight: Tensor | None, x: Tensor) -> Tensor | None:
    """The kernels take gamma, beta and bias in x's dtype or float32."""
    return weight if weight is None or weight.dtype == x.dtype else ops.cast(weight, ms.float32)


def in_dtype(tensor: Tensor, dtype: ms.Type) -> Tensor:
    return tensor if tensor.dtype == dtype else ops.cast(tensor, dtype)


def promoted(x: Tensor, other: Tensor) -> Tensor:
    """x in the dtype of x + other."""
    return x if x.dtype == other.dtype else ops.cast(x, ms.float32)


@ops.constexpr
def axes_from(first: int, rank: int) -> tuple[int, ...]:
    return tuple(range(first - rank if first >= 0 else first, 0))
