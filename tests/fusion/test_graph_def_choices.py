"""`fuse`'s options on a GraphDef, and a GraphDef that has some of our nodes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tbe_ops as ops

# In a process in which TensorFlow does not know our nodes, and cannot be taught them.
FUSE_THE_REST = """
import json, sys, tbe_ops as ops
print(json.dumps(ops.fuse(*sys.argv[1:]).to_json()))
"""


def save_block(path, scale=1):
    random = np.random.default_rng(0)
    v, w = (random.standard_normal(shape, "float32") for shape in ((32, 64), (64, 32)))

    def norm(x):
        return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-6)

    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", [None, 8, 32], "x")
        hidden = tf.matmul(tf.nn.gelu(norm(x)), v)
        x = norm(x + tf.matmul(tf.nn.gelu(hidden), w * scale))
        norm(tf.reshape(x, tf.concat([tf.shape(x)[:-1], [2, 16]], 0)))
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def test_float16_products_are_decided_at_the_given_shape(tmp_path):
    model, options = save_block(tmp_path / "a.pb", scale=1e6), {"soc": "310P3", "input_shape": "x:4,8,32"}
    report = ops.fuse(model, tmp_path / "b.pb", dtype="float16", skip="rms_norm", verify=True, **options)
    assert report.fused == {"FusedGeluMatMul": 1} and report.verification.passed
    assert report.modelled["GeluMatMul"].before_us > report.modelled["GeluMatMul"].after_us
    assert sum("w does not fit float16" in miss.reason for miss in report.near_misses) == 1


def test_an_output_that_is_only_rounding_is_no_verdict(tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", [64, 32], "x")
        mean, variance = tf.nn.moments(x, [1], keepdims=True)
        tf.reduce_mean((x - mean) * tf.math.rsqrt(variance + 1e-6), 1)
    (tmp_path / "a.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with pytest.raises(ops.ToolchainError, match="a mere rounding"):
        ops.fuse(tmp_path / "a.pb", tmp_path / "b.pb", verify=True)


@pytest.mark.parametrize(
    ("table", "rest", "reason"), [(tf.constant, 0, None), (np.array, 0, "the same cos"), (tf.constant, 1, "and others")]
)
def test_a_rotation_by_pairs_is_fused_or_reported(tmp_path, table, rest, reason):
    with tf.Graph().as_default() as graph:
        cos, sin = map(table, np.random.default_rng(0).standard_normal((2, 5, 4), "float32"))
        x = tf.compat.v1.placeholder("float32", [None, 3, 5, 8], "x")
        first, second = x[..., ::2], x[..., 1::2]
        tf.concat([first * cos - second * sin, second * cos + first * sin, *[x] * rest], -1)
    (tmp_path / "a.pb").write_bytes(graph.as_graph_def().SerializeToString())
    report = ops.fuse(tmp_path / "a.pb", tmp_path / "b.pb", verify=True)
    assert report.verification.passed and report.fused == ({} if reason else {"FusedRope": 1})
    assert [reason in miss.reason for miss in report.near_misses] == [True] * bool(reason)


def test_an_input_may_be_placed_with_another_node(tmp_path):
    ops.fuse(save_block(tmp_path / "a.pb"), tmp_path / "part.pb", only="rms_norm")
    graph_def = tf.compat.v1.GraphDef.FromString((tmp_path / "part.pb").read_bytes())
    first = {node.op: node for node in reversed(graph_def.node)}
    first["Placeholder"].attr["_class"].list.s.append(f"loc:@{first['Const'].name}".encode())
    (tmp_path / "part.pb").write_bytes(graph_def.SerializeToString())
    assert ops.fuse(tmp_path / "part.pb", tmp_path / "b.pb").fused["FusedGeluMatMul"] == 2


def test_the_rest_is_fused_without_a_compiler(tmp_path):
    model = save_block(tmp_path / "a.pb")
    whole = ops.fuse(model, tmp_path / "whole.pb")
    assert whole.fused == {"FusedAddRmsNorm": 1, "FusedGeluMatMul": 2, "FusedRmsNorm": 2}
    ops.fuse(model, tmp_path / "part.pb", skip="add_rms_norm")
    environment = os.environ | {"CXX": "false", "TBE_OPS_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-c", FUSE_THE_REST, tmp_path / "part.pb", tmp_path / "rest.pb"]
    assert json.loads(subprocess.check_output(command, env=environment, timeout=300))["fused"] == whole.fused
