"""Whether the weights of a backbone that dnnpipe would choose by itself can be had."""

from dnnpipe.errors import ModelFileError
from dnnpipe.utils.logging import logger


def try_loading_weights(name: str) -> bool:
    """Download them if necessary. Returns whether they are available."""
    from dnnpipe.models import timm_backbone  # timm is slow to import.

    try:
        timm_backbone.resolve_pretrained_weights(name, None)
    except ModelFileError as error:
        logger.debug(error)
        return False
    return True


def load_small_photo_weights(name: str) -> bool:
    if not (is_available := try_loading_weights(name)):
        logger.warning(
            f"cannot download {name}, so `cnn` is trained from scratch instead, which is less "
            f"accurate. To train offline with it, give its model.safetensors as `weights`"
        )
    return is_available
