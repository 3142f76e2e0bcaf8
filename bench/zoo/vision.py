"""`paddle.vision`, which comes with Paddle."""

from paddle.vision import models

from bench.zoo.case import Case, CaseRegistry, make_image_factory

MODELS = CaseRegistry()


@MODELS.register
def build_resnet50():
    return Case(models.resnet50(num_classes=10), make_image_factory(2, 64))


@MODELS.register
def build_mobilenet_v2():
    return Case(models.mobilenet_v2(scale=0.5, num_classes=10), make_image_factory(2, 64))


@MODELS.register
def build_shufflenet_v2():
    return Case(models.shufflenet_v2_x0_5(num_classes=10), make_image_factory(2, 96))


@MODELS.register
def build_squeezenet():
    return Case(models.squeezenet1_1(num_classes=10), make_image_factory(1, 96))


@MODELS.register
def build_densenet121():
    return Case(models.densenet121(num_classes=10), make_image_factory(2, 64))


@MODELS.register
def build_inception_v3():
    return Case(models.inception_v3(num_classes=10), make_image_factory(2, 107))
