"""Every number by which the compiler chooses between two ways to compute the same thing.

A *cost* is in simple vector instructions, of which a core issues about two in a cycle. Beside each
number stands the fact or the measurement that it follows from, and above each group the suite of
`benchmarks/` that a change to it shows in.
"""

# ---- What hardware takes, as costs. ----

LATENCY = 8  # Until a product or a sum can be read: four cycles.
GATHERED_LANE = 2  # A load and an insertion.
FOLDING = 12  # Of a vector's lanes: three shuffles and sums, each waiting for the last.
ROW = 2  # To begin one: its loop, its indices, and what is broadcast along it.
TRANSPOSING = 6  # For each vector of a square: its load, its store and its share of the shuffles.
MISS_PENALTIES = (0, 1, 4, 9)  # For a vector from each level of the cache, and from memory.
CROWDING_STRIDE = 1024  # Bytes. Lines that lie a multiple apart share 4 of L1's 64 sets.
RELOADED = 2  # For a vector of a matrix that a product uses once: it waits for the load.
WORTH_A_THREAD = 60_000  # About 10 us, in which a sleeping thread of XLA's pool starts.
ASSUMED_STEPS = (
    64  # Of a while loop. It is a guess, and only weighs a loop against what is around it.
)

# ---- Accuracy. ----

# Terms that one running total takes. 256 roundings in turn lose at most 8 of a float32's 24 bits,
# and 4 on average. tests/compiler/test_rounding.py holds the result to XLA's accuracy.
SUMMED_IN_TURN = 256

# ---- Derivatives. Suites: kernel_loops, kernel_memory. ----

KEPT_BY_A_SCAN = 2**16  # Elements for one item, before the scan is cut into chunks.
KEPT_SUM = 8  # Terms of a sum that is dearer to repeat than to keep.

# ---- Flattening. ----

INLINED_CONSTANT = 64  # Elements of a table of integers that are written into the source.
UNROLLED_WINDOW = 32  # Elements of a convolution's window.
UNROLLED_ON_REQUEST = (
    64  # Steps of a scan that says `unroll`. More cost build time, and gain nothing.
)
WRITTEN_OUT_ROWS = 8  # Of a factorisation that has no loop. Suite: programs.
LARGEST_SPECTRUM = 32  # Columns. Jacobi's method does several times LAPACK's arithmetic.
JACOBI_SWEEPS = 8  # That it usually takes.
LONGEST_FFT = 256  # Points. A transform by products does several times the least arithmetic.
LONG_SORT = 128  # Elements, from which most passes of a sorting network need no gather,
SORTED_COLUMNS = 16  # in rows of so many: a register of AVX-512.
SORTED_SHARE = 4  # top_k sorts a row that is no more than so many times k.

# ---- Rewriting. Suite: programs. ----

HOISTED = 8  # The least cost of an operation that is worth a store and a load outside its loop.
MOST_SEEDS = 40  # Instructions of one body from which a map is sought. It bounds the search's time.
LEAST_MAPPED_WORK = 32  # Less fits in a few vectors, and is better written out.
REPEATED_SHARE = 0.25  # Of a loop's work that each vector of a map's items may do again.
SHORT_LOOPS = 1.5  # By which the loops within a map's item exceed their estimate.
SPLIT_STEPS = 32  # Of a scan, that fill the vectors of a map over them.
SQUAT = 4  # An axis is long if it is so many times another, and so many arrays should fit in L2.
FEW_ITEMS = 128  # Of a map: so few vectors that a last, partial one wastes much.
GRAZED = 4  # An array's elements for each operation on it, from which its copy would be most.
LONGEST_COLUMN = (
    512  # Of a table, for a map's item. A vector of longer ones leaves the first cache.
)
STORED_PENALTY = 2  # For each element that leaves a map: a store and a load.
TILED_REUSE = 4  # Reads of each element that repay a tile of registers, or a transposed copy.
SUMMED_IN_REGISTERS = 8  # Elements of a map's total. Half of AVX2's registers.
BYTE_SHARE = 0.6  # Of the work that must be on bytes for the lanes to be bytes.
DOUBLE_SHARE = 0.25  # Likewise for 8 bytes. Wider values than the lanes take two registers each.

# ---- Lowering. Suites: kernel_loops, kernel_rows, kernel_one_item. ----

IN_REGISTERS = 16  # Elements of an array that has no buffer. AVX2 has so many registers.
SHORTEST_ROW = 8  # Elements that get lanes: a register of float32 under AVX2.
SHORTEST_PIECE = 4  # Likewise, for a part of a joined row: the narrowest register.
OTHER_AXIS_GAIN = 1.25  # That an earlier axis must bring to take the lanes from a later one.
RECOMPUTED = 4  # The most that an element may cost and be computed by each of its readers.
SELECTED_AMONG = 8  # Registers among which selects choose. More go through memory.
UNROLLED = 256  # The most that a short loop's steps may cost in all and be written out.
UNROLLED_INSTRUCTIONS = 48  # The same for a scan or a map, in instructions of its body.
JOINED_LAZILY = 256  # Elements of a concatenation whose reader loops over each piece by itself,
MOST_PIECES = 4  # if there are at most so many,
CODE_IN_PIECES = 640  # and while the copies of the reader's code cost no more than this.
STENCIL_REACH = 4  # Elements from an array's edge within which a stencil's pieces begin and end.
SWAPPED = 1024  # Elements of a loop's state whose copy is worth a second copy of the loop's code,
SWAPPED_INSTRUCTIONS = 128  # if that has no more than these.
PART_OVERHEAD = 16  # For each element of a part's own totals: clearing, storing and joining it.
INDEPENDENT_CHAINS = 4  # That hide LATENCY for the most part, and still fit in the registers.
SIDE_BY_SIDE = 8  # Totals of a product that hide it wholly.

# ---- Fusing loops. Suite: kernel_rows. ----

FUSION_REACH = 256  # Statements that a loop may move up. It bounds the search's time.
FUSED_STATEMENTS = 160  # In one body. A longer one spills what fusing would keep in registers.

# ---- Vectorising. Suites: kernel_loops, kernel_rows. ----

WIDEST = 64  # Lanes: four registers of AVX-512's float32.
INTERLEAVED_BLOCK = 200  # Statements of a hot block, over all registers side by side. More spill.
INTERLEAVED_STATEMENTS = 2000  # The same for a whole kernel. More take too long to build.
CHAINED_LANES = 16  # Of a short map that waits for its math. Logistic's gradient gains 8% on 8.
CHAINED_STEPS = 128  # Registers that its items must fill for that.
SHARED_LOADS = 0.25  # Of the work, from which NEON gets two registers. By counts of instructions.
SHORT_FOLD = 12  # The cost of a step that mostly waits for its total.
SHORT_DRAW = 128  # That of a step that mostly waits for a random generator's rounds.
PAIRED_STEP = 64  # That of a step whose loop's own instructions are worth halving.
WASTED_SHARE = 0.125  # Of a row that its last, partial vector may add.
PEELED_STATEMENTS = 200  # Of a map's step that is written twice, to spare the others its masks,
PEELED_STEPS = 16  # if there are so many.
STAGED_PER_ACCESS = 8  # Elements that are transposed for the price of one gather.
PACKING_REACH = 96  # Statements that may wait for a vector of dear operations to fill.
REFILLS = 4  # Items for each lane of each thread, from which a lane that is done takes another.
REFILLED_STEP = 100  # The least cost of its loop's step: about what a round's masks and tests take.
ROUND_WORK = 2  # Of the steps between two refills, as a multiple of what one costs.
SHORTEST_ROUND = 3  # Steps. A lane whose last step ends a round idles for the next.
LONGEST_ROUND = 128  # Steps. Few loops are so long that such rounds would gain.

# ---- GPUs. Suite: kernel_gpu. These follow from an H100's sizes, and none has been timed. ----

PREFETCHED = 4096  # Bytes ahead of a pass over memory: a page.
SECTOR = 8  # Elements of float32 that a GPU fetches to give one thread one.
BARRIER = 8  # A value takes some 30 cycles through shared memory, and an instruction 4.
ATOMIC_ADD = 16  # A warp's adds to one element take turns, or are first summed by five shuffles.
STAGED_ELEMENT = 4  # Its address, its load and its store, and a share of the waits.
STEPS_OF_A_THREAD = 4  # Along a row, so that loads overlap.
LARGEST_TEAM = 256  # Threads of a block.
LOCAL_BYTES = 256  # Of a thread's buffers that may be in registers at once. At 384, ptxas spills.
SHARED_BUFFERS = 40 << 10  # Bytes of a team's buffers in shared memory. The rest is for tiles.
STAGED_ROW = 128  # Bytes. Wherever they start, they use four fifths of the sectors that they touch.
LARGEST_TILE = 8448  # Bytes: 64 floats for each thread, or 32 doubles, and their padding.
STAGED_BYTES = 24 << 10  # In a warp's tiles at once, which leaves a processor nine warps.
REPEATED_BY_PHASES = 500  # The cost of a value that is computed again, and not kept: half a launch.

# ---- Building. Suite: kernel_builds. ----

# GCC 12 takes 17 s for MJX's hopper as one function of 13,000 statements, and about 3 s for 10,000
# statements in functions of 250.
ROLLED_UP = 8000  # Statements that repay the search for maps in their place. Brax's ant loses 60%.
LONGEST_FUNCTION = 1200  # Statements of a kernel that stays in one piece.
FUNCTION_STATEMENTS = 400  # Of each piece.
FILE_STATEMENTS = 2500  # That repay reading the headers once more, on another core.
LONG_CODE = 16  # The cost from which a function's code is long,
MOST_INLINED = 40  # and how many calls of such are inlined.

# ---- Profit. `python -m benchmarks.estimates NAME` sets these estimates beside measured times.
# ----

MARGIN = 1.25  # By which a kernel that nobody asked for must be expected to win.
LEAST_GAIN = 30_000  # That repays its build: about what Python takes to make a call.
CALL = 1_000  # Of a kernel, beyond the dispatch of any thunk.
CALL_PER_ARRAY = 100
CALL_OF_AN_OP = 2_000  # From a kernel: about 0.3 us in the bridge.
CALLED_ITEM = 150  # In gathered lanes: an item's 20 ns there, and as much again for doubt.
CALLED_ELEMENT = 16  # For each that the kernel passes to or from the op.
LARGEST_CALL = 4096  # Such elements. With more, an op may gain from seeing the whole batch at once.
LARGE_PRODUCT = 2**24  # Multiplications, from which a library's blocking and threads win,
LARGE_MATRIX = 2**16  # or elements of a matrix,
LARGE_SIDE = 32  # if each element is used so often.
LARGE_CONVOLUTION = 2**18  # Multiplications. A kernel has no tile for them.
LARGE_FACTORISATION = 200  # Rows.
BESIDE_A_PRODUCT = 2  # The margin for a kernel that has such a product, whose cost is in doubt.
STREAMED_MATRIX = 2**17  # Elements that pass a core's own cache, however they are multiplied.
# Elements of an array whose copy takes longer than a call. XLA updates a part of one in place.
LARGE_TO_COPY = 1 << 14
XLA_DISPATCH = 300  # Of a thunk on a CPU.
XLA_LAUNCH = 1_000  # And on a GPU, in instructions of one thread.
XLA_WORTH_A_THREAD = 200_000
XLA_SMALL_LOOP = 1024  # Bytes: the default of xla_cpu_small_while_loop_byte_threshold.
XLA_UNROLLED = 2048  # From JAX 0.12 on. Larger loops are whole too, which the estimate ignores.
XLA_LOOP_THUNKS = 2  # For a loop's counter and test.
XLA_SLOWEST_ITEM = 1.5  # By which the longest item of a batched while loop exceeds the mean.
XLA_RESULT_SHARE = 1.0  # Of a body's results that take a thunk of their own.
XLA_REUSED_SHARE = 0.3  # Likewise, of the cheap values that have several readers.
XLA_SHORT_ROW_LANES = 1.5  # That are in use where the last axis is shorter than a register.
XLA_LOOPS = 2  # By which its elementwise loops exceed their instructions: they use half of AVX-512.
XLA_PRODUCT = 1.3  # For each vector of multiplications.
XLA_THIN_PRODUCT = 5  # More, where each element is used once.
XLA_SMALL_PRODUCT = 2  # For each multiplication, where all sides are short.
XLA_PRODUCT_CALL = 50
LAPACK_CALL = 600  # For each matrix.
LAPACK_SPECTRUM = 4_000  # More for each of the first 8 rows of an eigh or svd: 4 us at 6 rows.
LAPACK_RAMP = 40  # The side at which a factorisation does one multiplication for a cost of 1.
