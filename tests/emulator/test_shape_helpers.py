"""The helpers that entry functions use on shapes."""

import pytest


def test_shapes_are_padded_merged_and_refined(tbe):
    util = tbe.common.utils.shape_util
    assert util.broadcast_shapes([3], (2, 1, 1)) == ([1, 1, 3], [2, 1, 1], [2, 1, 3])
    assert util.refine_shapes_for_broadcast([2, 5, 1, 3, 4], [3, 4]) == ([10, 12], [1, 12])
    assert util.refine_shape_axes([2, 3, 1, 4, 5], [-1, 3]) == ([6, 20], [3])
    assert util.refine_axis([-1, 0], [1, 4]) == [1]
    assert util.shape_refine([1, 1]) == util.scalar2tensor_one(()) == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda utils: utils.shape_util.broadcast_shapes([2, 3], [2]), "cannot broadcast"),
        (lambda utils: utils.shape_util.compare_tensor_dict_key({"a": [1]}, {"a": (2,)}, "a"), "same a"),
        (lambda utils: utils.para_check.check_shape_rule([2, 0]), "above 0"),
        (lambda utils: utils.para_check.check_shape_size([4, 4], 16), "fewer than 16"),
        (lambda utils: utils.para_check.check_input_type(dict)(lambda x: x)([]), "x must be"),
        (
            lambda utils: utils.para_check.check_elewise_shape_range(
                [{"shape": [-1], "range": [bounds]} for bounds in [(1, 4), (5, None)]]
            ),
            "do not meet",
        ),
    ],
)
def test_refusals(tbe, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(tbe.common.utils)
