import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.data.image.resize import to_blob
from dnnpipe.export.passes.stem import SpaceToDepthStemPass
from tests.export.helpers import parse_model, run_model
from tests.helpers import create_scene

EVEN_SIZES = st.integers(4, 9).map(lambda half: 2 * half)
PADS = st.lists(st.integers(0, 3), min_size=4, max_size=4)


@given(EVEN_SIZES, EVEN_SIZES, st.integers(5, 8), PADS)
def test_output_is_unchanged(height, width, kernel_size, pads):
    kernel = np.random.default_rng(0).normal(size=(4, 3, kernel_size, kernel_size))
    model = parse_model(
        f"""stem (float[N, 3, {height}, {width}] centred) => (float[N, 4, H, W] output) {{
            output = Conv <strides = [2, 2], pads = {pads}> (centred, kernel)
        }}""",
        kernel=kernel.astype(np.float32),
    )
    blob = to_blob(create_scene(width, height)[None]) / 255
    expected = run_model(model, blob)
    SpaceToDepthStemPass()(model)
    assert len(model.graph) == 2 or min(pads[2:]) == 0
    np.testing.assert_allclose(run_model(model, blob), expected, atol=1e-4)
