"""PaddleSeg."""

from paddleseg import models
from paddleseg.models import backbones

from bench.zoo.case import Case, CaseRegistry, make_image_factory

MODELS = CaseRegistry()
CLASSES = 5


@MODELS.register
def build_unet():
    return Case(models.UNet(CLASSES), make_image_factory(1, 32, step=16))


@MODELS.register
def build_bisenet_v2():
    return Case(models.BiSeNetV2(CLASSES), make_image_factory(2, 64))


@MODELS.register
def build_fast_scnn():
    return Case(models.FastSCNN(CLASSES), make_image_factory(2, 128))


@MODELS.register
def build_deeplab_v3p():
    model = models.DeepLabV3P(CLASSES, backbones.ResNet18_vd(output_stride=16))
    return Case(model, make_image_factory(2, 64))


@MODELS.register
def build_pp_liteseg():
    return Case(models.PPLiteSeg(CLASSES, backbones.STDC1()), make_image_factory(2, 64))


@MODELS.register
def build_segformer():
    return Case(
        models.SegFormer(CLASSES, backbones.MixVisionTransformer_B0(), 64),
        make_image_factory(2, 64),
    )


@MODELS.register
def build_ocrnet():
    model = models.OCRNet(CLASSES, backbones.HRNet_W18_Small_V1(), [0], 64, 32)
    return Case(model, make_image_factory(2, 64))
