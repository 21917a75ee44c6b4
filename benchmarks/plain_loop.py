"""The baseline: OpenCV's usual way to classify files. Usage: plain_loop.py MODEL.onnx FILE..."""

import sys
from collections.abc import Iterable, Iterator

import cv2


def classify_images(
    net: cv2.dnn.Net, sources: Iterable, input_size: int = 224, *, is_gray: bool = False
) -> Iterator[int]:
    """Yield the class index of each path or array in `sources`."""
    read_flag = cv2.IMREAD_GRAYSCALE if is_gray else cv2.IMREAD_COLOR
    for source in sources:
        image = cv2.imread(source, read_flag) if isinstance(source, str) else source
        net.setInput(cv2.dnn.blobFromImage(image, size=(input_size, input_size), crop=True))
        yield int(net.forward().argmax())


def main() -> None:
    model_path, *paths = sys.argv[1:]
    for class_index in classify_images(cv2.dnn.readNet(model_path), paths):
        print(class_index)


if __name__ == "__main__":
    main()
