"""fastai's `fine_tune`, as its tutorial teaches it, on the network that dnnpipe fine-tunes.

After each epoch it prints its test accuracy and the seconds that it has spent on testing so far, as
plain_training.py does. It needs `pip install fastai`.
"""

import argparse
import time
from pathlib import Path

from fastai.vision.all import (
    Callback,
    ImageDataLoaders,
    Resize,
    accuracy,
    aug_transforms,
    set_seed,
    vision_learner,
)


class ReportCallback(Callback):
    order = 100  # After the metrics are recorded.
    test_seconds = 0.0

    def before_validate(self) -> None:
        self.start_time = time.perf_counter()

    def after_epoch(self) -> None:
        self.test_seconds += time.perf_counter() - self.start_time
        print(self.recorder.values[-1][-1], self.test_seconds, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, default=224)
    options = parser.parse_args()

    set_seed(options.seed)
    loaders = ImageDataLoaders.from_folder(
        options.data,
        valid="test",
        item_tfms=Resize(options.size),
        batch_tfms=aug_transforms(),
        bs=32,
        num_workers=0,
    )
    learner = vision_learner(
        loaders, "mobilenetv3_large_100.ra_in1k", metrics=accuracy, cbs=ReportCallback()
    )
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(options.epochs)


if __name__ == "__main__":
    main()
