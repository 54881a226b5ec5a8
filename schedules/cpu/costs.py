"""The constants of the cost model and of the schedules: one table for each kind of CPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """The defaults are for AVX2. Times are in cycles of one core."""

    # --- The microkernel. A step takes the longest of its multiply-adds, its loads and its latency, plus overheads.
    # Two FMA units with a latency of four cycles need this many independent accumulators.
    busy_accumulators: int = 8
    multiply_slots: int = 1
    load_overhead: float = 0.25
    step_overhead: int = 0
    # The slots that pass while L2 delivers a vector of weights. Where that is a whole line, low and wide tiles starve.
    delivery_slots: float = 0
    # Two multiply-adds start in a cycle, and the loads of a good tile add about a tenth.
    slots_per_cycle: float = 2.2
    # Whether all operands of a step need registers at once.
    loads_first: bool = False
    # Taller tiles would save under 2% of the loads and multiply-adds of a step.
    max_rows: int = 14
    max_vectors: int = 8
    # The tallest tile of a pool or a depthwise convolution.
    max_vector_rows: int = 8
    # LLVM unrolls a loop of this many dot products, and then holds the operands of several steps at once.
    unrolled_steps: int = 8

    # --- Loop order and packing.
    # Weights up to this size stay in L2 while rows pass by. If they do not, rows up to this size stay there instead.
    cached_weight_bytes: int = 512 << 10
    cached_input_bytes: int = 600 << 10
    # Each block of rows fetches all weights again. With fewer rows than this, that costs more than rows from L3 do.
    min_block_rows: int = 1
    # How much slower a microkernel is for each MB in its panel of weights, which crowds the rows out of L2.
    panel_penalty: float = 0
    # Fewer tiles of rows than this would be shared unevenly among threads.
    min_row_tiles: int = 4
    # Larger weights come from memory at full speed only in this many streams, unless they are prefetched.
    memory_streams: int = 4
    # A guess, which only ranks the other loop order after the one that suits the cache.
    other_order_penalty: float = 1.1
    # Half-precision weights that meet this many pixels are widened at compile time. With fewer, fetching dominates.
    min_pixels_to_widen: int = 64

    # --- Winograd, measured in ResNet-50: to fetch a vector of weights, and to take a vector through a transform.
    # A narrow vector comes in half the time of a line, but counting so would enlarge ResNet-50 by a fifth to gain 2%.
    fetch_cycles: float = 13
    transform_cycles: int = 16
    # The same from L2, and the most transformed weights that stay there beside a block of patches.
    cached_fetch_cycles: float = 1.5
    cached_transform_cycles: int = 6
    cached_winograd_bytes: int = 640 << 10
    # On vectors with fewer lanes than this, a transform costs all that it saves.
    narrowest_transform: int = 8

    # --- Threads. These are low, because a layer on one thread must fetch what the other threads have just written.
    parallel_elements: int = 1 << 13
    parallel_multiplies: int = 1 << 18
    # A dynamic kernel below these gets a parallel version too, if this many times its estimate would reach them.
    max_growth: int = 32
    # In multiply-adds: to store a result, and to fetch a weight.
    result_cost: int = 32
    fetch_cost: int = 16
    # Fewer tasks than this would be shared unevenly.
    min_tasks: int = 16

    # --- Vectors that go together: through a reduction over outer axes, Winograd's transforms, and a pool's line.
    strip_vectors: int = 4
    transform_vectors: int = 16
    window_vectors: int = 8

    # --- Prefetching. Each core requests this much of the next layers' weights; twice as much gains less.
    ahead_bytes: int = 256 << 10
    # A layer so long that it would request each line more often than this has little to gain.
    max_prefetch_repeats: int = 8
    # A tensor of this size is requested this far ahead of the tiles that sweep it, and so many lines of pixels more.
    swept_bytes: int = 6 << 20
    sweep_distance: int = 4 << 10
    sweep_lines: int = 2
    # More requests at once than this would stall for want of buffers, so they are spread over a tile's steps.
    prefetch_burst: int = 16

    # --- Batch norm. Waking the pool takes about as long as one core takes over this much data.
    parallel_bytes: int = 128 << 10
    # A group of channels is read twice, so it should fit L2, and its contiguous runs should fill a page.
    group_bytes: int = 1 << 20
    run_bytes: int = 4096
    # The work that the normalising pass gives a thread at a time.
    task_bytes: int = 64 << 10
    # Operands and a result that together exceed this go through main memory however large the cache is, since other
    # programs share it. Stores then bypass the cache, and the hardware prefetcher alone falls behind.
    uncached_bytes: int = 32 << 20
    prefetch_distance: int = 4 << 10
    # With this many partial sums, merging them is worth threads too, each taking groups of this many channels.
    threaded_merge: int = 1 << 14
    merge_group: int = 64


AVX2 = Costs()
AVX512 = Costs(delivery_slots=5.5, min_block_rows=224, panel_penalty=0.1, fetch_cycles=15, cached_fetch_cycles=3)
# Zen 4 takes two cycles over a 512-bit vector, so the same fetch costs half as much beside the arithmetic.
ZEN4 = Costs(fetch_cycles=7.5, cached_fetch_cycles=1.5)
# SSE and NEON.
VECTORS_128 = Costs(cached_fetch_cycles=0.75)
# V8 has no fused multiply-add, issues a step's loads before its arithmetic, and spends about 7 instructions on
# pointers, the counter and its check for interrupts. A taller depthwise tile spills at stride 2.
WASM = Costs(
    busy_accumulators=0, multiply_slots=2, load_overhead=1, step_overhead=7, loads_first=True, max_vector_rows=4
)
