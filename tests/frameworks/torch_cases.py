"""Calls of every operator in PyTorch, and the same in its elementary operators."""

import numpy as np
import torch
from torch.nn import functional

HEADS, TABLE = (2, 5, 3, 16), (9, 8)
ROWS = torch.tensor([[4, 4, 0, 8, 1], [2, 4, 7, 7, 3]])
ACTIVATIONS = {
    "silu": lambda x: x * torch.sigmoid(x),
    "sigmoid": lambda x: x * torch.sigmoid(1.702 * x),
    **dict.fromkeys(["gelu", "none"], functional.gelu),
    **dict.fromkeys(["gelu_tanh", "tanh"], lambda x: functional.gelu(x, approximate="tanh")),
}


def tensors(dtype=torch.float32, **shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).to(dtype).requires_grad_() for name, shape in shapes.items()}


def plain_norm(x, gamma=None, beta=None, *, axis=-1, epsilon, centred):
    axes = sorted(a % x.ndim for a in np.atleast_1d(axis).tolist())
    shape = [size if a in axes else 1 for a, size in enumerate(x.shape)]
    x = x - x.mean(axes, keepdim=True) if centred else x
    y = x / (x.square().mean(axes, keepdim=True) + epsilon).sqrt()
    return y * (1 if gamma is None else gamma.reshape(shape)) + (0 if beta is None else beta.reshape(shape))


def plain_rope(x, cos, sin, mode="half", layout="BSND", positions=None, rotary_dim=None):
    def split(tensor):
        return tensor.chunk(2, -1) if mode == "half" else (tensor[..., 0::2], tensor[..., 1::2])

    def factors(table):
        rows = (table[..., : x.shape[1], :] if positions is None else table[positions])[..., None, :]
        return split(rows) if table.shape[-1] == width else (rows, rows)

    x, width = x.transpose(layout.index("N"), 2), rotary_dim or x.shape[-1]
    (a, b), (cos_a, cos_b), (sin_a, sin_b) = split(x[..., :width]), factors(cos), factors(sin)
    rotated = torch.stack((a * cos_a - b * sin_a, b * cos_b + a * sin_b), -2 if mode == "half" else -1)
    return torch.cat((rotated.flatten(-2), x[..., width:]), -1).transpose(layout.index("N"), 2)


def plain(name, **arguments):
    """The operator in PyTorch's elementary ones, as a tuple."""
    if name == "rope":
        return (plain_rope(**arguments),)
    if name.startswith(("gelu", "gated")):
        if name == "gelu_matmul":
            left = ACTIVATIONS[arguments.get("approximate", "tanh")](arguments["x"])
        else:
            left = ACTIVATIONS[arguments.get("activation", "silu")](arguments["gate"]) * arguments["up"]
        if "w" not in arguments:
            return (left,)
        return (
            left @ (arguments["w"].T if arguments.get("transpose_w") else arguments["w"]) + arguments.get("bias", 0),
        )
    total = arguments.pop("x") + arguments.pop("residual", 0)
    arguments.setdefault("epsilon", 1e-5 if "layer" in name else 1e-6)
    y = plain_norm(total, **arguments, centred="layer" in name)
    return (y, total) if name.startswith("add_") else (y,)


X = (2, 5, 16)
USUAL = [
    ("layer_norm", {"x": X, "gamma": (16,), "beta": (16,)}, {}),
    ("rms_norm", {"x": X, "gamma": (16,)}, {}),
    ("add_layer_norm", {"x": X, "residual": X, "gamma": (16,), "beta": (16,)}, {}),
    ("add_rms_norm", {"x": X, "residual": X, "gamma": (16,)}, {}),
    ("gelu_matmul", {"x": X, "w": (16, 7), "bias": (7,)}, {}),
    ("rope", {"x": HEADS, "cos": TABLE, "sin": TABLE}, {}),
    ("gated_activation", {"gate": X, "up": X}, {}),
    ("gated_matmul", {"gate": X, "up": X, "w": (16, 7), "bias": (7,)}, {}),
]
ONE_OF_A_KIND = [USUAL[place] for place in (2, 4, 5, 7)]
UNUSUAL = [
    ("gated_activation", {"gate": (), "up": ()}, {"activation": "gelu_tanh"}),
    ("gated_matmul", {"gate": (16,), "up": (16,), "w": (7, 16)}, {"activation": "gelu", "transpose_w": True}),
    ("gelu_matmul", {"x": X, "w": (16, 7)}, {"approximate": "sigmoid"}),
    ("layer_norm", {"x": X, "beta": (5,)}, {"axis": 1, "epsilon": 0.5}),
    ("layer_norm", {"x": (16,)}, {}),
    ("rms_norm", {"x": X}, {"axis": (-1, -2), "epsilon": 0.5}),
    ("rms_norm", {"x": (16,), "gamma": (16,)}, {}),
    ("add_layer_norm", {"x": X, "residual": X, "gamma": (2, 16), "beta": (2, 16)}, {"axis": (2, 0)}),
    ("add_rms_norm", {"x": X, "residual": X, "gamma": (5,)}, {"axis": -2}),
    ("gelu_matmul", {"x": (16,), "w": (7, 16)}, {"approximate": "none", "transpose_w": True}),
    ("rope", {"x": HEADS, "cos": TABLE, "sin": TABLE}, {"positions": ROWS, "rotary_dim": 8, "mode": "interleaved"}),
    ("rope", {"x": (2, 3, 5, 16), "cos": TABLE, "sin": TABLE}, {"positions": ROWS[0].int(), "layout": "BNSD"}),
    ("rope", {"x": HEADS, "cos": (1, 5, 16), "sin": (1, 5, 16)}, {}),
    ("rope", {"x": HEADS, "cos": (2, 5, 4), "sin": (2, 5, 4)}, {"rotary_dim": 8, "mode": "interleaved"}),
]
