"""RoPE's derivatives. See operators/differentiation.py.

A pair (a, b) becomes (a·cos_a − b·sin_a, b·cos_b + a·sin_b), where a and b may share their table entries.
"""

from tbe_ops.operators.differentiation import Arrays, Call, Rule, Tensor, Tensors


def saved(call: Call) -> tuple[str, ...]:
    return ("cos", "sin", "positions", *["x"] * ("cos" in call.wanted or "sin" in call.wanted))


def backward(arrays: Arrays, call: Call) -> Rule:
    rope, is_half = arrays.operator("rope", **call.attributes), call.attributes["mode"] == "half"
    length_axis, head_axis = (call.attributes["layout"].index(axis) for axis in "SN")
    rotary_dim = call.attributes["rotary_dim"]
    of_x, of_cos, of_sin = (name in call.wanted for name in ("x", "cos", "sin"))

    def rows_in_use(table: Tensor, positions: Tensor, dy: Tensor) -> Tensor:
        if positions is None:
            return table[..., : arrays.shape(dy)[length_axis], :]
        return arrays.take_rows(table, positions)

    def swapped(table: Tensor, width: Tensor) -> Tensor:
        """With the two entries of each pair exchanged, if it has two."""
        pairs = width // 2
        members = arrays.shape(table)[-1] // pairs
        paired = arrays.reshape(table, (-1, members, pairs) if is_half else (-1, pairs, members))
        return arrays.reshape(arrays.flip(paired, 1 if is_half else 2), arrays.shape(table))

    def into_table(dy: Tensor, factor: Tensor, table: Tensor, positions: Tensor, width: Tensor) -> Tensor:
        """`factor` is what each element of the result has its entry multiplied by."""
        batch, length, columns = arrays.shape(dy)[0], arrays.shape(dy)[length_axis], arrays.shape(table)[-1]
        by_token = arrays.sum(arrays.wide(dy) * arrays.wide(factor), head_axis)
        by_token = by_token[..., :rotary_dim] if rotary_dim else by_token
        sharing = width // columns
        shared = (batch, length, sharing, columns) if is_half else (batch, length, columns, sharing)
        by_token = arrays.sum(arrays.reshape(by_token, shared), 2 if is_half else 3)
        count = arrays.shape(arrays.rows(table))[0]
        if positions is None:  # a table for the whole batch wraps around
            starts = arrays.reshape(arrays.arange(batch, dy) * arrays.shape(table)[-2], (batch, 1))
            positions = (starts + arrays.arange(length, dy)) % count
        return arrays.reshape(arrays.add_rows(by_token, positions, count), arrays.shape(table))

    def rule(tensors: Tensors, upstream: Tensors) -> Tensors:
        x, cos, sin, positions, dy = tensors[0], tensors[1], tensors[2], tensors[3], upstream[0]
        width = rotary_dim if rotary_dim else arrays.shape(dy)[3]
        cos_rows, sin_rows = rows_in_use(cos, positions, dy), rows_in_use(sin, positions, dy)
        dx = rope(dy, cos_rows, -swapped(sin_rows, width), None) if of_x else None
        dcos, dsin = into_table(dy, x, cos, positions, width) if of_cos else None, None
        if of_sin:
            ones = arrays.ones(arrays.shape(sin_rows), sin)
            dsin = into_table(dy, rope(x, 0 * ones, ones, None), sin, positions, width)  # a quarter turn: (−b, a)
        return dx, dcos, dsin, None

    return rule


def tangents(arrays: Arrays, call: Call) -> Rule:
    """The result is linear in x, and its rotated part is linear in the tables."""
    rope = arrays.operator("rope", **call.attributes)

    def rule(inputs: Tensors, tangents: Tensors) -> Tensors:
        (x, cos, sin, positions), (dx, dcos, dsin, _) = inputs, tangents
        terms = [] if dx is None else [rope(dx, cos, sin, positions)]
        if dcos is not None or dsin is not None:
            zeros = 0 * arrays.ones(arrays.shape(cos), cos)
            moved = rope(x, zeros if dcos is None else dcos, zeros if dsin is None else dsin, positions)
            terms.append(moved - rope(x, zeros, zeros, positions))
        return (sum(terms[1:], terms[0]),)

    return rule
