"""Random DSL graphs against NumPy.

The data are small whole numbers, with a NaN or an infinity here and there, and operands are kept small. Every sum is
then exact in float32 in any order, so results must be equal.
"""

import functools
import math
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
from graph_runner import CompiledGraph, tracing

LENGTHS = [0, 1, 1, 2, 3, 7, 16, 17, 32, 33, 70, 130, 300, 1100, 4200]
MAX_ELEMENTS = 150_000
SMALL = 100  # times MAX_ELEMENTS, below 2^24
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
BINARY = {"vadd": np.add, "vsub": np.subtract, "vmul": np.multiply, "vmax": np.maximum, "vmin": np.minimum}


@dataclass(eq=False)
class Twin:
    """A tensor, and how NumPy computes it from the inputs' arrays."""

    tensor: object
    dims: tuple  # numbers, and names of run-time sizes
    compute: Callable
    bound: float


class RandomGraph:
    def __init__(self, seed, dsl, tvm):
        self.random, self.dsl, self.tvm = random.Random(seed), dsl, tvm
        pick = self.random.choice
        self.grid = tuple(
            pick([name, name, name, "a", 1, 16, pick([0, 3, 5, 20, 40])]) for name in "abc"[: pick([1, 2, 2, 2, 3, 3])]
        )
        self.sizes = {name: tvm.var(name, "int64") for name in self.grid if isinstance(name, str)}
        self.inputs, self.made = [], []
        rank = len(self.grid)
        some = self.random.sample(range(rank), self.random.randint(1, rank))
        last, leading = [rank - 1], list(range(rank - 1)) or [0]
        self.axes = pick([[], [last], [some], [some], [last, leading], [last, leading], [some, last]])
        steps = [self.binary] * 3 + [self.unary, self.choose, self.through_integers, self.mask]
        steps += [self.reduce] * 5 * bool(self.axes) + [self.rearrange] * (self.random.random() < 0.25)
        self.made.append(self.input(self.grid))
        for _ in range(self.random.randint(1, 7)):
            self.made.append(pick(steps)())
        chosen = [self.made[-1], *self.random.choices(self.made + self.inputs[:1], k=pick([0, 1, 2]))]
        self.outputs = [self.finish(twin) for twin in chosen]

    def shape(self, dims):
        return [self.sizes.get(size, size) for size in dims]

    def twin(self, tensor, dims, function, operands, bound=SMALL):
        @functools.cache
        def compute(run):
            result = function(*(operand.compute(run) for operand in operands))
            return np.asarray(result).astype(tensor.dtype).reshape(run.shape(dims))

        return Twin(tensor, tuple(dims), compute, bound)

    def input(self, dims):
        dtype = self.random.choice(["float32", "float32", "float16", "bfloat16", "int32", "int8"])
        place = len(self.inputs)
        self.inputs.append(Twin(self.tvm.placeholder(self.shape(dims), dtype), dims, lambda run: run.arrays[place], 3))
        return self.cast(self.inputs[-1], "float32")

    def cast(self, x, dtype):
        return self.twin(self.dsl.cast_to(x.tensor, dtype), x.dims, lambda a: a, [x], x.bound)

    def operand(self, dims=None):
        """A small float32 tensor, of `dims` if given."""
        fitting = [x for x in self.made if dims is None or stretches(x.dims, dims)]
        if dims and (not fitting or self.random.random() < 0.3):
            own = [self.random.choice([size, size, 1]) for size in dims]
            x = self.input(tuple(own[self.random.choice([0, 0, len(own) - 1]) :]))
        else:
            x = self.random.choice(fitting[-3:])
        if x.bound > SMALL:  # a remainder, unlike a limit, still shows an error
            sixteens = self.dsl.floor(self.dsl.vmuls(x.tensor, 1 / 16), "float32")
            rest = self.dsl.vsub(x.tensor, self.dsl.vmuls(sixteens, 16.0))
            x = self.twin(rest, x.dims, lambda a: a - 16 * np.floor(a / 16), [x], 16)
        if dims is None or x.dims == dims:
            return x
        tensor = self.dsl.broadcast(x.tensor, self.shape(dims))
        if len(tensor.shape) < len(dims):  # the DSL adds no node for leading axes of length 1
            tensor = self.tvm.compute(self.shape(dims), lambda *i: x.tensor(*i[-len(x.dims) :]))
        return Twin(tensor, dims, lambda run: np.broadcast_to(x.compute(run), run.shape(dims)), x.bound)

    def operands(self, count):
        dims = self.random.choice([self.grid, self.grid, self.made[-1].dims])
        return [self.operand(dims) for _ in range(count)]

    def binary(self):
        (x, y), name = self.operands(2), self.random.choice(list(BINARY))
        bound = x.bound * y.bound if name == "vmul" else x.bound + y.bound
        return self.twin(getattr(self.dsl, name)(x.tensor, y.tensor), x.dims, BINARY[name], [x, y], bound)

    def unary(self):
        x, dsl = self.operand(), self.dsl
        call, function = self.random.choice(
            [
                (dsl.vabs, np.abs),
                (lambda t: dsl.cast_to(dsl.vrelu(dsl.cast_to(t, "float16")), "float32"), lambda a: np.maximum(a, 0)),
                (lambda t: dsl.vmins(t, 2.0), lambda a: np.minimum(a, 2)),
                (lambda t: dsl.vadds(t, -1.0), lambda a: a - 1),
                (lambda t: dsl.ceil(dsl.vmuls(t, 0.25), "float32"), lambda a: np.ceil(a / 4)),
                (lambda t: dsl.round(dsl.vmuls(t, 0.5), "float32"), lambda a: np.rint(a / 2)),
            ]
        )
        return self.twin(call(x.tensor), x.dims, function, [x], x.bound + 1)

    def choose(self):
        x, y, z = operands = self.operands(3)
        name = self.random.choice(COMPARISONS)
        tensor = self.dsl.vsel(self.dsl.vcmp(x.tensor, y.tensor, name), z.tensor, x.tensor)
        return self.twin(tensor, x.dims, lambda a, b, c: np.where(getattr(operator, name)(a, b), c, a), operands)

    def integers(self, x):
        finite = self.dsl.vcmpsel(self.dsl.vabs(x.tensor), 2.0**24, "lt", x.tensor, 0.0)
        return self.twin(self.dsl.floor(finite), x.dims, lambda a: np.where(np.abs(a) < 2**24, a, 0), [x], x.bound)

    def through_integers(self):
        (x, y), name = map(self.integers, self.operands(2)), self.random.choice(list(BINARY))
        tensor = getattr(self.dsl, name)(x.tensor, y.tensor)
        return self.cast(self.twin(tensor, x.dims, BINARY[name], [x, y], SMALL**2), "float32")

    def mask(self):
        x = self.operand()
        axis = self.random.randrange(len(x.dims))
        tensor = self.dsl.set_value(x.tensor, lambda *i: (i[axis] - 4) % 3 > 1, self.tvm.const(1, "float32"))
        return self.twin(tensor, x.dims, lambda a: np.where((np.indices(a.shape)[axis] - 4) % 3 > 1, 1, a), [x])

    def reduce(self):
        x, axes = self.operand(self.grid), self.random.choice(self.axes)
        name, keepdims = self.random.choice(["sum", "sum", "tuple", "max", "min"]), self.random.random() < 0.7
        dims = [1 if axis in axes else size for axis, size in enumerate(x.dims) if keepdims or axis not in axes] or [1]
        if name == "tuple":
            name, tensor = "sum", self.dsl.tuple_sum([self.operand(self.grid).tensor, x.tensor], axes, keepdims)[1]
        else:
            tensor = getattr(self.dsl, f"reduce_{name}")(x.tensor, axes, keepdims)
        initial = {"sum": 0, "max": -np.inf, "min": np.inf}[name]
        function = functools.partial(getattr(np, name), axis=tuple(axes), initial=initial)
        return self.twin(tensor, dims, function, [x], x.bound * (MAX_ELEMENTS if name == "sum" else 1))

    def rearrange(self):
        """What only a hand-written compute can say."""
        x, tvm = self.operand(), self.tvm
        axis, shape = self.random.randrange(len(x.dims)), self.shape(x.dims)

        def at(indices, index):
            return x.tensor(*indices[:axis], index, *indices[axis + 1 :])

        kind = self.random.choice(["flip", "roll", "transpose"])
        if kind == "flip":
            tensor = tvm.compute(shape, lambda *i: at(i, shape[axis] - 1 - i[axis]))
            return self.twin(tensor, x.dims, lambda a: np.flip(a, axis), [x])
        if kind == "roll" and shape[axis] != 0:
            tensor = tvm.compute(shape, lambda *i: at(i, (i[axis] - 2) % shape[axis]))
            return self.twin(tensor, x.dims, lambda a: np.roll(a, 2, axis), [x])
        return self.twin(tvm.compute(shape[::-1], lambda *i: x.tensor(*i[::-1])), x.dims[::-1], np.transpose, [x])

    def finish(self, x):
        kind = self.random.choice(["same"] * 4 + ["float16", "bfloat16", "int32", "bool"])
        if kind == "same" or x.tensor.dtype != "float32":
            return x
        if kind == "bool":
            return self.twin(self.dsl.vcmp(x.tensor, 1.0, "ne"), x.dims, lambda a: a != 1, [x])
        return self.integers(x) if kind == "int32" else self.cast(x, kind)


def stretches(dims, target):
    return len(dims) <= len(target) and all(a in (1, b) for a, b in zip(dims[::-1], target[::-1], strict=False))


class RandomCall:
    def __init__(self, graph):
        self.sizes = {name: graph.random.choice(LENGTHS) for name in graph.sizes}
        while math.prod(max(size, 1) for size in self.shape(graph.grid)) > MAX_ELEMENTS:
            self.sizes[max(self.sizes, key=self.sizes.get)] //= 3
        generator = np.random.default_rng(graph.random.getrandbits(32))
        self.arrays = [generator.integers(-3, 4, self.shape(x.dims)).astype(x.tensor.dtype) for x in graph.inputs]
        for array in self.arrays:
            if array.size and "float" in array.dtype.name and generator.random() < 0.25:
                array.flat[generator.integers(array.size)] = generator.choice([np.nan, np.inf, -np.inf])

    def shape(self, dims):
        return tuple(self.sizes.get(size, size) for size in dims)


def check_graph(seed):
    with tracing() as (dsl, tvm):
        graph = RandomGraph(seed, dsl, tvm)
    kernel = CompiledGraph([x.tensor for x in graph.inputs], [x.tensor for x in graph.outputs], graph.sizes.values())
    for _ in range(10):
        call = RandomCall(graph)
        with np.errstate(all="ignore"):
            expected = [x.compute(call) for x in graph.outputs]
        results = kernel(call.arrays, [array.shape for array in expected], call.sizes.values())
        for result, wanted in zip(results, expected, strict=True):
            where = f"seed {seed}, {kernel.schedule}, {graph.grid} = {call.shape(graph.grid)}"
            np.testing.assert_array_equal(result.astype("float64"), wanted.astype("float64"), where)
    return kernel.schedule


def test_random_graphs_match_numpy():
    schedules = set(map(check_graph, range(70)))
    assert schedules >= {"ElementwiseSchedule", "NormSchedule", "AcrossRowsSchedule", "PlainSchedule"}


@pytest.mark.slow
@pytest.mark.parametrize("first", range(70, 770, 100))
def test_many_more_random_graphs_match_numpy(first):
    for seed in range(first, first + 100):
        check_graph(seed)
