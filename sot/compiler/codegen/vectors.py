"""Vector loops, strided loads and in-register shuffles."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from sot.compiler.codegen.builder import Index, IRBuilder, IRPointer, IRValue
from sot.ir.dtype import DType

_GROUP_BYTES = 16  # shuffles are cheap within a 128-bit group, and of whole groups


def emit_vector_loop(
    builder: IRBuilder,
    count: Index,
    lanes: int,
    emit_body: Callable[[Index, IRValue | None], None],
    tails: Collection[int] | None = None,
) -> None:
    """Emit a loop that calls `emit_body(start, mask)` for each vector of `count` elements.

    Modulo `lanes`, `count` is 0 or one of `tails`, if those are known.
    """
    if isinstance(count, int):
        tails = [count]
    if tails is not None:
        tails = {tail % lanes for tail in tails} - {0}
    if tails == set():
        with builder.for_range(0, count, lanes) as start:
            emit_body(start, None)
    elif builder.target.level == "avx512":  # masking is free, so the loop needs no remainder
        with builder.for_range(0, count, lanes) as start:
            emit_body(start, builder.make_prefix_mask(count - start, lanes))
    else:
        full_count = count // lanes * lanes
        if full_count != 0:
            emit_vector_loop(builder, full_count, lanes, emit_body, tails=())
        with builder.for_range(full_count, count, lanes):
            tail_count = min(tails) if tails and len(tails) == 1 else count - full_count
            emit_body(full_count, builder.make_prefix_mask(tail_count, lanes))


def fill_zeros(builder: IRBuilder, pointer: IRPointer, count: Index) -> None:
    """Store `count` zeros at `pointer`, rounded up to whole vectors."""
    lanes = builder.target.get_lane_count(pointer.dtype)
    with builder.for_range(0, count, lanes) as offset:
        builder.store(pointer + offset, builder.constant(0, pointer.dtype, lanes))


def load_strided(
    builder: IRBuilder, pointer: IRPointer, stride: Index, lanes: int, mask: IRValue | None
) -> IRValue:
    """Load `lanes` elements that are `stride` apart, with a gather unless `stride` is 1."""
    if stride == 1:
        return builder.load(pointer, lanes, mask)
    return builder.gather(
        pointer, builder.constant_vector(range(lanes), DType.INT64) * stride, mask
    )


def transpose_vectors(builder: IRBuilder, rows: Sequence[IRValue]) -> list[IRValue]:
    """Transpose the square matrix whose rows are the vectors `rows`."""
    group_size = _GROUP_BYTES // rows[0].dtype.itemsize
    blocks = []
    for first in range(0, len(rows), group_size):
        block = list(rows[first : first + group_size])
        for _ in range(group_size.bit_length() - 1):
            pairs = zip(block[: group_size // 2], block[group_size // 2 :], strict=True)
            block = [half for pair in pairs for half in _interleave_lanes(builder, *pair)]
        blocks.append(block)
    result = list(rows)
    for lane in range(group_size):
        column = [block[lane] for block in blocks]
        for _ in range(len(column).bit_length() - 1):
            deinterleaved = [
                _deinterleave_groups(builder, *pair)
                for pair in zip(column[::2], column[1::2], strict=True)
            ]
            column = [even for even, _ in deinterleaved] + [odd for _, odd in deinterleaved]
        result[lane::group_size] = column
    return result


def load_deinterleaved(
    builder: IRBuilder, records: IRPointer, field_count: int, count: Index | None
) -> list[IRValue]:
    """Load one vector of `records`, or only `count` of them, and return a vector per field.

    `field_count` is odd, so each lane position of the loaded vectors holds every field exactly
    once. Blends that rotate the vectors by a per-lane amount then collect each field.
    """
    lanes = builder.target.get_lane_count(records.dtype)
    loaded = []
    for start in range(0, field_count * lanes, lanes):
        mask = (
            None if count is None else builder.make_prefix_mask(count * field_count - start, lanes)
        )
        loaded.append(builder.load(records + start, lanes, mask))
    inverse = pow(lanes, -1, field_count)
    for bit in range((field_count - 1).bit_length()):
        lane_indices = [i + lanes * (-i * inverse % field_count >> bit & 1) for i in range(lanes)]
        loaded = [
            builder.shuffle(v, loaded[(i + 2**bit) % field_count], lane_indices)
            for i, v in enumerate(loaded)
        ]
    orders = [
        [(i * field_count + field) % lanes for i in range(lanes)] for field in range(field_count)
    ]
    return [
        builder.shuffle(loaded[i * inverse % field_count], None, order)
        for i, order in enumerate(orders)
    ]


def reduce_rows(builder: IRBuilder, rows: Sequence[IRValue]) -> IRValue:
    """Return the vector whose lane `i` is the horizontal sum of `rows[i]`."""
    group_size = _GROUP_BYTES // rows[0].dtype.itemsize
    sums = []
    for first in range(0, len(rows), group_size):
        block = list(rows[first : first + group_size])
        while half := len(block) // 2:
            pairs = zip(block[:half], block[half:], strict=True)
            block = [
                low + high for low, high in (_interleave_lanes(builder, *pair) for pair in pairs)
            ]
        sums += block
    while len(sums) > 1:
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [
            even + odd for even, odd in (_deinterleave_groups(builder, *pair) for pair in pairs)
        ]
    return sums[0]


def _interleave_lanes(builder: IRBuilder, x: IRValue, y: IRValue) -> tuple[IRValue, IRValue]:
    """Interleave the low halves of each group of `x` and `y`, and likewise the high halves."""
    group_size = _GROUP_BYTES // x.dtype.itemsize
    low = [
        i // group_size * group_size + i % group_size // 2 + i % 2 * x.lanes for i in range(x.lanes)
    ]
    return builder.shuffle(x, y, low), builder.shuffle(
        x, y, [lane + group_size // 2 for lane in low]
    )


def _deinterleave_groups(builder: IRBuilder, x: IRValue, y: IRValue) -> tuple[IRValue, IRValue]:
    """Return the even-numbered groups of `x` and `y`, and the odd-numbered groups."""
    group_size = _GROUP_BYTES // x.dtype.itemsize
    even = [i // group_size * 2 * group_size + i % group_size for i in range(x.lanes)]
    return builder.shuffle(x, y, even), builder.shuffle(x, y, [lane + group_size for lane in even])
