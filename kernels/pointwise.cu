// The two epilogues with no matrix product in front: the embedding lookup, gathers of rows, and whatever operation no
// fusion rule matched.
#include "activate.cuh"
#include "backprop.cuh"
#include "table.cuh"

constexpr int THREADS = 128;
constexpr int WARPS = THREADS / WARP;
// A warp reads a whole cache line of each row.
constexpr int COLUMNS = 2 * FRAGMENT_COLUMNS;

DEVICE Fragment read_fragment(const Source& source, RowPair rows, int column) {
    if (!source.table.matrices[0]) return unpack(fetch(source.matrix, rows, column));
    Fragment fragment = {};
    unroll<2>([&](int half) {
        if (rows.at[half] < 0) return;
        const float* row = row_of(source.table, rows.at[half], source.matrix.columns);
        unroll<4>([&](int tile) {
            float2 pair = *f32_pair(row, 0, 0, column + 8 * tile);
            fragment.at[half][2 * tile] = pair.x;
            fragment.at[half][2 * tile + 1] = pair.y;
        });
    });
    return fragment;
}

template <class Epilogue>
DEVICE void run_alone(const Source& source, const typename Epilogue::Args& args) {
    wait_for_previous_kernel();
    const int row_end = source.tokens->count;
    const int column_end = source.matrix.columns;
    const int across = ceil_div(column_end, COLUMNS);
    const int strips = ceil_div(row_end, STRIP_ROWS) * across;
    for (int index = blockIdx.x * WARPS + warp_index(); index < strips; index += gridDim.x * WARPS) {
        const int row = index / across * STRIP_ROWS;
        const int first_column = index % across * COLUMNS;
        const Strip strip = {row, row_end, first_column, column_end, 0};
        const RowPair rows = source.rows ? look_up(source.rows, rows_of(strip)) : rows_of(strip);
        float acc[COLUMNS / 8][4] = {};
        unroll<COLUMNS / FRAGMENT_COLUMNS>([&](int fragment) {
            const int column = strip.column + fragment * FRAGMENT_COLUMNS;
            if (column >= column_end) return;
            const Fragment x = read_fragment(source, rows, column);
            each_value([&](int half, int i) {
                const int tile = 4 * fragment + i / 2;
                acc[tile][2 * half + i % 2] = x.at[half][i];
            });
        });
        DirectStore store;
        Epilogue::finish(args, strip, acc, store);
    }
}

KERNEL(pointwise_forward, THREADS, 4, 0)
(const __grid_constant__ Source source, const __grid_constant__ ActivateArgs args) {
    run_alone<Activate<false>>(source, args);
}

KERNEL(pointwise_backward, THREADS, 3, 0)
(const __grid_constant__ Source source, const __grid_constant__ BackpropArgs args) {
    run_alone<Backprop>(source, args);
}
