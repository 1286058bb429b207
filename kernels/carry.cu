// Moves rows between a batch and the states that its segments start from and leave.
//
// A convolution's history goes into the gap rows in front of each segment, where the main loop finds it in place of
// zeros. One thread owns each 16 bytes of a segment's columns, so saving can follow loading without a barrier.
#include "core/ptx.cuh"

constexpr int THREADS = 128;
constexpr int THREAD_COLUMNS = 8;

DEVICE uint4& at(const Matrix& matrix, int row, int column) {
    return *reinterpret_cast<uint4*>(element(matrix, row, column));
}

DEVICE int64_t state_offset(const CarryArgs& args, int row, int column) {
    return args.offset + (int64_t(row) * args.matrix.columns + column) * sizeof(bf16);
}

DEVICE uint4 read_state(const CarryArgs& args, const StatePair& states, int row, int column) {
    return states.from ? *reinterpret_cast<const uint4*>(states.from + state_offset(args, row, column)) : uint4{};
}

DEVICE void write_state(const CarryArgs& args, const StatePair& states, int row, int column, uint4 value) {
    *reinterpret_cast<uint4*>(states.to + state_offset(args, row, column)) = value;
}

KERNEL(carry_rows, THREADS, 4, 0)(const __grid_constant__ CarryArgs args) {
    wait_for_previous_kernel();
    for (int segment = blockIdx.x; segment < args.segments->count; segment += gridDim.x) {
        const StatePair states = args.states[segment];
        for (int column = THREAD_COLUMNS * threadIdx.x; column < args.matrix.columns;
             column += THREAD_COLUMNS * THREADS) {
            for (int i = 0; args.load_ends && i < args.history; i++) {
                const uint4 value = read_state(args, states, i, column);
                const int row = args.load_ends[segment] - args.history + i;
                at(args.matrix, row, column) = value;
            }
            for (int i = 0; args.save_ends && i < args.history; i++) {
                const int row = args.save_ends[segment] - args.history + i;
                write_state(args, states, i, column, at(args.matrix, row, column));
            }
        }
    }
}

// When every segment is one token, gap rows would be most of the work. Instead each segment's taps are laid side by
// side like a row of packed weights, and the convolution becomes a plain product with one row per segment.
KERNEL(carry_window, THREADS, 4, 0)(const __grid_constant__ CarryArgs args) {
    wait_for_previous_kernel();
    const int pitch = args.matrix.pitch;
    const int chunks = (args.history + 1) * pitch / THREAD_COLUMNS;
    for (int index = blockIdx.x * THREADS + threadIdx.x; index < args.segments->count * chunks;
         index += gridDim.x * THREADS) {
        const int segment = index / chunks;
        const int offset = index % chunks * THREAD_COLUMNS;
        const int tap = offset / pitch;
        const int column = offset % pitch;
        const StatePair states = args.states[segment];
        uint4 value = {};
        if (column < args.matrix.columns) {
            value = tap < args.history ? read_state(args, states, tap, column) : at(args.matrix, segment, column);
            if (tap > 0) write_state(args, states, tap - 1, column, value);
        }
        at(args.window, segment, offset) = value;
    }
}
