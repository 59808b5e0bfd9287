from typing import Any

from tbe_ops.backends.dispatch import DEFAULT_SOC, Dispatcher
from tbe_ops.operators.norms.binding import Axis, bind_norm

DISPATCHER = Dispatcher("fused_add_rms_norm", bind_norm)


def add_rms_norm(
    x: Any,
    residual: Any,
    gamma: Any = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
    out: Any = None,
    backend: str = "cpu",
    soc: str = DEFAULT_SOC,
) -> tuple[Any, Any]:
    """`rms_norm` of x + residual, and that sum. The sum is normalised before it is rounded.

    `out` is the place for the first result, or a pair of places.
    """
    return DISPATCHER.call((x, residual, gamma), (axis, epsilon), out, backend, soc)
