from typing import Any

from tbe_ops.backends.dispatch import DEFAULT_SOC, Dispatcher
from tbe_ops.operators.norms.binding import Axis, bind_norm

DISPATCHER = Dispatcher("fused_layer_norm", bind_norm)


def layer_norm(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-5,
    out: Any = None,
    backend: str = "cpu",
    soc: str = DEFAULT_SOC,
) -> Any:
    """(x − mean) / sqrt(variance + epsilon) · gamma + beta, with float32 statistics.

    `axis` names the logical axes to normalise, whatever x's format. gamma and beta have the shape of those axes, in the
    order in which x has them.
    """
    return DISPATCHER.call((x, gamma, beta), (axis, epsilon), out, backend, soc)[0]
