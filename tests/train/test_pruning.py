import pytest
import torch

from dnnpipe.train.pruning import list_prunable_blocks, prune_channels
from tests.torch_helpers import build_model, create_random_classifier


@pytest.mark.parametrize("architecture", ["mobilenetv3_small_100", "mobilenetv2_050"])
def test_pruning_removes_the_channels_that_no_layer_reads(architecture):
    model = create_random_classifier(architecture, 64, 64)
    blocks = list_prunable_blocks(model)
    channel_counts = [block.conv_pw.out_channels for block in blocks]
    with torch.no_grad():
        for block in blocks:
            is_unread = torch.arange(block.conv_pw.out_channels) % 3 > 0
            block.conv_pwl.weight[:, is_unread] = 0
            if hasattr(block.se, "conv_reduce"):
                block.se.conv_reduce.weight[:, is_unread] = 0
    images = torch.rand(8, 3, 64, 64, generator=torch.Generator().manual_seed(0)) * 255
    expected = model(images)

    prune_channels(model, 0.5, images.split(4))
    torch.testing.assert_close(model(images), expected, atol=1e-3, rtol=1e-3)
    assert len(blocks) > 4
    for block, count in zip(blocks, channel_counts, strict=True):
        assert abs(len(block.conv_dw.weight) - count / 2) <= 8
    assert build_model(model)[0].metadata.architecture == architecture


@pytest.mark.parametrize("architecture", ["cnn", "test_resnet", "mixnet_s"])
def test_blocks_with_other_layers_are_not_prunable(architecture):
    assert not list_prunable_blocks(create_random_classifier(architecture, 64, 64))
