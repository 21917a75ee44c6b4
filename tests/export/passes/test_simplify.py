import numpy as np

from dnnpipe.export.passes.base import run_passes
from dnnpipe.export.passes.simplify import SIMPLIFY_PASSES
from tests.export.helpers import list_operators, parse_model, run_model

BLOB = np.arange(20, dtype=np.float32).reshape(5, 1, 2, 2)


def simplify_block(body, **initializers):
    """The simplified model, after checking that its output is unchanged."""
    signature = "block (float[N, 1, 2, 2] input) => (float[N, 4] output)"
    model = parse_model(f"{signature} {{ {body} }}", **initializers)
    expected = run_model(model, BLOB)
    run_passes(model, SIMPLIFY_PASSES)
    np.testing.assert_allclose(run_model(model, BLOB), expected, rtol=1e-6)
    return model


def test_shape_arithmetic_is_folded_and_the_batch_stays_dynamic():
    model = simplify_block("""
        batch_size = Shape <end = 1> (input)
        width = Constant <value = int64[1] {4}> ()
        shape = Concat <axis = 0> (batch_size, width)
        copy = Identity(input)
        output = Reshape(copy, shape)
    """)
    assert list_operators(model) == ["Reshape"]
    assert model.graph[0].inputs[1].const_value.numpy().tolist() == [-1, 4]


def test_scalar_multiplier_is_folded_into_the_weights():
    model = simplify_block(
        "rows = Flatten(input) product = MatMul(rows, weights) output = Mul(product, factor)",
        weights=np.eye(4, dtype=np.float32),
        factor=np.array(0.5, np.float32),
    )
    assert list_operators(model) == ["Flatten", "MatMul"]
    assert model.graph.outputs[0].name == "output"


def test_node_that_only_a_subgraph_consumes_is_kept():
    model = simplify_block("""
        rows = Flatten(input)
        unused = Neg(rows)
        condition = Constant <value = bool {1}> ()
        output = If <
            then_branch = positive () => (float[N, 4] kept) { kept = Abs(rows) },
            else_branch = negative () => (float[N, 4] negated) { negated = Neg(rows) }
        > (condition)
    """)
    assert list_operators(model) == ["Flatten", "If"]
