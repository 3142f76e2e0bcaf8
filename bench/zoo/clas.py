"""PaddleClas."""

import paddle
from paddleclas.ppcls.arch import backbone
from paddleclas.ppcls.arch.backbone.legendary_models.swin_transformer import SwinTransformer
from paddleclas.ppcls.arch.backbone.model_zoo.convnext import ConvNeXt
from paddleclas.ppcls.arch.backbone.model_zoo.vision_transformer import VisionTransformer

from bench.zoo.case import Case, CaseRegistry, make_image_factory

MODELS = CaseRegistry()


def make_square_image_factory(batch, side):
    return lambda shape_index: (paddle.randn([batch + shape_index, 3, side, side]),)


@MODELS.register
def build_pp_lcnet():
    return Case(backbone.PPLCNet_x0_5(class_num=10), make_image_factory(2, 96))


@MODELS.register
def build_efficientnet():
    return Case(backbone.EfficientNetB0(class_num=10), make_image_factory(2, 64))


@MODELS.register
def build_ghostnet():
    return Case(backbone.GhostNet_x0_5(class_num=10), make_image_factory(2, 64))


@MODELS.register
def build_convnext():
    return Case(
        ConvNeXt(class_num=10, depths=[1, 1, 3, 1], dims=[32, 64, 128, 256]),
        make_image_factory(2, 96),
    )


@MODELS.register
def build_vit():
    model = VisionTransformer(128, 16, class_num=10, embed_dim=192, depth=4, num_heads=3)
    return Case(model, make_square_image_factory(4, 128))


@MODELS.register
def build_swin():
    sizes = {"embed_dim": 48, "depths": [2, 2, 2], "num_heads": [2, 4, 8], "window_size": 7}
    return Case(
        SwinTransformer(img_size=112, class_num=10, **sizes), make_square_image_factory(2, 112)
    )


@MODELS.register
def build_mobilevit():
    return Case(backbone.MobileViT_XXS(class_num=10), make_image_factory(2, 128, step=64))


@MODELS.register
def build_pvt_v2():
    return Case(backbone.PVT_V2_B0(class_num=10), make_image_factory(2, 96))
