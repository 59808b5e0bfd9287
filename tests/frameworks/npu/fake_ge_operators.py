"""Those of CANN's own operators that torchair writes for the tested models, on the CPU. `a` has a node's attributes."""

import torch
from torchair.ge._ge_graph import ge_type_to_torch_type


def _product(x, y, bias=None):
    result = x.float() @ y.float()
    return (result if bias is None else result + bias).to(x.dtype)


def _linear(a, x, y, bias=None, offset=None):
    return _product(x.mT if a.transpose_x1 else x, y.mT if a.transpose_x2 else y, bias)


def _slice(a, x, starts, ends, axes, steps):
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(*map(_integers, (axes, starts, ends, steps)), strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def _index(a, x, *indices):
    given = iter(indices)
    return x[tuple(next(given) if is_indexed else slice(None) for is_indexed in a.indices_mask)]


def _unsqueeze(a, x):
    (axis,) = a.axes
    return x.unsqueeze(axis)


def _integers(tensor):
    return tensor.reshape(-1).tolist()


def _plain(function):
    return lambda a, *inputs: function(*inputs)


OPERATORS = {
    "Add": _plain(torch.add),
    "BatchMatMul": lambda a, x, y: _product(x.mT if a.adj_x1 else x, y.mT if a.adj_x2 else y),
    "BroadcastTo": lambda a, x, shape: x.expand(_integers(shape)),
    "Cast": lambda a, x: x.to(ge_type_to_torch_type(a.dst_type)),
    "ConcatV2": lambda a, *given: torch.cat(given[:-1], int(given[-1])),
    "Cos": _plain(torch.cos),
    "Cumsum": lambda a, x, axis: x.cumsum(int(axis)),
    "Equal": _plain(torch.eq),
    "Fill": lambda a, shape, value: value.expand(_integers(shape)),
    "Gather": lambda a, x, places: x[places.long()],
    "GatherElements": lambda a, x, places: x.gather(a.dim, places),
    "GatherV2": lambda a, x, places, axis: x[(slice(None),) * (int(axis) % x.ndim) + (places.long(),)],
    "Gelu": _plain(torch.nn.functional.gelu),
    "Identity": lambda a, x: x,
    "IndexByTensor": _index,
    "LessEqual": _plain(torch.le),
    "LogicalAnd": _plain(torch.logical_and),
    "MatMul": _linear,
    "MatMulV2": _linear,
    "Mul": _plain(torch.mul),
    "Muls": lambda a, x: x * a.value,
    "Neg": _plain(torch.neg),
    "NotEqual": _plain(torch.ne),
    "Pack": lambda a, *parts: torch.stack(parts, a.axis),
    "Range": lambda a, *bounds: torch.arange(*(each.item() for each in bounds), dtype=bounds[0].dtype),
    "ReduceSum": lambda a, x, axes: x.sum(_integers(axes), keepdim=a.keep_dims),
    "Reshape": lambda a, x, shape: x.reshape(_integers(shape)),
    "ReverseV2": lambda a, x, axes: x.flip(_integers(axes)),
    "SelectV2": _plain(torch.where),
    "Shape": lambda a, x: torch.tensor(x.shape),
    "Sin": _plain(torch.sin),
    "SoftmaxV2": lambda a, x: x.softmax(*a.axes),
    "StridedSliceV2": _slice,
    "Sub": _plain(torch.sub),
    "Tanh": _plain(torch.tanh),
    "Transpose": lambda a, x, order: x.permute(_integers(order)),
    "Unsqueeze": _unsqueeze,
}
