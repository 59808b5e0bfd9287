"""Scalars, control flow, allocation, building and launching."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tbe_ops.core.errors import ArgumentError
from tbe_ops.emulator import emulate
from tbe_ops.emulator.aicore import Trace, Trap, simulate


def test_scalar_expressions_loads_and_stores(bench):
    b = bench()
    k, ub = b.kernel, b.staged(np.array([17, 5, 0, 0, 0, 0, 0, 0], np.int32))
    x, y, least, most = k.Scalar(init_value=ub[0]), k.Scalar("int32", init_value=ub[1]), k.Scalar(), k.Scalar()
    lazy = x * 2**32 // 2**31 - y
    k.scalar_min(least, x, 3)
    k.scalar_max(most, x, least)
    x.set_as(x + 1)
    for index, value in enumerate([lazy, 100 % x, 100 - y / 2, least, most, ub[1], (y << 2) | 1, -y]):
        ub[index].set_as(value)
    b.keep(ub)
    assert b.run().tolist() == [31, 10, 98, 3, 17, 10, 21, -5]


def test_branches_inside_a_loop_with_run_time_bounds(bench):
    b = bench()
    k, tik, ub = b.kernel, b.tik, b.staged(np.zeros(8, np.int32))
    with k.for_range(b.run_time(1), b.run_time(7), dtype="int64") as i:
        with k.if_scope(False):
            ub[100].set_as(9)
        with k.elif_scope(tik.all(i > 1, i < 4, True)):
            ub[i] = 1
        with k.elif_scope(tik.any(i == 3, tik.negate(i != 5))):
            ub[i] = 2
        with k.else_scope():
            ub[i] = 3
    b.keep(ub)
    assert b.run().tolist() == [0, 3, 1, 1, 3, 2, 3, 0]


def test_indices_slices_and_casts_give_start_addresses(bench):
    b, x = bench(), np.arange(64, dtype=np.int32)
    cube, picked = b.staged(x).reshape((2, 4, 8)), b.tensor("int32", 5)
    halves = cube[0, 2, :].reinterpret_cast_to("int16")
    pairs = cube.flatten()[8:].reinterpret_cast_to("int64")
    for index, element in enumerate([cube[1, 2, 3], cube[43], cube[1, 1:, :][2], halves[0, 0, 3, 0]]):
        picked[index].set_as(element)
    picked[4].set_as(b.run_time(pairs[2]) >> 32)
    b.keep(picked)
    assert b.run().tolist() == [51, 43, 42, 19, 13]


def test_cores_may_share_a_block_and_correct_their_own_tails(bench):
    b, x = bench(), np.arange(40, dtype=np.float16)
    k, source, y = b.kernel, b.input(x), b.output("float16", 40)
    with k.for_range(0, 2, block_num=2) as core:
        ub = b.tensor("float16", 16)
        k.data_move(y[core * 20], ub, 0, 1, 1, 0, 0)
        for start in core * 20, core * 20 + 4:
            k.data_move(ub, source[start], 0, 1, 1, 0, 0)
            k.data_move(y[start], ub, 0, 1, 1, 0, 0)
    assert_array_equal(b.run(), x)


def test_a_barrier_lets_cores_exchange_data(bench):
    b, x = bench(), np.arange(32, dtype=np.float16)
    k, source, y = b.kernel, b.input(x), b.output("float16", 32)
    shared = k.Tensor("float16", (32,), b.tik.scope_gm, "shared", is_workspace=True)
    flags = b.tensor("int64", 8, "gm", is_workspace=True, is_atomic_add=True)
    with k.for_range(0, 2, block_num=2) as core:
        ub = b.tensor("float16", 16)
        k.data_move(ub, source[16 * core], 0, 1, 1, 0, 0)
        k.data_move(shared[16 * core], ub, 0, 1, 1, 0, 0)
        k.block_barrier(flags)
        k.data_move(ub, shared[16 - 16 * core], 0, 1, 1, 0, 0)
        k.data_move(y[16 * core], ub, 0, 1, 1, 0, 0)
    assert_array_equal(b.run(), np.roll(x, 16))


def test_threads_get_copies_and_finished_scopes_give_their_room_back(bench):
    b = bench()
    k = b.kernel
    b.tensor("uint8", 1)
    with k.for_range(0, 3, thread_num=2):
        for length in 128, 256:
            with k.new_stmt_scope():
                k.vector_dup(128, b.tensor("float16", length), 0, 1, 1, 8)
    program = b.build()
    assert program.usage["UB"] == 32 + 2 * 512
    assert [buffer.copies for buffer in program.buffers] == [1, 2, 2]
    assert [instruction.addresses[0] for instruction in Trace(program).instructions(0)] == [32, 32, 544, 544, 32, 32]


def gather(mode="dynamic"):
    """Each core copies the row of x that `rows` names for it. The flowtable holds the number of cores."""
    with emulate() as emulation:
        tbe = importlib.import_module("tbe")
        with tbe.common.context.op_context.OpContext(mode):
            k, gm, ub = tbe.tik.Tik(), tbe.tik.scope_gm, tbe.tik.scope_ubuf
            x, y = (k.Tensor("float32", (2**40,), gm, name) for name in "xy")
            rows, table = k.Tensor("int32", (8,), gm, "rows"), k.Tensor("int64", (4,), gm, "table")
            rows_ub, table_ub = k.Tensor("int32", (8,), ub, "rows_ub"), k.Tensor("int64", (4,), ub, "table_ub")
            k.data_move(table_ub, table, 0, 1, 1, 0, 0)
            cores = k.Scalar(init_value=table_ub[0])
            with k.for_range(0, cores, block_num=cores) as core:
                row = k.Tensor("float32", (8,), ub, "row")
                k.data_move(rows_ub, rows, 0, 1, 1, 0, 0)
                k.data_move(row, x[8 * k.Scalar(init_value=rows_ub[core])], 0, 1, 1, 0, 0)
                k.data_move(y[8 * core], row, 0, 1, 1, 0, 0)
            k.BuildCCE("gather", [x, rows], [y], flowtable=[table])
            tbe.common.context.get_context().add_compile_info("width", 8)
        return emulation.kernels["gather"]


def test_one_program_serves_every_flowtable():
    program, x, rows = gather(), np.arange(40, dtype=np.float32).reshape(5, 8), np.array([4, 0, 2], np.int32)
    assert [argument.name for argument in program.arguments] == ["x", "rows", "y", "table"]
    assert program.compile_info == {"width": 8}
    for cores in 1, 3:
        out = np.empty((cores, 8), np.float32)
        assert simulate(program, [x, rows], [out], [cores])[0] is out
        assert_array_equal(out, x[rows[:cores]])


def test_a_trap_names_the_core_and_leaves_the_output_alone():
    out = np.zeros(16, np.float32)
    with pytest.raises(Trap, match="overrun on core 1"):
        simulate(gather(), [np.ones(8, np.float32), np.array([0, 1], np.int32)], [out], [2])
    assert not out.any()


@pytest.mark.parametrize(("rows", "start"), [(None, 0), (np.array([4, 0, 2], np.int32), 64)])
def test_a_trace_needs_no_tensor_data(rows, start):
    trace = Trace(gather(), [3], [None, rows])
    *_, load, store = instructions = list(trace.instructions(2))
    assert trace.block_count == 3
    assert [i.form.call.pipe for i in instructions] == ["MTE2", "S", "MTE2", "S", "MTE2", "MTE3"]
    assert [(e.buffer.name, e.start, e.end) for e in load.extents(written=False)] == [("x", start, start + 32)]
    assert [(e.buffer.name, e.start, e.end) for e in store.extents(written=True)] == [("y", 64, 96)]


def test_a_static_build_refuses_a_flowtable_tensor():
    with pytest.raises(Trap, match="tiling library"):
        gather("static")


def test_input_scalars_are_passed_by_value(bench):
    b = bench()
    k, y, ub = b.kernel, b.output("float32", 8), b.tensor("float32", 8)
    value, count = k.InputScalar("float32", "value"), k.InputScalar("int32", "count")
    k.vector_dup(count, ub, value, 1, 1, 8)
    k.data_move(y, ub, 0, 1, 1, 0, 0)
    k.BuildCCE("fill", [value], [y], flowtable=[count])
    assert simulate(b.emulation.kernels["fill"], [2.5], [20], [5])[0].tolist() == [2.5] * 5


def test_a_gm_tensor_must_be_an_argument(bench):
    b = bench()
    b.kernel.data_move(b.tensor("float16", 16), b.tensor("float16", 16, "gm"), 0, 1, 1, 0, 0)
    with pytest.raises(Trap, match="neither an argument nor a workspace"):
        b.build()


@pytest.mark.parametrize(
    ("inputs", "outputs", "flowtable", "words"),
    [
        ([None], [32], [1], "takes 2 inputs"),
        ([None, None], [32], None, "takes 1 flowtable"),
        ([None, None], [], [1], "has 1 outputs"),
        ([np.ones(8), None], [32], [1], "x as an array of float32, got float64"),
        ([None, None], [np.ones(8)], [1], "y as float32, not float64"),
    ],
)
def test_a_launch_must_match_the_kernel(inputs, outputs, flowtable, words):
    with pytest.raises(ArgumentError, match=words):
        simulate(gather(), inputs, outputs, flowtable)


@pytest.mark.parametrize(
    ("call", "dtype", "on_910b", "on_910a", "on_310p"),
    [
        ("load2dv1", "", False, True, False),
        ("load2dv2", "float16", True, False, True),
        ("load2dv2", "bfloat16", False, False, False),
        ("data_move_pad", "", True, False, False),
        ("vmins", "float32", True, False, True),
        ("vec_conv", "f322bf16r", True, False, False),
        ("vtanh", "", False, False, False),
    ],
)
def test_api_check_support(call, dtype, on_910b, on_910a, on_310p):
    for soc, expected in ("Ascend910B1", on_910b), ("Ascend910A", on_910a), ("Ascend310P3", on_310p):
        with emulate(soc):
            assert importlib.import_module("tbe.common.platform").api_check_support(f"tik.{call}", dtype) is expected


def test_tik_does_not_import_tvm():
    script = "import sys, tbe_ops.emulator as e, tbe_ops.emulator.aicore\nwith e.emulate():\n from tbe import tik\n"
    subprocess.run([sys.executable, "-c", f"{script} tik.Tik()\nassert 'tvm' not in sys.modules"], check=True)
