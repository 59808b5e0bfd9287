from typing import Any

from tbe_ops.backends.dispatch import DEFAULT_SOC, Dispatcher
from tbe_ops.operators.norms.binding import Axis, bind_norm

DISPATCHER = Dispatcher("fused_rms_norm", bind_norm)


def rms_norm(
    x: Any,
    gamma: Any = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
    out: Any = None,
    backend: str = "cpu",
    soc: str = DEFAULT_SOC,
) -> Any:
    """x / sqrt(mean(x²) + epsilon) · gamma, with float32 statistics.

    `axis` and gamma are as in `layer_norm`.
    """
    return DISPATCHER.call((x, gamma), (axis, epsilon), out, backend, soc)[0]
