// The embedding's gradient. (The lookup is pointwise_forward, reading the table.)
//
// A block takes one of the batch's distinct words and adds its rows in a fixed order, so there are no atomics. Most of
// the table's gradient stays zero, and the update is told which slabs do not.
#include "batch_words.cuh"
#include "table.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int LANE_COLUMNS = 8;
static_assert(WARP * LANE_COLUMNS == THREADS, "a warp reads as many columns as the block writes");

KERNEL(embedding_gradient, THREADS, 4, 0)(const __grid_constant__ EmbeddingGradientArgs args) {
    // [warp][half][lane] of float4 keeps both the 16-byte stores and the 4-byte loads free of bank conflicts.
    __shared__ float4 partial_sums[WARPS][2][WARP + 4];
    wait_for_previous_kernel();
    const int warp = warp_index();
    const int columns = args.gradient.columns;
    const BatchWords& words = args.words;
    for (int index = blockIdx.x; index < words.distinct->count; index += gridDim.x) {
        const int begin = words.word_starts[index];
        const int end = words.word_starts[index + 1];
        const int word = word_at(words, index);
        if (args.touched && threadIdx.x == 0) args.touched[word / words.words_per_slab] = 1;

        for (int first_column = 0; first_column < columns; first_column += THREADS) {
            // A frequent word has thousands of rows, so the warps share them out.
            float sum[LANE_COLUMNS] = {};
            const int lane_column = first_column + LANE_COLUMNS * lane_index();
            if (lane_column < columns) {
#pragma unroll 4
                for (int i = begin + warp; i < end; i += WARPS) {
                    const bf16* source = element(args.gradient, words.sorted_rows[i], lane_column);
                    const uint4 eight = *reinterpret_cast<const uint4*>(source);
                    const uint32_t pairs[4] = {eight.x, eight.y, eight.z, eight.w};
                    unroll<4>([&](int pair) {
                        sum[2 * pair] += low_half(pairs[pair]);
                        sum[2 * pair + 1] += high_half(pairs[pair]);
                    });
                }
            }
            partial_sums[warp][0][lane_index()] = {sum[0], sum[1], sum[2], sum[3]};
            partial_sums[warp][1][lane_index()] = {sum[4], sum[5], sum[6], sum[7]};
            __syncthreads();
            const int column = first_column + threadIdx.x;
            if (column < columns) {
                const unsigned half = threadIdx.x / 4 % 2;
                const unsigned lane = threadIdx.x / LANE_COLUMNS;
                float total = 0;
                unroll<WARPS>([&](int from_warp) {
                    const float4& four = partial_sums[from_warp][half][lane];
                    total += reinterpret_cast<const float*>(&four)[threadIdx.x % 4];
                });
                row_of(args.table_gradient, word, columns)[column] += total;
            }
            __syncthreads();
        }
    }
}
