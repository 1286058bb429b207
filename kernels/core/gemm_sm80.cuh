// The portable main loop: a ring of stages in shared memory, ldmatrix into double-buffered registers, and mma.sync.
#pragma once

#include "shared_tile.cuh"

namespace sm80 {

// Each warp computes WARP_ROWS × 64 of a ROWS × COLUMNS tile, DEPTH of the reduction per stage. Two blocks of these
// three fit any card's SM, so that one's epilogue hides behind the other's main loop.
struct Tile128x128 {
    static constexpr int ROWS = 128;
    static constexpr int COLUMNS = 128;
    static constexpr int DEPTH = 32;
    static constexpr int WARP_ROWS = 64;
    static constexpr int STAGES = stages_of(3);
    static constexpr int BLOCKS_PER_SM = 2;
};
struct Tile128x64 {
    static constexpr int ROWS = 128;
    static constexpr int COLUMNS = 64;
    static constexpr int DEPTH = 32;
    static constexpr int WARP_ROWS = 32;
    static constexpr int STAGES = stages_of(4);
    static constexpr int BLOCKS_PER_SM = 2;
};
// This one is for a few tokens, where reading the weights is the whole cost.
struct Tile32x64 {
    static constexpr int ROWS = 32;
    static constexpr int COLUMNS = 64;
    static constexpr int DEPTH = 64;
    static constexpr int WARP_ROWS = 16;
    static constexpr int STAGES = stages_of(4);
    static constexpr int BLOCKS_PER_SM = 2;
};
// This one asks L2 for a quarter less. It takes 144 KB, which an A100 and a B200 have.
struct Tile128x256 {
    static constexpr int ROWS = 128;
    static constexpr int COLUMNS = 256;
    static constexpr int DEPTH = 64;
    static constexpr int WARP_ROWS = 64;
    static constexpr int STAGES = 3;
    static constexpr int BLOCKS_PER_SM = 1;
};

constexpr int WARP_COLUMNS = 64;

template <class Tile, class Epilogue, class Schedule = ScheduleFor<Epilogue, Tile>>
struct MainLoop {
    static constexpr Form F = Epilogue::FORM;
    static constexpr int WARPS_ACROSS = Tile::COLUMNS / WARP_COLUMNS;
    static constexpr int WARPS = Tile::ROWS / Tile::WARP_ROWS * WARPS_ACROSS;
    static constexpr int THREADS = WARPS * WARP;
    static constexpr int STRIPS = Tile::WARP_ROWS / STRIP_ROWS;
    static constexpr int TILES = WARP_COLUMNS / 8;
    static constexpr int SLICES = Tile::DEPTH / 16;

    template <bool Transposed, int Extent>
    using Operand = std::conditional_t<Transposed, SharedTile<Tile::DEPTH, Extent>, SharedTile<Extent, Tile::DEPTH>>;
    using A = Operand<A_IS_TRANSPOSED<F>, Tile::ROWS>;
    using B = Operand<B_IS_TRANSPOSED<F>, Tile::COLUMNS>;
    static constexpr int STAGE_BYTES = A::BYTES + B::BYTES;
    static constexpr int SHARED_BYTES = Tile::STAGES * STAGE_BYTES;
    static constexpr int BLOCKS_PER_SM = Tile::BLOCKS_PER_SM;
    static_assert(BLOCKS_PER_SM == 1 || SHARED_BYTES <= (OPERANDS_ARE_F16 ? 32 : 49) * 1024,
                  "two blocks must fit an sm_75 or an sm_86");
    // On sm_75 the next stage waits in the registers that a second slice would take.
    static constexpr int BUFFERS = OPERANDS_ARE_F16 ? 1 : 2;
    static_assert(SLICES % BUFFERS == 0, "the register buffers alternate within a stage");

    using Accumulators = float[STRIPS][TILES + BIAS_TILES<F>][4];

    // The operands of 16 steps of the reduction.
    struct Slice {
        uint32_t a[STRIPS][4];
        uint32_t b[TILES / 2][4];
    };

    // A block runs one job, since a loop would keep the main loop's addresses in registers through the epilogue.
    static DEVICE void run(const Gemm& gemm, const typename Epilogue::Args& args) {
        const Schedule schedule(gemm);
        if (blockIdx.x >= schedule.jobs) return wait_for_previous_kernel();
        const Job job = schedule.job(blockIdx.x);
        wait_for_previous_kernel();

        const int warp = warp_index();
        const int warp_row = warp / WARPS_ACROSS * Tile::WARP_ROWS;
        const int warp_column = warp % WARPS_ACROSS * WARP_COLUMNS;
        const Origin place = {warp_row, warp_column};
        auto strip = [&](int i) { return schedule.strip(job, place.row + i * STRIP_ROWS, place.column); };
        unroll<STRIPS>([&](int i) { Epilogue::template prefetch<WARP_COLUMNS>(args, strip(i)); });

        Accumulators acc;
        start_from(acc, schedule.bias(job), strip(0).column);
        const bool sum_rows = F == Form::Wgrad && owns_bias_gradient(strip(0));
        multiply(acc, schedule, job, place, sum_rows);

        if (strip(0).row >= schedule.row_end || strip(0).column >= gemm.columns) return;
        if (!join_splits(acc, gemm, job.split, job.tile * WARPS + warp)) return;
        DirectStore store;
        finish_strips<Epilogue>(args, strip(0), STRIP_ROWS, acc, store);
    }

    static DEVICE void multiply(Accumulators& acc, const Schedule& schedule, Job job, Origin place, bool sum_rows) {
        const uint32_t ring = shared_base();
        auto next_stage = [](int offset) { return offset + STAGE_BYTES == SHARED_BYTES ? 0 : offset + STAGE_BYTES; };
        // `filling` and `reading` are stages, as byte offsets in the ring.
        int filling = 0;
        int reading = 0;
        int unrequested = job.steps;
        TileCopy<A, THREADS> a_copy;
        TileCopy<B, THREADS> b_copy;
        const float a_scale = OPERANDS_ARE_F16 ? schedule.f16_scale() : 1.f;

        // Commits even when nothing is left, so that a fixed count of pending groups always means the same stage.
        auto request_stage = [&] {
            const bool any_left = unrequested > 0;
            unrequested--;
            if (any_left) {
                a_copy.start({ring + filling}, schedule.gemm.a, schedule.a_origin(job));
                b_copy.start({ring + filling + A::BYTES}, schedule.gemm.b, schedule.b_origin(job));
                schedule.advance(job);
            }
            commit_copies();
            filling = next_stage(filling);
        };
        auto await_stage = [&](int stage) {
            if (unrequested >= 0) {
                a_copy.finish({ring + stage}, a_scale);
                b_copy.finish({ring + stage + A::BYTES});
            }
            wait_for_copies<Tile::STAGES - 2>();
            __syncthreads();
        };
        auto load = [&](Slice& slice, int k) {
            unroll<STRIPS>([&](int i) {
                A{ring + reading}.template load_a<A_IS_TRANSPOSED<F>>(slice.a[i], place.row + 16 * i, k);
            });
            unroll<TILES / 2>([&](int j) {
                B{ring + reading + A::BYTES}.template load_b<B_IS_TRANSPOSED<F>>(slice.b[j], place.column + 16 * j, k);
            });
        };

        unroll<Tile::STAGES - 1>([&](int) { request_stage(); });
        await_stage(reading);
        Slice slices[BUFFERS];
        load(slices[0], 0);
        for (int step = 0; step < job.steps; step++) {
            unroll<SLICES>([&](int s) {
                // The barrier comes a slice early, so that the next stage's first loads overlap this one's last mmas.
                // It also frees the stage that the next request overwrites: all of it is in registers by now.
                auto load_next = [&] {
                    if (s == SLICES - 1) {
                        reading = next_stage(reading);
                        await_stage(reading);
                    }
                    load(slices[(s + 1) % BUFFERS], (s + 1) % SLICES * 16);
                };
                if constexpr (BUFFERS == 2) load_next();
                if (s == 0) request_stage();

                const Slice& slice = slices[s % BUFFERS];
                unroll<TILES>([&](int j) {
                    // One ldmatrix has loaded the operands of two tiles.
                    const uint32_t (&b)[4] = slice.b[j / 2];
                    const int first = j % 2 * 2;
                    unroll<STRIPS>([&](int i) { mma(acc[i][j], slice.a[i], b[first], b[first + 1]); });
                });
                if constexpr (F == Form::Wgrad) {
                    if (sum_rows)
                        unroll<STRIPS>([&](int i) { mma(acc[i][TILES], slice.a[i], OPERAND_ONES, OPERAND_ONES); });
                }
                if constexpr (BUFFERS == 1) load_next();
            });
        }
        if constexpr (OPERANDS_ARE_F16) scale_by(acc, reciprocal_approx(a_scale));
    }
};

}  // namespace sm80
