import cv2
import numpy as np

from dnnpipe.reporting.plots import is_own_plot, plot_training_curves
from dnnpipe.runs.history import EpochMetrics
from tests.helpers import encode_image


def test_gradient_norm_legend_fits_inside_the_image():
    gradient_norms = {"backbone.blocks.10.1": 0.5, "classifier": 0.01}
    epochs = [EpochMetrics(epoch, 1, 0.5, 1, 0.5, 1, 0.1, gradient_norms) for epoch in (1, 2)]
    png = plot_training_curves(epochs)
    pixels = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR)
    assert (pixels[:, -10:] == 255).all()
    assert is_own_plot(png)
    assert not is_own_plot(encode_image(pixels))
