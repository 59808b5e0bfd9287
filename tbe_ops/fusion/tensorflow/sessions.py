"""Running a graph's nodes as they are written."""

import tensorflow as tf


def plain_session(graph: tf.Graph) -> tf.compat.v1.Session:
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # Grappler has fusions of its own
    return tf.compat.v1.Session(graph=graph, config=config)


def first_cause(error: tf.errors.OpError) -> str:
    return error.message.partition("\n\t [[")[0].strip().rpartition("\n")[2]  # between two stack traces
