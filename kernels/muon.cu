// Moves a matrix's direction between the gradient's f32 array and the bf16 matrix that Muon's products iterate on.
//
// That matrix is never taller than it is wide, so a tall direction is turned on its side, through shared memory.
#include "core/block_sum.cuh"

constexpr int THREADS = 256;
constexpr int SIDE = WARP;
constexpr int ROWS_AT_ONCE = THREADS / SIDE;

// A square of the direction. The extra column keeps a column's values in different banks.
using Square = float[SIDE][SIDE + 1];

// Calls body(row, column) with the origin of each of this block's squares.
template <class Body>
DEVICE void each_square(const MuonArgs& args, Body body) {
    const int across = args.row_length / SIDE;
    for (int index = blockIdx.x; index < args.rows / SIDE * across; index += gridDim.x) {
        body(index / across * SIDE, index % across * SIDE);
        __syncthreads();  // The next square reuses the shared memory.
    }
}

// Calls body(in_square, in_direction) for this thread's values. A warp takes a piece of a row.
template <class Body>
DEVICE void each_in_direction(const MuonArgs& args, Square& square, int row, int column, Body body) {
    for (int line = threadIdx.x / SIDE; line < SIDE; line += ROWS_AT_ONCE) {
        const int64_t row_start = int64_t(row + line) * args.row_length;
        body(square[line][lane_index()], args.direction[row_start + column + lane_index()]);
    }
}

// Calls body(in_square, in_iterate) for this thread's values. A warp takes a piece of a row of the iterate.
template <class Body>
DEVICE void each_in_iterate(const MuonArgs& args, Square& square, int row, int column, Body body) {
    const bool turned = args.rows > args.row_length;
    const int first_row = turned ? column : row;
    const int first_column = turned ? row : column;
    for (int line = threadIdx.x / SIDE; line < SIDE; line += ROWS_AT_ONCE) {
        const int64_t row_start = int64_t(first_row + line) * args.iterate.pitch;
        float& value = turned ? square[lane_index()][line] : square[line][lane_index()];
        body(value, args.iterate.data[row_start + first_column + lane_index()]);
    }
}

// Also divides by the direction's norm, which puts every singular value below 1.
KERNEL(muon_load, THREADS, 4, 0)(const __grid_constant__ MuonArgs args) {
    __shared__ Square square;
    wait_for_previous_kernel();
    float squares = 0;
    for (int i = threadIdx.x; i < args.slab_count; i += THREADS) squares += args.statistics[i].x;
    const float scale = 1 / fmaxf(sqrtf(block_sum<THREADS>(squares)), args.smallest_norm);
    each_square(args, [&](int row, int column) {
        each_in_direction(args, square, row, column, [&](float& kept, float value) { kept = scale * value; });
        __syncthreads();
        each_in_iterate(args, square, row, column, [](float kept, bf16& value) { value = __float2bfloat16(kept); });
    });
}

KERNEL(muon_store, THREADS, 4, 0)(const __grid_constant__ MuonArgs args) {
    __shared__ Square square;
    wait_for_previous_kernel();
    each_square(args, [&](int row, int column) {
        each_in_iterate(args, square, row, column, [](float& kept, bf16 value) { kept = __bfloat162float(value); });
        __syncthreads();
        each_in_direction(args, square, row, column, [](float kept, float& value) { value = kept; });
    });
}
