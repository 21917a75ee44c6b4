"""One small member of each timm family that docs/coverage.md lists, and its input size."""

CNNS = {
    "ResNet": ("resnet18", 64),
    "ResNeXt": ("resnext26ts", 64),
    "SE-ResNet": ("seresnet18", 64),
    "RegNet": ("regnety_002", 64),
    "NF-RegNet": ("nf_regnet_b0", 64),
    "DenseNet": ("densenet121", 64),
    "MobileNetV2": ("mobilenetv2_100", 96),
    "MobileNetV3": ("mobilenetv3_large_100", 96),
    "MobileNetV4": ("mobilenetv4_conv_small", 96),
    "EfficientNet": ("efficientnet_b0", 96),
    "EfficientNetV2 (TensorFlow port)": ("tf_efficientnetv2_b0", 96),
    "ConvNeXt": ("convnext_atto", 64),
    "ConvNeXt V2": ("convnextv2_atto", 64),
    "GhostNet": ("ghostnet_050", 96),
    "HGNetV2": ("hgnetv2_b0", 96),
    "RepVGG": ("repvgg_a0", 64),
}
TRANSFORMERS = {
    "ViT": ("vit_tiny_patch16_224", 64),
    "DeiT": ("deit_tiny_distilled_patch16_224", 64),
    "MobileViT": ("mobilevit_xxs", 128),
    "FastViT": ("fastvit_t8", 64),
    "EdgeNeXt": ("edgenext_xx_small", 96),
}
FAMILIES = CNNS | TRANSFORMERS
