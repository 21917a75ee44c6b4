"""The container of the networks that train from scratch."""

from typing import cast

from torch import Tensor, nn


class SmallNet(nn.Module):
    """Feature layers, pooling and a linear classifier, with the interface of a timm model."""

    def __init__(self, layers: list[nn.Module], pool: nn.Module, classifier: nn.Linear):
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.pool = pool
        self.classifier = classifier

    def forward_features(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.layers(x))

    def forward_head(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.classifier(self.pool(x).flatten(1)))

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))
