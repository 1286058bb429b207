// A whole residual bottleneck block for a sentence or two, on Hopper, where each launch spared is microseconds.
//
// A cluster takes 64 rows through the three layers of bottleneck.cu. Each of its blocks computes 32 of the inner
// channels and copies them to all the others, twice, and then takes its share of the output. Every block so reads a
// quarter or an eighth of the weights, and has the first of them before the previous kernel ends.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#include "activate.cuh"
#include "core/cluster.cuh"
#include "core/shared_tile.cuh"
#include "core/wgmma.cuh"

using namespace sm90;

constexpr int ROWS = BOX;
// One warpgroup multiplies, one more warp loads the input, and another the weights.
constexpr int INPUT_WARP = WARPGROUP_WARPS;
constexpr int WEIGHTS_WARP = INPUT_WARP + 1;
constexpr int BLOCK_THREADS = (WEIGHTS_WARP + 1) * WARP;
constexpr int WEIGHT_STAGES = 12;

using InputStages = Ring<8, BOX_BYTES>;
using WeightStages = Ring<WEIGHT_STAGES, BOX_BYTES>;
// The channels that one block computes. A box of weights has their values and their gates.
using Channels = SharedTile<ROWS, FRAGMENT_COLUMNS>;
using Sums = float[1][BOX / 8][4];

template <int Inner>
struct ClusterBottleneck {
    static constexpr int BLOCKS = Inner / FRAGMENT_COLUMNS;
    static constexpr int INNER_BOXES = Inner / BOX;

    // Shared memory, in order: the two rings, all blocks' channels from each of the first two layers, barriers.
    static constexpr int WEIGHTS_AT = InputStages::DATA_BYTES;
    static constexpr int LAYERS_AT = WEIGHTS_AT + WeightStages::DATA_BYTES;
    static constexpr int LAYER_BYTES = BLOCKS * Channels::BYTES;
    static constexpr int INPUT_BARRIERS_AT = LAYERS_AT + 2 * LAYER_BYTES;
    static constexpr int WEIGHT_BARRIERS_AT = INPUT_BARRIERS_AT + InputStages::BARRIER_BYTES;
    static constexpr int GATHERED_AT = WEIGHT_BARRIERS_AT + WeightStages::BARRIER_BYTES;
    static constexpr int SHARED_BYTES = BOX_ALIGNMENT + GATHERED_AT + 2 * Barrier::BYTES;
    static_assert(SHARED_BYTES <= MAX_SHARED_BYTES);
    enum Layer { NARROW, MIDDLE };

    const BottleneckArgs& args;
    const uint32_t shared = aligned_shared_base();
    InputStages inputs{shared, shared + INPUT_BARRIERS_AT};
    WeightStages weights{shared + WEIGHTS_AT, shared + WEIGHT_BARRIERS_AT};
    const int rank = blockIdx.x % BLOCKS;
    const int warp_row = warp_index() * STRIP_ROWS;
    // The first rows of a tile only feed the taps, so tiles overlap by that much.
    const int halo = args.taps - 1;
    const int first_row = blockIdx.x / BLOCKS * (ROWS - halo);
    const int row_end = min(first_row + ROWS - halo, args.tokens->count);

    DEVICE void run(const BottleneckMaps& maps) {
        if (first_row >= row_end) return wait_for_previous_kernel();
        if (threadIdx.x == 0) {
            prefetch_map(maps.input);
            inputs.init(WARPGROUP_WARPS);
            weights.init(WARPGROUP_WARPS);
            for (Layer layer : {NARROW, MIDDLE}) gathered(layer).init(WARPGROUP_WARPS);
        }
        fence_async_proxy();
        __syncthreads();
        share_barriers_with_cluster();

        const int warp = warp_index();
        if (warp < WARPGROUP_WARPS) return consume();
        if (lane_index() != 0) return;
        if (warp == INPUT_WARP) load_input(maps);
        if (warp == WEIGHTS_WARP) load_weights(maps);
    }

    DEVICE Barrier gathered(Layer layer) const { return {shared + GATHERED_AT + layer * Barrier::BYTES}; }

    DEVICE Channels channels(Layer layer, int block) const {
        return {shared + LAYERS_AT + layer * LAYER_BYTES + block * Channels::BYTES};
    }

    DEVICE void load_input(const BottleneckMaps& maps) {
        wait_for_previous_kernel();
#pragma unroll 1
        for (int depth = 0; depth < args.input_columns; depth += BOX) {
            const auto stage = inputs.claim();
            load_box(stage.data, maps.input, {first_row - halo, depth}, stage.full);
        }
        inputs.drain();
    }

    // Calls body(index, map, origin) for this block's boxes of weights, in the order in which it multiplies them.
    template <class Body>
    DEVICE void each_weight_box(const BottleneckMaps& maps, Body body) const {
        int index = 0;
        auto along_row = [&](const TensorMap& map, int row, int length) {
#pragma unroll 1
            for (int depth = 0; depth < length; depth += BOX) body(index++, map, Origin{row, depth});
        };
        along_row(maps.narrow, rank * BOX, args.input_columns);
        along_row(maps.middle, rank * BOX, args.taps * Inner);
#pragma unroll 1
        for (int row = rank * BOX; row < 2 * args.output_columns; row += BLOCKS * BOX)
            along_row(maps.widen, row, Inner);
    }

    // The boxes that do not fit the ring are first brought as far as L2.
    DEVICE void load_weights(const BottleneckMaps& maps) {
        auto load = [&](const TensorMap& map, Origin origin) {
            const auto stage = weights.claim();
            load_box(stage.data, map, origin, stage.full);
        };
        each_weight_box(maps, [&](int index, const TensorMap& map, Origin origin) {
            if (index < WEIGHT_STAGES) return load(map, origin);
            prefetch_box(map, origin);
        });
        each_weight_box(maps, [&](int index, const TensorMap& map, Origin origin) {
            if (index >= WEIGHT_STAGES) load(map, origin);
        });
        weights.drain();
    }

    DEVICE void consume() {
        Strip strip = {first_row + warp_row, row_end, rank * BOX, 2 * args.output_columns, 0};
        // Without dropout, a row's key is its position in its segment, from 1.
        const RowPair positions = look_up(reinterpret_cast<const int*>(args.widen.rows.keys), rows_of(strip));
        Sums narrow, middle, widen;
        start_from(narrow, args.narrow_bias, strip.column);
        start_from(middle, args.middle_bias, strip.column);
        auto start_widening = [&](Sums& sums, int column) {
            start_from(sums, column < strip.column_end ? args.widen_bias : nullptr, column);
        };
        start_widening(widen, strip.column);
        wait_for_previous_kernel();

        multiply_input(narrow);
        gather(NARROW, pack(gated(args.narrow_gate, narrow[0], 0)));
#pragma unroll 1
        for (int tap = 0; tap < args.taps; tap++) {
            // A tap that would reach into the segment before reads zeros.
            multiply(middle, NARROW, tap, [&](int half) { return positions.at[half] + tap >= args.taps; });
        }
        gather(MIDDLE, pack(gated(args.middle_gate, middle[0], 0)));
        cluster_arrive();

#pragma unroll 1
        for (; strip.column < strip.column_end; strip.column += BLOCKS * BOX) {
            const auto finish = Activate<true>::start(args.widen, strip);
            Sums next;
            start_widening(next, strip.column + BLOCKS * BOX);
            multiply(widen, MIDDLE, 0, [](int) { return true; });
            finish(widen[0]);
            unroll<BOX / 2>([&](int i) { widen[0][i / 4][i % 4] = next[0][i / 4][i % 4]; });
        }
        // This block's shared memory must last until the others, which arrive only then, have all that it sent.
        cluster_wait();
    }

    DEVICE void multiply_input(Sums& sums) {
        __builtin_assume(args.input_columns > 0);
#pragma unroll 1
        for (int depth = 0; depth < args.input_columns; depth += BOX) {
            const auto rows = inputs.receive();
            const auto box = weights.receive();
            multiply_boxes(sums, rows.data, box.data);
            rows.empty.arrive_for_warp();
            box.empty.arrive_for_warp();
        }
    }

    // Adds the product of a layer's rows, from `shift` on, with the next boxes of weights. `keeps(half)` says whether
    // a lane's upper or lower row counts.
    template <class Keeps>
    DEVICE void multiply(Sums& sums, Layer layer, int shift, Keeps keeps) {
        // Rows past the tile's end only reach outputs that the next tile computes.
        const int row = (warp_row + shift + lane_index() % 16) % ROWS;
        uint32_t a[Inner / 16][4];
        unroll<Inner / 16>([&](int slice) {
            load_matrices<false>(a[slice], channels(layer, slice / 2).address(row, slice % 2 * 2 + lane_index() / 16));
            unroll<4>([&](int i) { a[slice][i] = keeps(i % 2) ? a[slice][i] : 0; });
        });
        WeightStages::Stage boxes[INNER_BOXES];
        unroll<INNER_BOXES>([&](int box) { boxes[box] = weights.receive(); });
        pin(a);
        pin(sums);
        wgmma_fence();
        unroll<Inner / 16>([&](int slice) {
            const uint64_t b = descriptor<false>(boxes[slice / BOX_SLICES].data, slice % BOX_SLICES);
            wgmma_from_registers<BOX>(sums[0], a[slice], b);
        });
        wgmma_commit();
        wgmma_wait<0>();
        pin(sums);
        pin(a);
        unroll<INNER_BOXES>([&](int box) { boxes[box].empty.arrive_for_warp(); });
    }

    // Gives this warp's rows of a layer's output to every block, and waits until all of that layer is here.
    DEVICE void gather(Layer layer, const Packed& y) const {
        constexpr int STRIP_BYTES = Channels::BYTES / WARPGROUP_WARPS;
        const Channels own = channels(layer, rank).from_row(warp_row);
        // The same warp of every block has the same rows.
        const bool has_rows = first_row - halo + warp_row < row_end;
        unroll<2>(
            [&](int half) { store_matrices(own.address(8 * half + lane_index() % 8, lane_index() / 8), y.at[half]); });
        fence_async_proxy();
        __syncwarp();
        const int receiver = lane_index();
        if (receiver == rank) {
            gathered(layer).arrive_expecting(has_rows ? (BLOCKS - 1) * STRIP_BYTES : 0);
        } else if (has_rows && receiver < BLOCKS) {
            send_to_block(receiver, own.base, own.base, STRIP_BYTES, gathered(layer));
        }
        gathered(layer).wait(0);
        __syncwarp();
    }
};

#define CLUSTER_KERNEL(inner)                                                                    \
    KERNEL(bottleneck_cluster_##inner, BLOCK_THREADS, 1, ClusterBottleneck<inner>::SHARED_BYTES) \
    (const __grid_constant__ BottleneckArgs args, const __grid_constant__ BottleneckMaps maps) { \
        ClusterBottleneck<inner>{args}.run(maps);                                                \
    }

CLUSTER_KERNEL(128)
CLUSTER_KERNEL(256)

#endif
