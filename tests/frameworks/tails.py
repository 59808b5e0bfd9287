"""Holding a framework's gradients of the activations to their relative accuracy, far from zero."""

import numpy as np

from tbe_ops.operators.products.reference import activate

# How far left the activation and its slope are normal numbers in float32.
ENDS = {"silu": 80, "gelu": 12, "gelu_tanh": 9, "gelu_sigmoid": 48}


def arrays_of(arguments):
    return {key: value for key, value in arguments.items() if isinstance(value, np.ndarray)}


def assert_gradients_in_the_tails(gradients):
    """`gradients(name, arguments)` gives those of the result's sum, by input."""
    for activation, end in ENDS.items():
        far = np.geomspace(200, 1e37, 8)
        x = np.concatenate([np.linspace(-end, -2, 40), np.linspace(2, 120, 40), far, -far]).astype("float32")[:, None]
        wide, step = x.astype("float64"), 1e-6 * np.abs(x.astype("float64"))
        slope = (activate(wide + step, activation) - activate(wide - step, activation)) / (2 * step)
        w, gated = np.ones((1, 1), "float32"), {"gate": x, "up": np.full_like(x, 0.5)}
        if activation == "gelu_sigmoid":
            calls, expected = {"gelu_matmul": {"x": x, "w": w, "approximate": "sigmoid"}}, {"x": slope}
        else:
            options = {"activation": activation}
            calls = {"gated_activation": gated | options, "gated_matmul": gated | {"w": w} | options}
            expected = {"gate": 0.5 * slope, "up": activate(x, activation)}
        for name, arguments in calls.items():
            found = gradients(name, arguments)
            for key, wanted in expected.items():
                np.testing.assert_allclose(found[key], wanted, 2**-13, 1e-37, err_msg=f"{name} {activation} {key}")
