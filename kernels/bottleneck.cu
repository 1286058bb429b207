// A whole residual bottleneck block for scoring, on Hopper: narrow (1 tap), middle (k taps), widen (1 tap), add.
//
// A block takes 128 rows through all three layers, and only the weights, the input and the output cross the chip's
// edge. The narrow layer's output stays in shared memory, where ldmatrix can start at any row, which is what the taps
// need. The middle layer's output never leaves registers: accumulators are laid out like the next wgmma's A operand.
// The first k - 1 rows only feed the taps, so tiles overlap by that much.
//
// A tap that would reach into the segment before reads a row of zeros instead. So this kernel needs no gap rows, and a
// model whose wide taps are all in such blocks runs without any.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#include "activate.cuh"
#include "core/shared_tile.cuh"
#include "core/wgmma.cuh"

using namespace sm90;

// A stage is 128 rows of the input or of a layer's weights, 64 deep. 128 rows of weights make 64 gated channels.
constexpr int ROWS = 128;
constexpr int STAGE_BOXES = ROWS / BOX;
constexpr int STAGE_BYTES = STAGE_BOXES * BOX_BYTES;
constexpr int PASS_COLUMNS = 128;
constexpr int PASS_TILES = PASS_COLUMNS / 8;
constexpr int PASS_CHANNELS = PASS_COLUMNS / 2;
// The narrow layer makes two passes at once, to halve how often the input is read.
constexpr int NARROW_PASSES = 2;

template <int Inner>
struct Bottleneck {
    static constexpr int INNER_BOXES = Inner / BOX;
    static constexpr int INNER_PASSES = Inner / PASS_CHANNELS;

    using Narrowed = SharedTile<ROWS, Inner>;
    using Stages = Ring<(224 * 1024 - Narrowed::BYTES) / STAGE_BYTES, STAGE_BYTES>;
    static constexpr int NARROWED_AT = Stages::DATA_BYTES;
    static constexpr int ZEROS_AT = NARROWED_AT + Narrowed::BYTES;
    static constexpr int ZEROS_BYTES = Inner * sizeof(bf16);
    static constexpr int BARRIERS_AT = ZEROS_AT + ZEROS_BYTES;
    static constexpr int TURNS_AT = BARRIERS_AT + Stages::BARRIER_BYTES;
    static constexpr int SHARED_BYTES = BOX_ALIGNMENT + TURNS_AT + Turns::BYTES;
    static_assert(SHARED_BYTES <= MAX_SHARED_BYTES);

    using Pass = float[1][PASS_TILES][4];
    // The A operand of the widening layer: [slice of 16 channels][register].
    using Operand = uint32_t[Inner / 16][4];

    const BottleneckArgs& args;
    Stages ring;
    Narrowed narrowed;
    int consumer;
    // The first of this warp's 16 rows, within the tile.
    int warp_row;

    static DEVICE void run(const BottleneckArgs& args, const BottleneckMaps& maps) {
        const uint32_t shared = aligned_shared_base();
        const int warp = warp_index() - WARPGROUP_WARPS;
        const int consumer = warp < 0 ? -1 : warp / WARPGROUP_WARPS;
        Bottleneck block{args, {shared, shared + BARRIERS_AT}, {shared + NARROWED_AT}, consumer, warp * STRIP_ROWS};
        Turns turns(shared + TURNS_AT, consumer);
        if (threadIdx.x == 0) {
            block.ring.init(CONSUMERS * WARPGROUP_WARPS);
            turns.init();
        }
        if (threadIdx.x < ZEROS_BYTES / 4) store_shared(shared + ZEROS_AT + 4 * threadIdx.x, 0);
        fence_async_proxy();
        __syncthreads();
        wait_for_previous_kernel();

        const int halo = args.taps - 1;
        const int stride = ROWS - halo;
        const int row_end = args.tokens->count;
        if (consumer < 0) {
            become_producer();
            if (threadIdx.x != 0) return;
            for (int row = blockIdx.x * stride; row < row_end; row += gridDim.x * stride) {
                block.produce(maps, row - halo);
            }
            block.ring.drain();
        } else {
            become_consumer();
            for (int row = blockIdx.x * stride; row < row_end; row += gridDim.x * stride) {
                Operand convolved;
                // Without dropout, a row's key is its position in its segment, from 1.
                const int own_row = row + block.warp_row + lane_index() % 16;
                const int position = own_row < row_end ? args.widen.rows.keys[own_row] : 0;
                block.narrow();
                block.convolve(convolved, position);
                block.widen(convolved, turns, row, min(row + stride, row_end));
            }
        }
    }

    // Loads stages in the order in which the three layers below receive them.
    DEVICE void produce(const BottleneckMaps& maps, int first_row) {
        auto load = [&](const TensorMap& map, int row, int column) {
            auto stage = ring.claim();
            load_boxes<STAGE_BOXES>(stage.data, map, {row, column}, stage.full);
        };
        for (int column = 0; column < 2 * Inner; column += NARROW_PASSES * PASS_COLUMNS) {
            for (int depth = 0; depth < args.input_columns; depth += BOX) {
                load(maps.input, first_row, depth);
                unroll<NARROW_PASSES>([&](int pass) { load(maps.narrow, column + pass * PASS_COLUMNS, depth); });
            }
        }
        for (int column = 0; column < 2 * Inner; column += PASS_COLUMNS) {
            for (int depth = 0; depth < args.taps * Inner; depth += BOX) load(maps.middle, column, depth);
        }
        for (int column = 0; column < 2 * args.output_columns; column += PASS_COLUMNS) {
            for (int depth = 0; depth < Inner; depth += BOX) load(maps.widen, column, depth);
        }
    }

    DEVICE void narrow() {
        // Unrolling, or a way around the inner loop, would keep a third set of accumulators alive.
        __builtin_assume(args.input_columns > 0);
#pragma unroll 1
        for (int column = 0; column < 2 * Inner; column += NARROW_PASSES * PASS_COLUMNS) {
            Pass acc[NARROW_PASSES];
            unroll<NARROW_PASSES>([&](int pass) {
                start_from(acc[pass], args.narrow_bias, column + pass * PASS_COLUMNS);
                pin(acc[pass]);
            });
            Barrier previous[1 + NARROW_PASSES] = {};
            auto release = [&] { unroll<1 + NARROW_PASSES>([&](int i) { previous[i].arrive_for_warp(); }); };
            for (int depth = 0; depth < args.input_columns; depth += BOX) {
                typename Stages::Stage stages[1 + NARROW_PASSES];
                unroll<1 + NARROW_PASSES>([&](int i) { stages[i] = ring.receive(); });
                wgmma_fence();
                unroll<BOX_SLICES * NARROW_PASSES>([&](int i) {
                    const int slice = i / NARROW_PASSES;
                    const int pass = i % NARROW_PASSES;
                    const uint64_t input = descriptor<false>(stages[0].data + consumer * BOX_BYTES, slice);
                    const uint64_t weights = descriptor<false>(stages[1 + pass].data, slice);
                    wgmma<PASS_COLUMNS, false, false>(acc[pass][0], input, weights);
                });
                wgmma_commit();
                wgmma_wait<1>();
                if (depth > 0) release();
                unroll<1 + NARROW_PASSES>([&](int i) { previous[i] = stages[i].empty; });
            }
            wgmma_wait<0>();
            unroll<NARROW_PASSES>([&](int pass) { pin(acc[pass]); });
            release();

            if (column == 0) sync_consumers();  // The previous tile's taps have all been read.
            unroll<NARROW_PASSES * 2>([&](int index) {
                const int pass = index / 2;
                const Packed y = pack(gated(args.narrow_gate, acc[pass][0], index % 2));
                const int channel = column / 2 + index * FRAGMENT_COLUMNS;
                const int chunk = channel / 8 + lane_index() / 8;
                unroll<2>([&](int half) {
                    const int row = warp_row + 8 * half + lane_index() % 8;
                    store_matrices(narrowed.address(row, chunk), y.at[half]);
                });
            });
        }
        sync_consumers();  // The taps reach into the next warp's rows.
    }

    DEVICE void convolve(Operand& convolved, int position) {
        unroll<INNER_PASSES>([&](int pass) {
            Pass acc;
            start_from(acc, args.middle_bias, pass * PASS_COLUMNS);
            pin(acc);
            Barrier previous = {};
            for (int tap = 0; tap < args.taps; tap++) {
                // Rows past the tile's end only reach outputs that the next tile computes.
                const int row = warp_row + tap + lane_index() % 16;
                const bool inside = row < ROWS && position + tap >= args.taps;
                // The zeros follow the last row. Reading them with this row's swizzle keeps the banks apart.
                const Narrowed source = narrowed.from_row(inside ? 0 : ROWS - row);
                unroll<INNER_BOXES>([&](int box) {
                    uint32_t a[BOX_SLICES][4];
                    unroll<BOX_SLICES>([&](int slice) {
                        const int chunk = (8 * box + 2 * slice) ^ (lane_index() / 16);
                        load_matrices<false>(a[slice], source.address(row, chunk));
                    });
                    auto stage = ring.receive();
                    wgmma_fence();
                    unroll<BOX_SLICES>([&](int slice) {
                        wgmma_from_registers<PASS_COLUMNS>(acc[0], a[slice], descriptor<false>(stage.data, slice));
                    });
                    wgmma_commit();
                    wgmma_wait<1>();
                    if (tap > 0 || box > 0) previous.arrive_for_warp();
                    previous = stage.empty;
                });
            }
            wgmma_wait<0>();
            pin(acc);
            previous.arrive_for_warp();

            unroll<2>([&](int index) {
                const Packed y = pack(gated(args.middle_gate, acc[0], index));
                // A fragment is two slices of the next operand, and a slice is both halves of two tiles.
                const int first_slice = 4 * pass + 2 * index;
                unroll<4>([&](int tile) {
                    uint32_t (&slice)[4] = convolved[first_slice + tile / 2];
                    unroll<2>([&](int half) { slice[2 * (tile % 2) + half] = y.at[half][tile]; });
                });
            });
        });
    }

    // Here the reduction is short and the epilogue long, so the consumers take turns.
    DEVICE void widen(const Operand& convolved, Turns& turns, int first_row, int row_end) {
        for (int column = 0; column < 2 * args.output_columns; column += PASS_COLUMNS) {
            const Strip strip = {first_row + warp_row, row_end, column, 2 * args.output_columns, 0};
            Activate<true>::prefetch<PASS_COLUMNS>(args.widen, strip);
            Pass acc;
            start_from(acc, args.widen_bias, column);
            turns.wait();
            pin(acc);
            typename Stages::Stage stages[INNER_BOXES];
            unroll<INNER_BOXES>([&](int box) { stages[box] = ring.receive(); });
            wgmma_fence();
            unroll<Inner / 16>([&](int slice) {
                const uint64_t b = descriptor<false>(stages[slice / BOX_SLICES].data, slice % BOX_SLICES);
                wgmma_from_registers<PASS_COLUMNS>(acc[0], convolved[slice], b);
            });
            wgmma_commit();
            turns.hand_over();
            wgmma_wait<0>();
            pin(acc);
            unroll<INNER_BOXES>([&](int box) { stages[box].empty.arrive_for_warp(); });

            // Tiles do not end on a strip's edge, so the stores are masked by row.
            DirectStore store;
            Activate<true>::finish(args.widen, strip, acc[0], store);
        }
    }
};

#define BOTTLENECK_KERNEL(inner)                                                                 \
    KERNEL(bottleneck_##inner, THREADS, 1, Bottleneck<inner>::SHARED_BYTES)                      \
    (const __grid_constant__ BottleneckArgs args, const __grid_constant__ BottleneckMaps maps) { \
        Bottleneck<inner>::run(args, maps);                                                      \
    }

BOTTLENECK_KERNEL(128)
BOTTLENECK_KERNEL(256)

#endif
