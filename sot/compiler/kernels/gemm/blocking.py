"""Chooses the register tile (MR x NR) and the cache blocks (MC, NC, KC) of a GEMM."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from sot.compiler.jit.target import Target
from sot.compiler.kernels.operands import CACHE_LINE_BYTES, ceil_div, choose_block_size, round_up
from sot.ir.dtype import DType

_MAX_MR = 8  # each row of a register tile needs a general-purpose register
_MAX_NR_VECTORS = 16
_FMA_LATENCY = 4
_PREFETCH_STREAMS = 8  # concurrent streams that the hardware prefetcher tracks well
_SMALL_K = 32
_MAX_UNPACKED_TILES = 2  # packing a block of B is profitable if more tiles read it
_MAX_K_BLOCKS = 64  # bounds the rounding error of a sum


class GemmStrategy(enum.Enum):
    PACKED = "each block of B is packed into a panel"
    IN_PLACE = "B is read without packing"
    DOT = "A and B are read without packing, vectorized along K"


@dataclass(frozen=True)
class GemmBlocking:
    """The strategy and the BLIS blocking parameters of one GEMM."""

    strategy: GemmStrategy
    lanes: int
    mr: int
    nr_vectors: int
    mc: int  # a multiple of `mr`
    nc: int  # a multiple of `nr`
    kc: int
    prefetches_b: bool  # the next block of B is prefetched during the microkernel calls

    @property
    def nr(self) -> int:
        return self.nr_vectors * self.lanes


def choose_blocking(
    target: Target,
    dtype: DType,
    sizes: tuple[int, int, int],
    leading_dim: int | None = None,
    is_k_contiguous: bool = False,
    is_indirect: bool = False,
) -> GemmBlocking:
    """Return the blocking for a GEMM of `sizes` (M, N, K).

    `leading_dim` is the row stride of B, or None if its rows are not contiguous. `is_k_contiguous`
    means that A and B are both contiguous along K, and `is_indirect` that A is read through offset
    tables.
    """
    m, n, k = (max(size, 1) for size in sizes)
    lanes, itemsize = target.get_lane_count(dtype), dtype.itemsize
    # For small M, a horizontal sum per row costs less than transposing B.
    if is_k_contiguous and m <= min(_MAX_MR, max(1, k // lanes)):
        limit = 4096 if m == 1 else target.l1_bytes // 2 // target.vector_bytes
        return GemmBlocking(
            GemmStrategy.DOT, lanes, 1, 1, m, lanes, choose_block_size(k, limit, lanes), False
        )
    is_large = n * k * itemsize > target.l2_bytes // 2
    prefetches_b = m > 2 and n * k * itemsize > target.l2_bytes // 8
    # For small M, few tiles issue prefetches, and bandwidth is highest with few column streams.
    is_streaming = leading_dim is None and m < 64 and is_large
    prefetches_b |= is_streaming
    max_mr = _MAX_MR - (is_indirect and prefetches_b)
    max_nr_vectors = (
        (m // 32 + 2) * CACHE_LINE_BYTES // target.vector_bytes if is_streaming else _MAX_NR_VECTORS
    )
    needs_mask_register = leading_dim is not None and n % lanes > 0 and target.level != "avx512"
    mr, nr_vectors = choose_register_tile(
        target, m, ceil_div(n, lanes), (max_mr, max_nr_vectors), needs_mask_register
    )
    nr = nr_vectors * lanes
    if leading_dim is not None and m <= _MAX_MR and is_large and n > 2 * nr:
        # Bandwidth is highest when a few whole rows of B are streamed at a time.
        streaming_kc = max(_PREFETCH_STREAMS, ceil_div(k, _MAX_K_BLOCKS))
        streaming_nc = choose_block_size(n, target.l2_bytes // 4 // (m * itemsize), nr)
        streaming_mc = round_up(m, mr)
        return GemmBlocking(
            GemmStrategy.IN_PLACE,
            lanes,
            mr,
            nr_vectors,
            streaming_mc,
            streaming_nc,
            streaming_kc,
            False,
        )
    mc, nc, kc = _choose_cache_blocks(target, itemsize, (m, n, k), (mr, nr), is_streaming)
    is_wide = n * itemsize >= (16 if leading_dim is None else 8) * CACHE_LINE_BYTES
    if k <= _SMALL_K and is_wide and m * n * itemsize > target.l2_bytes:
        # Stores dominate the arithmetic, unless few output rows are written at a time.
        mc, prefetches_b = round_up(2 * _PREFETCH_STREAMS, mr), False
    strategy = GemmStrategy.PACKED
    if leading_dim is not None:
        is_compact = leading_dim <= nr or leading_dim * k * itemsize <= target.l1_bytes // 2
        if is_compact or m <= mr * _MAX_UNPACKED_TILES:
            strategy = GemmStrategy.IN_PLACE
    return GemmBlocking(strategy, lanes, mr, nr_vectors, mc, nc, kc, prefetches_b)


def _choose_cache_blocks(
    target: Target,
    itemsize: int,
    sizes: tuple[int, int, int],
    tile: tuple[int, int],
    is_streaming: bool,
) -> tuple[int, int, int]:
    """Return (MC, NC, KC) such that a panel of B fits in L1 and a block of A in L2."""
    (m, n, k), (mr, nr) = sizes, tile
    max_kc = min(256, max(96, target.l1_bytes * 2 // 3 // (nr * itemsize)))
    if k <= max_kc * 5 // 4:
        n, l2_budget = round_up(n, nr), target.l2_bytes // 2
    else:
        # The rounding error of a long sum is smallest when KC grows as the square root of K.
        k = choose_block_size(k, max(max_kc, math.isqrt(2 * k)), target.vector_bytes // itemsize)
        n = nr if is_streaming else choose_block_size(n, 256, nr)
        l2_budget = target.l2_bytes // 4  # the partial sums also occupy L2
    return choose_block_size(m, l2_budget // (max(k, 128) * itemsize), mr), n, k


def choose_register_tile(
    target: Target,
    rows: int,
    vectors: int,
    max_tile: tuple[int, int] = (_MAX_MR, _MAX_NR_VECTORS),
    reserved_registers: int = 0,
) -> tuple[int, int]:
    """Return the (MR, NR in vectors) that covers `rows` by `vectors` in the fewest cycles.

    The tile is at most `max_tile`, and leaves `reserved_registers` vector registers free.
    """

    def estimate_cycles(tile: tuple[int, int]) -> float:
        return sum(
            row_count * column_count * _estimate_step_cycles(height, width)
            for height, row_count in _count_tiles(rows, tile[0])
            for width, column_count in _count_tiles(vectors, tile[1])
        )

    candidates = [
        (height, width)
        for height in range(1, min(rows, max_tile[0]) + 1)
        for width in range(1, min(vectors, max_tile[1]) + 1)
        if height * width + (width if height > 1 else 0) + 1 + reserved_registers
        <= target.register_count
    ]
    return min(candidates, key=estimate_cycles)


def _count_tiles(size: int, tile_size: int) -> list[tuple[int, int]]:
    """Return (size, count) for the full tiles that cover `size`, and for the edge tile."""
    return [(tile_size, size // tile_size), (size % tile_size, int(size % tile_size > 0))]


def _estimate_step_cycles(rows: int, vectors: int) -> float:
    """Estimate the cycles of one K iteration on a core with two FMA units and two load ports."""
    loads = rows + vectors
    return max(rows * vectors / 2, loads / 2, _FMA_LATENCY) + 0.1 * loads + 0.1 * vectors
