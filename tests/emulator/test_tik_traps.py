"""One faulty kernel for each trap. The line marked `# trap` is the one that must be named."""

import inspect

import numpy as np
import pytest

from tbe_ops.emulator.aicore import Trap

ONES = np.ones(256, np.float16)
FAULTS = []


def traps(kind, words, soc="Ascend910B1"):
    def register(kernel):
        FAULTS.append(pytest.param(kernel, kind, words, soc, id=kernel.__name__))
        return kernel

    return register


def cube_operands(b, depth=16):
    """L0C, L0A and L0B tensors. Only the first 16 steps of k are loaded."""
    tensors = b.tensor("float32", 256, "cc"), *(b.tensor("float16", 16 * depth, scope) for scope in ("ca", "cb"))
    for tensor in tensors[1:]:
        b.kernel.load2dv2(tensor, b.input(ONES), 0, 1, 0, 1, 0)
    return tensors


def barrier_workspace(b, cores):
    return b.tensor("int64", 4 * cores, "gm", is_workspace=True, is_atomic_add=True)


def on_both_vector_cores(k):
    return k.for_range(0, 2, subblock_num=2, enable_subblk=True)


@traps("race", "other Vector core")
def both_vector_cores_write_one_block(b, k):
    x, y, ub = b.input(ONES), b.output("float16", 16), b.tensor("float16", 16)
    with on_both_vector_cores(k):
        k.data_move(ub, x, 0, 1, 1, 0, 0)
        k.data_move(y, ub, 0, 1, 1, 0, 0)  # trap


@traps("uninitialised", "undefined bytes")
def a_vector_core_does_not_see_the_others_ub(b, k):
    x, y, ub = b.input(ONES), b.output("float16", 32), b.tensor("float16", 16)
    with on_both_vector_cores(k) as vector:
        with k.if_scope(vector == 0):
            k.data_move(ub, x, 0, 1, 1, 0, 0)
        k.data_move(y[vector * 16], ub, 0, 1, 1, 0, 0)  # trap


@traps("argument", "needs the Cube core")
def a_sub_block_loads_l1(b, k):
    x, l1 = b.input(ONES), b.tensor("float16", 16, "cbuf")
    with on_both_vector_cores(k):
        k.data_move(l1, x, 0, 1, 1, 0, 0)  # trap


@traps("unsupported", "which Vector core")
def vector_work_outside_the_sub_blocks(b, k):
    ub = b.tensor("float16", 128)
    k.vector_dup(128, ub, 0, 1, 1, 8)  # trap
    with on_both_vector_cores(k):
        k.vector_dup(128, ub, 0, 1, 1, 8)


@traps("unsupported", "separate Vector cores", "Ascend310P3")
def sub_blocks_on_a_unified_core(b, k):
    with on_both_vector_cores(k):  # trap
        pass


@traps("race", "core 0 wrote")
def ragged_tail_overwrites_the_next_core(b, k):
    ub, y = b.staged(ONES), b.output("float16", 32)
    with k.for_range(0, 2, block_num=2) as core:
        k.data_move(y[core * 10], ub, 0, 1, 1, 0, 0)  # trap


@traps("race", "reads bytes of tensor that core 0 wrote")
def reads_another_cores_result(b, k):
    ub, shared = b.staged(ONES), b.tensor("float16", 32, "gm", is_workspace=True)
    with k.for_range(0, 2, block_num=2) as core:
        k.data_move(shared[core * 16], ub, 0, 1, 1, 0, 0)
        k.data_move(ub, shared, 0, 1, 1, 0, 0)  # trap


@traps("race", "other cores read")
def overwrites_what_another_core_reads(b, k):
    ub, shared = b.staged(ONES), b.tensor("float16", 32, "gm", is_workspace=True)
    with k.for_range(0, 2, block_num=2) as core:
        k.data_move(ub, shared[16], 0, 1, 1, 0, 0)
        k.data_move(shared[core * 16], ub, 0, 1, 1, 0, 0)  # trap


@traps("overrun", "bytes 2 to 34 of input0, which has 32")
def reads_beyond_the_slack(b, k):
    k.data_move(b.tensor("float16", 16), b.input(ONES[:3])[1], 0, 1, 1, 0, 0)  # trap


@traps("overrun", "writes bytes 0 to 64")
def writes_beyond_the_real_output(b, k):
    k.data_move(b.output("float16", 16), b.staged(ONES), 0, 1, 2, 0, 0)  # trap


@traps("overrun", "bytes -32 to 0")
def steps_back_before_the_start(b, k):
    k.data_move(b.tensor("float16", 16), b.input(ONES)[b.run_time(-16)], 0, 1, 1, 0, 0)  # trap


@traps("overrun", "which has 256")
def runs_into_the_next_tensor(b, k):
    first, _ = b.tensor("float16", 128), b.tensor("float16", 128)
    k.vector_dup(128, first, 0, b.run_time(2), 1, 8)  # trap


@traps("barrier", "2 to 24 blocks")
def barrier_with_more_blocks_than_cores(b, k):
    workspace, blocks = barrier_workspace(b, 25), b.run_time(25)
    with k.for_range(0, blocks, block_num=blocks):
        k.block_barrier(workspace)  # trap


@traps("barrier", "only 1 of 2")
def barrier_that_one_core_skips(b, k):
    workspace = barrier_workspace(b, 2)
    with k.for_range(0, 2, block_num=2) as core, k.if_scope(core == 1):
        k.block_barrier(workspace)  # trap


@traps("field", "burst must be from 1")
def empty_burst(b, k):
    k.data_move(b.tensor("float16", 16), b.input(ONES), 0, 1, b.run_time(0), 0, 0)  # trap


@traps("field", "got 65536")
def gap_too_wide(b, k):
    k.data_move(b.tensor("float16", 16), b.input(ONES), 0, 1, 1, b.run_time(65536), 0)  # trap


@traps("field", "got 256")
def too_many_repeats(b, k):
    k.vector_dup(128, b.tensor("float16", 2**15), 0, b.run_time(256), 1, 8)  # trap


@traps("field", "got 4096")
def product_too_deep(b, k):
    k.mmad(*cube_operands(b), 16, b.run_time(4096), 16, 0)  # trap


@traps("field", "block_num")
def no_blocks(b, k):
    blocks = b.run_time(0)
    with k.for_range(0, blocks, block_num=blocks):  # trap
        pass


@traps("field", "pass 0")
def one_transposition_with_strides(b, k):
    source, target = b.staged(ONES), b.tensor("float16", 256)
    rows = [[tensor[16 * row] for row in range(16)] for tensor in (target, source)]
    k.vnchwconv(False, False, *rows, 1, 16, 16)  # trap


@traps("alignment", "byte 40")
def half_a_head_off_the_block(b, k):
    ub = b.staged(ONES)
    k.vabs(20, b.tensor("float16", 32), ub[b.run_time(20)], 1, 1, 1, 8, 8)  # trap


@traps("alignment", "multiple of 512")
def off_the_fractal(b, k):
    k.load2dv2(b.tensor("float16", 512, "ca")[b.run_time(16)], b.input(ONES), 0, 1, 0, 1, 0)  # trap


@traps("uninitialised", "vexp reads")
def computes_on_masked_off_lanes(b, k):
    ub = b.tensor("float16", 128)
    k.vector_dup(127, ub, 0, 1, 1, 8)
    k.vexp(128, ub, ub, 1, 1, 1, 8, 8)  # trap


@traps("uninitialised", "vabs reads")
def computes_on_the_slack(b, k):
    ub = b.staged(ONES[:3])
    k.vabs(b.run_time(4), ub, ub, 1, 1, 1, 8, 8)  # trap


@traps("uninitialised", "16 x 17 x 16")
def multiplies_padding(b, k):
    k.mmad(*cube_operands(b, 32), 16, 17, 16, 0)  # trap


@traps("uninitialised", "mmad")
def accumulates_into_nothing(b, k):
    k.mmad(*cube_operands(b), 16, 16, 16, 1)  # trap


@traps("uninitialised", "reach the output")
def stores_rows_beyond_m(b, k):
    operands = cube_operands(b)
    k.mmad(*operands, 15, 16, 16, 0)
    k.fixpipe(b.output("float32", 256), operands[0], 1, 32, 0, 0)  # trap


@traps("uninitialised", "vadds reads")
def expects_a_doubled_tensor_to_keep_its_state(b, k):
    with k.for_range(0, 4, thread_num=2) as step:
        total = b.tensor("float32", 64)
        with k.if_scope(step < 2):
            k.vector_dup(64, total, 0, 1, 1, 8)
        k.vadds(64, total, total, 1, 1, 1, 1, 8, 8)  # trap


@traps("uninitialised", "decides a branch")
def branches_on_an_undefined_load(b, k):
    flag = k.Scalar(init_value=b.tensor("int64", 4)[0])
    with k.if_scope(flag + 1 > 0):  # trap
        pass


@traps("uninitialised", "address")
def addresses_with_an_unset_scalar(b, k):
    k.data_move(b.tensor("float16", 16), b.input(ONES)[k.Scalar() * 16], 0, 1, 1, 0, 0)  # trap


@traps("overlap", "earlier one wrote")
def widens_a_lane_that_the_next_repeat_reads(b, k):
    ub = b.staged(ONES)
    k.vconv([0, 1], "", ub.reinterpret_cast_to("float32"), ub, b.run_time(2), 1, 1, 4, 0)  # trap


@traps("overlap", "in part")
def widens_one_repeat_in_place(b, k):
    ub = b.staged(ONES)
    k.vconv(64, "", ub.reinterpret_cast_to("float32"), ub, b.run_time(1), 1, 1, 8, 4)  # trap


@traps("overlap", "in part")
def shifts_within_a_tensor(b, k):
    ub = b.staged(ONES)
    k.data_move(ub[b.run_time(16)], ub, 0, 1, 2, 0, 0)  # trap


@traps("capacity", "196640 bytes")
def one_block_too_many(b, k):
    b.tensor("uint8", 192 * 1024)
    k.Tensor("uint8", (1,), b.tik.scope_ubuf, "last")  # trap


@traps("capacity", "2 copies")
def too_large_once_doubled(b, k):
    with k.for_range(0, 2, thread_num=2):  # trap
        b.tensor("float32", 128 * 256, "cc")


@traps("capacity", "matmul_a")
def no_room_for_matmuls_hidden_tensors(b, k):
    b.tensor("uint8", 64 * 1024, "ca")
    l1 = b.staged(ONES, "cbuf")
    k.matmul(b.tensor("float32", 256, "cc"), l1, l1, 16, 16, 16)  # trap


@traps("unsupported", "no path from UB to L1")
def feeds_l1_from_ub_on_a_split_core(b, k):
    k.data_move(b.tensor("float16", 256, "cbuf"), b.staged(ONES), 0, 1, 1, 0, 0)  # trap


@traps("unsupported", "no path from L0C to UB")
def drains_l0c_into_ub_on_a_split_core(b, k):
    k.tensor_mov(b.tensor("float32", 256), b.tensor("float32", 256, "cc"), "m", 1, 1, 0, 0)  # trap


@traps("unsupported", "no vmins", "Ascend910A")
def uses_a_missing_instruction(b, k):
    ub = b.staged(ONES)
    k.vmins(128, ub, ub, 0, 1, 1, 1, 8, 8)  # trap


@traps("overflow", "overflows float16")
def cubes_in_half_precision(b, k):
    x, power = b.staged(41 * ONES), b.staged(41 * 41 * ONES)
    k.vmul(128, power, power, x, 1, 1, 1, 1, 8, 8, 8)  # trap


@traps("overflow", "overflows float32")
def exponentiates_without_a_clamp(b, k):
    ub = b.staged(np.full(64, 89, np.float32))
    k.vexp(64, ub, ub, 1, 1, 1, 8, 8)  # trap


@traps("overflow", "overflows float16")
def expects_infinity_in_half_precision(b, k):
    power = k.Tensor("float16", (128,), b.tik.scope_ubuf, "power_ieee")
    k.vexp(128, power, b.staged(12 * ONES), 1, 1, 1, 8, 8)  # trap


@traps("overflow", "overflows float32")
def expects_infinity_only_in_the_source(b, k):
    source = k.Tensor("float32", (64,), b.tik.scope_ubuf, "source_ieee")
    k.vector_dup(64, source, 89, 1, 1, 8)
    k.vexp(64, b.tensor("float32", 64), source, 1, 1, 1, 8, 8)  # trap


@traps("overflow", "does not fit int32")
def multiplies_the_block_index(b, k):
    with k.for_range(0, 3, block_num=3, dtype="int64") as core:
        b.run_time(0).set_as(core * 2**30)  # trap


@traps("arithmetic", "by zero")
def divides_by_zero(b, k):
    b.run_time(0).set_as(1 % b.run_time(0))  # trap


@traps("arithmetic", "toward zero")
def rounds_a_negative_quotient(b, k):
    b.run_time(0).set_as(b.run_time(-1) // 2)  # trap


@traps("argument", "its input")
def writes_to_an_input(b, k):
    k.data_move(b.input(ONES), b.staged(ONES), 0, 1, 1, 0, 0)  # trap


@traps("argument", "outside the scope")
def uses_a_tensor_after_its_scope(b, k):
    with k.new_stmt_scope():
        ub = b.staged(ONES)
    k.vabs(128, ub, ub, 1, 1, 1, 8, 8)  # trap


@traps("argument", "outside the scope")
def uses_a_loop_variable_after_its_loop(b, k):
    with k.for_range(0, 2) as step:
        pass
    k.Scalar(init_value=step + 1)  # trap


@traps("argument", "cannot steer")
def takes_pythons_min(b, k):
    min(b.run_time(1), 2)  # trap


@traps("argument", "not an expression")
def takes_the_minimum_of_an_expression(b, k):
    k.scalar_min(k.Scalar(), b.run_time(1) + 1, 2)  # trap


@traps("argument", "directly follow")
def separates_else_from_if(b, k):
    with k.if_scope(b.run_time(1) > 0):
        pass
    k.Scalar()
    k.else_scope()  # trap


@traps("argument", "very Scalar")
def ends_the_multi_core_loop_elsewhere(b, k):
    with k.for_range(0, b.run_time(2), block_num=b.run_time(2)):  # trap
        pass


@traps("argument", "constant 0 or 1")
def decides_accumulation_at_run_time(b, k):
    k.mmad(*cube_operands(b), 16, 16, 16, b.run_time(0))  # trap


@traps("argument", "Python int")
def drains_a_run_time_burst(b, k):
    k.fixpipe(b.output("float32", 256), b.tensor("float32", 256, "cc"), 1, b.run_time(32), 0, 0)  # trap


@pytest.mark.parametrize(("kernel", "kind", "words", "soc"), FAULTS)
def test_trap(bench, kernel, kind, words, soc):
    b = bench(soc)
    with pytest.raises(Trap, match=words) as caught:
        kernel(b, b.kernel)
        b.run()
    lines, first = inspect.getsourcelines(kernel)
    (line,) = (number for number, text in enumerate(lines, first) if text.rstrip().endswith("# trap"))
    assert (caught.value.kind, caught.value.location) == (kind, (__file__, line))
    assert str(caught.value).startswith(f"{__file__}:{line}: {kind}")


def test_an_output_byte_that_is_never_written(bench):
    b = bench()
    b.kernel.data_move(b.output("float16", 17), b.staged(ONES), 0, 1, 1, 0, 0)
    with pytest.raises(Trap, match="2 bytes of output0 are never written, from byte 32"):
        b.run()
