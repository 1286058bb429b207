// Moves all of Muon's directions between the gradient's f32 array and the bf16 stacks that its products iterate on.
//
// An iterate is never taller than it is wide, so a tall direction is turned on its side, through shared memory.
#include "core/block_sum.cuh"

constexpr int THREADS = 256;
constexpr int SIDE = WARP;
constexpr int ROWS_AT_ONCE = THREADS / SIDE;

// A square of the iterate. The extra column keeps a column's values in different banks.
using Square = float[SIDE][SIDE + 1];

// One block's share of one matrix.
struct Mover {
    const MuonArgs& args;
    Square& square;
    const MuonMatrix matrix = args.matrices[blockIdx.x % args.matrix_count];
    const int first_square = blockIdx.x / args.matrix_count;
    const int across = matrix.iterate_columns / SIDE;
    const int squares = matrix.iterate_rows / SIDE * across;

    // Calls body(row, column) with the origin in the iterate of each of this block's squares.
    template <class Body>
    DEVICE void each_square(Body body) const {
        for (int index = first_square; index < squares; index += gridDim.x / args.matrix_count) {
            body(index / across * SIDE, index % across * SIDE);
            __syncthreads();  // The next square reuses the shared memory.
        }
    }

    // Calls body(in_square, in_direction) for this thread's values. The second is null in the iterate's padding.
    template <class Body>
    DEVICE void each_in_direction(int row, int column, Body body) const {
        const bool turned = matrix.rows > matrix.row_length;
        const int first_row = turned ? column : row;
        const int first_column = turned ? row : column;
        const bool inside = first_row < matrix.rows && first_column < matrix.row_length;
        for (int line = threadIdx.x / SIDE; line < SIDE; line += ROWS_AT_ONCE) {
            const int64_t row_start = matrix.direction + int64_t(first_row + line) * matrix.row_length;
            float* value = args.directions + row_start + first_column + lane_index();
            body(turned ? square[lane_index()][line] : square[line][lane_index()], inside ? value : nullptr);
        }
    }

    // Calls body(in_square, in_iterate) for this thread's values.
    template <class Body>
    DEVICE void each_in_iterate(int row, int column, Body body) const {
        for (int line = threadIdx.x / SIDE; line < SIDE; line += ROWS_AT_ONCE) {
            const int64_t row_start = matrix.iterate + int64_t(row + line) * matrix.iterate_columns;
            body(square[line][lane_index()], args.iterates[row_start + column + lane_index()]);
        }
    }
};

// Also divides by the direction's norm, which puts every singular value below 1.
KERNEL(muon_load, THREADS, 4, 0)(const __grid_constant__ MuonArgs args) {
    __shared__ Square square;
    const Mover mover{args, square};
    wait_for_previous_kernel();
    if (mover.first_square >= mover.squares) return;
    const float2* statistics = args.statistics + mover.matrix.first_slab;
    float squares = 0;
    for (int i = threadIdx.x; i < mover.matrix.slab_count; i += THREADS) squares += statistics[i].x;
    const float scale = 1 / fmaxf(sqrtf(block_sum<THREADS>(squares)), args.smallest_norm);
    mover.each_square([&](int row, int column) {
        mover.each_in_direction(row, column,
                                [&](float& kept, const float* value) { kept = value ? scale * *value : 0; });
        __syncthreads();
        mover.each_in_iterate(row, column, [](float kept, bf16& value) { value = __float2bfloat16(kept); });
    });
}

KERNEL(muon_store, THREADS, 4, 0)(const __grid_constant__ MuonArgs args) {
    __shared__ Square square;
    const Mover mover{args, square};
    wait_for_previous_kernel();
    mover.each_square([&](int row, int column) {
        mover.each_in_iterate(row, column, [](float& kept, bf16 value) { kept = __bfloat162float(value); });
        __syncthreads();
        mover.each_in_direction(row, column, [](float kept, float* value) {
            if (value) *value = kept;
        });
    });
}
