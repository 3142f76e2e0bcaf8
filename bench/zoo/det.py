"""PaddleDetection: whole detectors, with their post-processing and, in training, their losses."""

import paddle
from ppdet.core import workspace

from bench.zoo.case import Case, CaseRegistry, make_image_factory

MODELS = CaseRegistry()
CLASSES = 4
NMS = {"name": "MultiClassNMS", "keep_top_k": 20, "score_threshold": 0.001, "nms_top_k": 100}


def build_detector_case(architecture, side, ragged=False, **config):
    """Build a case for `architecture`. With `ragged`, targets are lists of per-image tensors."""
    workspace.merge_config({"num_classes": CLASSES, **config})
    model = workspace.create(architecture)
    # With small activations the scores tie, and rounding decides the order of the boxes.
    return Case(
        model, lambda shape_index: (make_batch(side, shape_index, ragged),), calibration_calls=5
    )


def make_batch(side, shape_index, ragged):
    (image,) = make_image_factory(2, side)(shape_index)
    count, _, height, width = image.shape
    corners = paddle.rand([count, 3, 2]) * side / 2
    batch = {
        "image": image,
        "im_shape": paddle.to_tensor([[height, width]] * count, "float32"),
        "scale_factor": paddle.ones([count, 2]),
        "gt_bbox": paddle.concat([corners, corners + side / 3], axis=-1),
        "gt_class": paddle.randint(0, CLASSES, [count, 3, 1], "int32" if ragged else "int64"),
        "im_id": paddle.arange(count)[:, None],
        "pad_gt_mask": paddle.ones([count, 3, 1]),
        "pad_mask": paddle.ones([count, height, width]),
        "is_crowd": paddle.zeros([count, 3, 1], "int32"),
    }
    if ragged:
        batch |= {key: batch[key].unbind() for key in ("gt_bbox", "gt_class", "is_crowd")}
    return batch | {"epoch_id": 0}


@MODELS.register
def build_ppyoloe():
    return build_detector_case(
        "YOLOv3",
        96,
        depth_mult=0.33,
        width_mult=0.25,
        YOLOv3={
            "backbone": "CSPResNet",
            "neck": "CustomCSPPAN",
            "yolo_head": "PPYOLOEHead",
            "post_process": None,
        },
        CSPResNet={"return_idx": [1, 2, 3], "use_large_stem": True},
        CustomCSPPAN={"out_channels": [768, 384, 192], "act": "swish", "spp": True},
        PPYOLOEHead={"nms": NMS},
    )


@MODELS.register
def build_yolox():
    return build_detector_case(
        "YOLOX",
        96,
        depth_mult=0.33,
        width_mult=0.25,
        YOLOX={"input_size": [96, 96], "size_range": [3, 3]},
        CSPDarkNet={"arch": "X", "return_idx": [2, 3, 4]},
        YOLOXHead={"nms": NMS | {"score_threshold": 0.0}, "assigner": "SimOTAAssigner"},
    )


@MODELS.register
def build_detr():
    return build_detector_case(
        "DETR",
        96,
        ragged=True,
        hidden_dim=64,
        DETR={"backbone": "MobileNet", "transformer": "DETRTransformer", "detr_head": "DETRHead"},
        MobileNet={"scale": 0.5, "with_extra_blocks": False, "feature_maps": [13]},
        DETRTransformer={
            "num_queries": 20,
            "num_encoder_layers": 2,
            "num_decoder_layers": 2,
            "dim_feedforward": 256,
        },
        DETRLoss={"loss_coeff": {"class": 1, "bbox": 5, "giou": 2, "no_object": 0.1}},
        DETRBBoxPostProcess={"num_top_queries": 20},
    )


@MODELS.register
def build_retinanet():
    overlaps = {"positive_overlap": 0.5, "negative_overlap": 0.4}
    return build_detector_case(
        "RetinaNet",
        96,
        ragged=True,
        RetinaNet={"backbone": "ResNet", "neck": "FPN", "head": "RetinaHead"},
        ResNet={"depth": 18, "freeze_at": -1, "freeze_norm": False, "return_idx": [1, 2, 3]},
        FPN={"out_channel": 64, "extra_stage": 0},
        RetinaHead={
            "conv_feat": {"name": "RetinaFeat", "feat_in": 64, "feat_out": 64, "num_convs": 2},
            "anchor_generator": {"name": "RetinaAnchorGenerator", "strides": [8, 16, 32]},
            "bbox_assigner": {"name": "MaxIoUAssigner", **overlaps},
            "loss_class": "FocalLoss",
            "loss_bbox": "SmoothL1Loss",
            "nms": NMS,
        },
    )


@MODELS.register
def build_picodet():
    shared = {"use_se": True, "share_cls_reg": True}
    return build_detector_case(
        "PicoDet",
        128,
        PicoDet={"backbone": "LCNet", "neck": "LCPAN", "head": "PicoHeadV2"},
        LCNet={"scale": 0.75, "feature_maps": [3, 4, 5]},
        LCPAN={"out_channels": 96, "num_features": 3},
        PicoHeadV2={
            "conv_feat": {"name": "PicoFeat", "feat_in": 96, "num_fpn_stride": 3, **shared},
            "fpn_stride": [8, 16, 32],
            "reg_max": 7,
            "loss_class": "VarifocalLoss",
            "nms": NMS,
        },
    )
