"""Every registered op is compared with TensorFlow: in the table of cases, or here if no case can hold it."""

import itertools

import numpy as np
import pytest
from cases import CASES, TEXT
from harness import assert_all_match, assert_matches, tf
from tensorflow.core.protobuf import saved_model_pb2

import tvm_bn
from tvm_bn.frontend import ops
from tvm_bn.frontend.emit.interpreter import HANDLERS
from tvm_bn.frontend.emit.registry import CONVERTERS
from tvm_bn.frontend.graph.effects import is_update
from tvm_bn.frontend.graph.schema import OWN_OPS

# Freezing a graph of TF1 can leave these behind, on values that are no longer references.
ALIASES = {
    "Placeholder": "PlaceholderV2",
    **{op: f"Ref{op}" for op in ("Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch")},
}
VARIABLES = {
    "resource": {"VarHandleOp", "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
    | {"VarIsInitializedOp", "DisableCopyOnRead"},
    "reference": {"VariableV2", "IsVariableInitialized"},
    "oldest": {"Variable"},
}


def ops_of(graph):
    return {node.op for node in itertools.chain(graph.node, *(each.node_def for each in graph.library.function))}


def test_every_op_has_a_case():
    # Updates and streams need several calls, as in `test_updates`. Our own ops are compared with LiteRT, in `lite`.
    stateful = {op for op in HANDLERS if is_update(op) or HANDLERS[op] is ops.random_numbers.stateful}
    # Tables need initialisers or assets, as in `test_strings`.
    stateful |= {op for op in (*CONVERTERS, *HANDLERS) if "Table" in op}
    graphs = (case.graph()[0] for case in (*CASES, *TEXT))
    tested = {*ALIASES.values(), *stateful}.union(*VARIABLES.values(), *map(ops_of, graphs))
    assert {*CONVERTERS, *HANDLERS} - tested == set(OWN_OPS)


def test_aliases_act_like_their_ops():
    case = next(case for case in CASES if case.name.endswith("-tf1") and ops_of(case.graph()[0]) >= set(ALIASES))
    graph, outputs = case.graph()
    for node in graph.node:
        node.op = ALIASES.get(node.op, node.op)
    assert_all_match(tvm_bn.compile(graph, outputs=outputs).run(case.feeds()), case.expected())


@pytest.mark.parametrize("kind", VARIABLES)
def test_variables_become_constants(kind, tmp_path):
    v1, table, rows = tf.compat.v1, np.arange(12, dtype="float32").reshape(4, 3), np.int32([3, 0])
    with tf.Graph().as_default(), v1.Session() as session:
        x, variable = v1.placeholder(tf.int32, [2]), v1.Variable(table, use_resource=kind == "resource")
        y = tf.gather(variable, x) + tf.reduce_max(variable)
        y += tf.cast(v1.is_variable_initialized(variable), y.dtype)
        if kind == "resource":
            with tf.control_dependencies([tf.raw_ops.DisableCopyOnRead(resource=variable.handle)]):
                y += variable.gather_nd(x[:, None]) * tf.cast(
                    tf.raw_ops.VariableShape(input=variable.handle)[0], y.dtype
                )
        session.run(variable.initializer)
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
        expected = session.run(y, {x: rows})

    path = tmp_path / "model" / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    graph = saved.meta_graphs[0].graph_def
    for node in graph.node:
        node.op = "Variable" if (kind, node.op) == ("oldest", "VariableV2") else node.op
    path.write_bytes(saved.SerializeToString())
    assert VARIABLES[kind] <= ops_of(graph)
    assert_matches(tvm_bn.compile(path.parent)(rows), expected)
