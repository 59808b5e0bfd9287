"""The unified scheduler's rules, and what `build` records."""

import pytest

from tbe_ops.core.errors import ArgumentError


def total(dsl, x, axes):
    return dsl.broadcast(dsl.reduce_sum(x, axes, True), x.shape)


def centre(dsl, x, axes):
    return [dsl.vsub(x, total(dsl, x, axes))]


def mask(dsl, x):
    return dsl.set_value(x, lambda *i: i[-1] > 4, 0)


def schedule(tbe, outputs):
    with tbe.tvm.target.cce():
        return tbe.dsl.auto_schedule(outputs)


def schedule_norm(tbe, graph, shape=(-1, 8), axes=(-1,)):
    """The schedules and tensor lists of a one-input norm."""
    schedules, tensor_lists = [], []
    for described, merged_axes in tbe.dsl.classify([{"shape": shape}, axes], "norm"):
        with tbe.dsl.compute():
            (dims,) = tbe.common.utils.shape_util.variable_shape([described], op_mode="norm")
            x = tbe.tvm.placeholder(dims, "float32", "x")
            outputs = graph(tbe.dsl, x, merged_axes)
        schedules.append(schedule(tbe, outputs))
        tensor_lists.append([x, *outputs])
    return schedules, tensor_lists


@pytest.mark.parametrize(
    ("graph", "pattern"),
    [
        (lambda dsl, x: dsl.cast_to(dsl.vexp(x), "float16"), "ElemWise"),
        (lambda dsl, x: dsl.broadcast(x, [2, 4, 8]), "Broadcast"),
        (lambda dsl, x: dsl.reduce_sum(dsl.vabs(x), 1), "CommReduce"),
    ],
)
def test_the_pattern_is_found(tbe, emulation, graph, pattern):
    with tbe.dsl.compute():
        x = tbe.tvm.placeholder([4, 8])
        y = graph(tbe.dsl, x)
    tbe.dsl.build(schedule(tbe, y), {"name": "k", "tensor_list": [x, y]})
    assert emulation.kernels["k"].select((4, 8)).pattern == pattern


def test_a_registered_pattern_is_checked(tbe):
    @tbe.common.register.register_operator("Mislabelled", pattern="ElemWise")
    def entry():
        with tbe.dsl.compute():
            schedule(tbe, tbe.dsl.reduce_sum(tbe.tvm.placeholder([4, 8]), 1))

    with pytest.raises(RuntimeError, match="does not fit the pattern ElemWise"):
        entry()


def test_a_hand_written_compute_is_refused_whatever_its_tag(tbe):
    x = tbe.tvm.placeholder([4])
    with tbe.dsl.compute(), pytest.raises(RuntimeError, match="hand-written"):
        schedule(tbe, tbe.tvm.compute([4], lambda i: x[i] + 1, tag="elewise"))


def test_auto_schedule_needs_the_target_and_for_unknown_shapes_a_unified_mode(tbe):
    y = tbe.dsl.vabs(tbe.tvm.placeholder([4]))
    with tbe.dsl.compute(), pytest.raises(RuntimeError, match=r"target\.cce"):
        tbe.dsl.auto_schedule(y)
    with tbe.common.context.op_context.OpContext("pre-static"), pytest.raises(RuntimeError, match="classic"):
        schedule(tbe, tbe.dsl.vabs(tbe.tvm.placeholder([tbe.tvm.var("n")])))


def only_statistics(dsl, x, axes):
    (centred,) = centre(dsl, x, axes)
    return [dsl.reduce_sum(centred, axes, True), centred]


def masked_output(dsl, x, axes):
    y = dsl.vabs(x)
    return [*centre(dsl, mask(dsl, y), axes), y]


def reduced_output(dsl, x, axes):
    y = dsl.vabs(x)
    return [*centre(dsl, y, axes), y]


def indirectly_reduced_output(dsl, x, axes):
    y = dsl.vabs(x)
    return [*centre(dsl, dsl.vmul(y, y), axes), y]


def narrow_broadcast_first(dsl, x, axes):
    statistic = dsl.reduce_sum(x, axes, True)
    return [dsl.vadd(statistic, dsl.broadcast(1, statistic.shape, "float32")), *centre(dsl, x, axes)]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda dsl, x, axes: [dsl.vabs(x)], "does not fit the pattern Norm"),
        (lambda dsl, x, axes: [dsl.vabs(x), dsl.reduce_sum(x, axes, True)], "must be a broadcast"),
        (lambda dsl, x, axes: [dsl.vadd(total(dsl, x, [0]), total(dsl, x, [1]))], "every reduction"),
        (lambda dsl, x, axes: [*centre(dsl, x, axes), dsl.broadcast(x, [2, *x.shape])], "every output"),
        (only_statistics, "read by nothing else"),
        (narrow_broadcast_first, "first broadcast"),
        (lambda dsl, x, axes: [dsl.vsub(x, total(dsl, mask(dsl, x), axes))], "in place"),
        (masked_output, "in place"),
        (reduced_output, "feed a reduction"),
        (indirectly_reduced_output, "feed a reduction"),
    ],
)
def test_norm_rules(tbe, graph, message):
    with pytest.raises(RuntimeError, match=message):
        schedule_norm(tbe, graph)


def test_a_copy_may_be_masked(tbe, emulation):
    def graph(dsl, x, axes):
        return [dsl.vsub(x, total(dsl, mask(dsl, dsl.vadds(x, 0)), axes))]

    schedules, tensor_lists = schedule_norm(tbe, graph)
    tbe.dsl.build(schedules, {"name": "k", "tensor_list": tensor_lists})
    assert [case.pattern for case in emulation.kernels["k"].variants] == ["Norm"]


def test_a_kernel_picks_the_case_for_a_shape(tbe, emulation):
    schedules, tensor_lists = schedule_norm(tbe, centre, shape=(-1, 6, -1, -1), axes=(1,))
    tbe.dsl.build(schedules, {"name": "k", "tensor_list": tensor_lists})
    kernel = emulation.kernels["k"]
    general, special = kernel.variants
    assert general.axis_map.axis_groups == ((0,), (1,), (2, 3))
    assert kernel.select((2, 6, 5, 7)) is general
    assert general.tensor_shapes((2, 6, 5, 7)) == [(2, 6, 35)] * 2
    assert kernel.select((2, 6, 1, 1)) is special
    assert special.tensor_shapes((2, 6, 1, 1)) == [(2, 6)] * 2
    with pytest.raises(ArgumentError, match=r"not for \(2, 5, 1, 1\)"):
        kernel.select((2, 5, 1, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda schedules, lists: (schedules, lists[:1]), "2 schedules but 1"),
        (lambda schedules, lists: (schedules[:1], lists[:1]), "each of the 2 variants"),
        (lambda schedules, lists: (schedules, lists[::-1]), "tensors given to auto_schedule"),
        (lambda schedules, lists: (schedules, [tensors[::-1] for tensors in lists]), "placeholders, then"),
        (lambda schedules, lists: (schedules, [tensors[1:] for tensors in lists]), "'x' is missing"),
    ],
)
def test_build_checks_its_lists(tbe, emulation, change, message):
    schedules, tensor_lists = change(*schedule_norm(tbe, centre, shape=(-1, -1)))
    with pytest.raises(RuntimeError, match=message):
        tbe.dsl.build(schedules, {"name": "k", "tensor_list": tensor_lists})
    assert emulation.kernels == {}
