"""Families in which no operator has a decomposition: detection, sequences, graphs, I/O."""

from __future__ import annotations

import numpy as np

from sot.backend.ops.op_def import Args, select_all_args, select_args_from
from sot.backend.ops.registry import register_opaque_op
from sot.ir.function_graph import Variable


def _build_box_count_examples(args: Args) -> dict[Variable, np.ndarray]:
    """Return counts of boxes per image that add up to the number of boxes."""
    if type(args[2]) is not Variable:
        return {}
    box_counts = np.zeros(args[2].meta.shape, args[2].meta.dtype)
    box_counts.flat[:1] = args[1].meta.shape[:1]
    return {args[2]: box_counts}


# Detection.
register_opaque_op("roi_align roi_pool psroi_pool", example_values=_build_box_count_examples)
register_opaque_op(
    """bipartite_match collect_fpn_proposals decode_jpeg distribute_fpn_proposals generate_proposals
    nms legacy.distribute_fpn_proposals legacy.generate_proposals_v2""",
    shape_args=select_all_args,
)
register_opaque_op(
    "matrix_nms multiclass_nms3 legacy.matrix_nms legacy.multiclass_nms3", is_decoder=True
)
# Detection libraries still call these. A legacy operator without a row is assumed to be stateful.
register_opaque_op(
    """legacy.anchor_generator legacy.argsort legacy.box_coder legacy.elu legacy.gelu
    legacy.hard_sigmoid legacy.hard_swish legacy.mish legacy.prior_box legacy.relu6
    legacy.softmax"""
)

# Sequences.
register_opaque_op("edit_distance warpctc warprnnt", needs_positive_integers=True)
register_opaque_op("viterbi_decode", needs_positive_integers=True, is_decoder=True)
register_opaque_op("ctc_align", shape_args=select_all_args)

# Message passing on graphs.
register_opaque_op("reindex_graph segment_pool", shape_args=select_all_args)
register_opaque_op("send_u_recv", shape_args=select_args_from(3))
register_opaque_op("send_ue_recv", shape_args=select_args_from(4))

# Communication, files, and the state of the process.
register_opaque_op(
    """all_gather all_reduce all_to_all assert barrier broadcast check_numerics coalesce_tensor
    comm_init_all disable_check_model_nan_inf enable_check_model_nan_inf global_gather
    global_scatter load load_combine mp_allreduce_sum partial_allgather partial_recv partial_send
    print read_file recv_v2 reduce reduce_scatter run_program save save_combine send_v2
    sync_batch_norm sync_calc_stream sync_comm_stream""",
    is_stateful=True,
)
