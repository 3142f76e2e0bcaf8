"""Postprocessing operators of detectors and taggers, whose output shapes are data-dependent."""

import paddle
import pytest
from differential import assert_matches_eager, compare_full_graph_with_eager
from paddle.vision.ops import matrix_nms

import sot
from sot.diagnostics.reasons import Reason


def run_multiclass_nms(boxes, scores):
    limits = ("score_threshold", 0.5, "nms_top_k", 9, "keep_top_k", 50, "background_label", -1)
    return paddle._legacy_C_ops.multiclass_nms3(boxes.cumsum(-1), scores * 2, None, *limits)


def run_matrix_nms(boxes, scores):
    return matrix_nms(boxes.cumsum(-1), scores * 2, 0.5, 0.1, 9, 50, return_index=True)


def generate_detections(detect):
    """Yield the results of `detect` for many, no and few detections, then at other batch sizes."""
    for batch, confidence in ((2, 1), (2, 0), (2, 0.3), (3, 1), (4, 0), (5, 0.3)):
        yield detect(paddle.rand([batch, 12, 4]), paddle.rand([batch, 3, 12]) * confidence)


@pytest.mark.parametrize("detect", [run_multiclass_nms, run_matrix_nms])
def test_returned_detections_do_not_break_graph(detect):
    assert (
        assert_matches_eager(
            lambda jit: generate_detections(jit(detect)), full_graph=True
        ).translations
        == 2
    )


@pytest.mark.parametrize("use", [len, lambda x: x.shape, lambda x: x + 1, paddle.Tensor.numpy])
def test_use_of_data_dependent_result_breaks_graph(use):
    def detect(boxes, scores):
        return use(run_multiclass_nms(boxes, scores)[0])

    assert_matches_eager(lambda jit: generate_detections(jit(detect)))
    report = sot.explain(detect)(paddle.rand([2, 12, 4]), paddle.rand([2, 3, 12]))
    assert report.breaks[0].reason in (Reason.VALUE_DEPENDENT_SHAPE, Reason.TENSOR_VALUE)


@compare_full_graph_with_eager
def test_viterbi_path_length_follows_longest_sequence(jit):
    decode = jit(paddle.text.ViterbiDecoder(paddle.randn([5, 5])))
    for lengths in ([6, 2], [3, 1], [4, 4]):
        yield decode(paddle.randn([2, 6, 5]), paddle.to_tensor(lengths))
