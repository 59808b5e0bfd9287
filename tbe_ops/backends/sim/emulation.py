"""`tbe_ops.emulate`: the stand-in for CANN, and running the kernels that were built on it."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tbe_ops.core.arrays import as_array
from tbe_ops.core.chips import Chip
from tbe_ops.core.errors import ArgumentError
from tbe_ops.emulator.emulation import Emulation, entered
from tbe_ops.emulator.tbe.kernel import DslKernel, Shape


class RunnableEmulation(Emulation):
    def run(
        self,
        kernel_name: str,
        *inputs: Any,
        output_shapes: Sequence[Sequence[int]] | None = None,
        flowtable: Sequence[Any] | np.ndarray | None = None,
        in_place: bool = False,
    ) -> list[np.ndarray]:
        """Run a kernel that was built in this block: a DSL kernel on the CPU, a TIK kernel on the simulated AI Core.

        `inputs` are NumPy arrays in the kernel's order, or numbers for TIK's InputScalars. A TIK kernel whose tensors
        have only nominal sizes needs `output_shapes`, and one that was built with a flowtable needs its values.
        With `in_place`, a TIK kernel's first output is its first input, as in a scatter. Your array is not changed.
        """
        if kernel_name not in self.kernels:
            raise ArgumentError(
                f"no kernel is named {kernel_name!r}; built so far: {', '.join(self.kernels) or 'none'}"
            )
        kernel = self.kernels[kernel_name]
        inputs = tuple(
            as_array(value, f"input {place}") if isinstance(value, np.ndarray) else value
            for place, value in enumerate(inputs)
        )
        if not isinstance(kernel, DslKernel):
            return _run_tik(kernel, inputs, output_shapes, flowtable, in_place)
        if in_place:
            raise ArgumentError(f"kernel {kernel_name} is a DSL kernel, which cannot run in place")
        if flowtable is not None:
            raise ArgumentError(f"kernel {kernel_name} is a DSL kernel, which takes no flowtable")
        return _run_dsl(kernel, inputs, output_shapes)


def emulate(soc: str | Chip = "Ascend910B1") -> AbstractContextManager[RunnableEmulation]:
    """Inside the block, `import tbe` and `import te` give the stand-in for CANN on the chip `soc`.

    The block's object has the `chip`, the `kernels` built so far by name, and `run`. Blocks may nest, and each thread
    has its own. Afterwards `sys.modules` has whichever `tbe` and `te` it had before.
    """
    return entered(RunnableEmulation, soc)


def _checked_shapes(name: str, shapes: Any, count: int) -> list[Shape]:
    def is_shape(shape: Any) -> bool:
        return isinstance(shape, list | tuple) and all(isinstance(dim, int | np.integer) and dim >= 0 for dim in shape)

    if not isinstance(shapes, list | tuple) or len(shapes) != count or not all(map(is_shape, shapes)):
        raise ArgumentError(f"output_shapes must list a shape for each of kernel {name}'s {count} outputs: {shapes!r}")
    return [tuple(shape) for shape in shapes]


def _run_dsl(kernel: DslKernel, inputs: Sequence[Any], output_shapes: Any) -> list[np.ndarray]:
    from tbe_ops.backends.sim.arguments import match  # these import TVM
    from tbe_ops.backends.sim.graphs import run_graph

    matched = match(kernel, inputs)
    shapes = matched.output_shapes
    wanted = shapes if output_shapes is None else _checked_shapes(kernel.name, output_shapes, len(shapes))
    if list(map(math.prod, wanted)) != list(map(math.prod, shapes)):
        raise ArgumentError(f"kernel {kernel.name} gives the shapes {list(shapes)}, not {wanted}")
    results = [np.empty(shape, str(out.dtype)) for shape, out in zip(wanted, matched.variant.outputs, strict=True)]
    run_graph(matched, results)
    return results


def _run_tik(
    program: Any, inputs: Sequence[Any], output_shapes: Any, flowtable: Any, in_place: bool
) -> list[np.ndarray]:
    from tbe_ops.backends.sim.arguments import is_regrouping
    from tbe_ops.emulator.aicore import simulate

    if output_shapes is None:
        output_shapes = [buffer.shape for buffer in program.outputs]
        if nominal := [buffer.name for buffer in program.outputs if _is_nominal(buffer.shape)]:
            raise ArgumentError(f"kernel {program.name} does not tell the size of {nominal[0]}; give output_shapes")
    shapes = _checked_shapes(program.name, output_shapes, len(program.outputs))
    for argument, value in zip(program.inputs, inputs, strict=False):  # `simulate` checks their number and dtypes
        declared = getattr(argument, "shape", None)
        if declared and isinstance(value, np.ndarray) and not _is_nominal(declared):
            # A kernel with a flowtable, or with scalar inputs, may declare the most that it takes.
            is_fixed = not program.flowtable and all(hasattr(other, "shape") for other in program.inputs)
            if not (is_regrouping(value.shape, declared) if is_fixed else value.size <= math.prod(declared)):
                raise ArgumentError(
                    f"kernel {program.name} takes {argument.name} with the shape {declared}, got {value.shape}"
                )
    results = [np.empty(shape, buffer.dtype) for shape, buffer in zip(shapes, program.outputs, strict=True)]
    if in_place:
        if not (inputs and results and np.size(inputs[0]) == results[0].size):
            raise ArgumentError(f"in_place needs a first input and a first output of one size in kernel {program.name}")
        results[0] = np.array(inputs[0], order="C").reshape(shapes[0])
        inputs = [results[0], *inputs[1:]]
    return simulate(program, inputs, results, flowtable)


def _is_nominal(shape: Shape) -> bool:
    """Kernels for any shape declare their tensors with the largest int32, or more."""
    return math.prod(shape) >= 2**31 - 1
