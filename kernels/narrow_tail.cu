// A narrow tail on mma.sync, for every card; narrow_tail.cuh says what it computes.
#include "narrow_tail.cuh"

#include "core/shared_tile.cuh"

constexpr int THREADS = 128;
constexpr int WARPS = THREADS / WARP;
constexpr int STAGES = stages_of(3);
constexpr int STRIPS = KEPT_ROWS / WARPS / STRIP_ROWS;

template <int Width, Task T>
struct NarrowTail {
    // The widest sums leave registers for fewer logits at a time and, on sm_75, for a smaller stage on its way.
    static constexpr int LOGIT_COLUMNS = Width == 128 && T != Task::Score ? 32 : 64;
    static constexpr int STREAMED_ROWS = OPERANDS_ARE_F16 ? LOGIT_COLUMNS : 64;

    using Kept = SharedTile<KEPT_ROWS, Width>;
    using Streamed = SharedTile<STREAMED_ROWS, Width>;
    static constexpr int SHARED_BYTES = Kept::BYTES + STAGES * Streamed::BYTES;
    static_assert(SHARED_BYTES <= (OPERANDS_ARE_F16 ? 64 : 99) * 1024, "it must fit an sm_75 or an sm_86");

    static constexpr int LOGIT_TILES = LOGIT_COLUMNS / 8;
    using Logits = float[STRIPS][LOGIT_TILES][4];

    const NarrowTailArgs& args;
    float sums[STRIPS][Width / 8][4];
    RunningSums running[STRIPS];

    DEVICE void run() {
        wait_for_previous_kernel();
        const Matrix& kept_matrix = T == Task::Words ? args.scores.words : args.scores.hidden;
        const Matrix& streamed_matrix = T == Task::Words ? args.scores.hidden : args.scores.words;
        const TailSchedule<T, STREAMED_ROWS> schedule(args);
        if (blockIdx.x >= schedule.jobs) return;
        const TailJob job = schedule.job(blockIdx.x);

        // One sentence keeps only one warp busy. Rotating which one spreads an SM's blocks over its four schedulers.
        const unsigned rotated_warp = (warp_index() + blockIdx.x / args.sm_count) % WARPS;
        const int warp_offset = rotated_warp * STRIPS * STRIP_ROWS;
        const int warp_row = job.first_row + warp_offset;
        const Kept kept{shared_base()};
        auto stage = [&](unsigned step) { return Streamed{kept.base + Kept::BYTES + step % STAGES * Streamed::BYTES}; };
        TileCopy<Streamed, THREADS> streamed_copy;
        auto request = [&](int step) {
            if (step < job.end_step) streamed_copy.start(stage(step), streamed_matrix, {step * STREAMED_ROWS, 0});
            commit_copies();
        };
        if (job.first_step < job.end_step) {
            TileCopy<Kept, THREADS> kept_copy;
            kept_copy.start(kept, kept_matrix, {job.first_row, 0});
            kept_copy.finish(kept);
        }
        unroll<STAGES - 1>([&](int i) { request(job.first_step + i); });

        start_from_zero(sums);
        for (int step = job.first_step; step < job.end_step; step++) {
            streamed_copy.finish(stage(step));
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            request(step + STAGES - 1);
            if (warp_row >= schedule.kept_end) continue;

#pragma unroll 1
            for (int offset = 0; offset < STREAMED_ROWS; offset += LOGIT_COLUMNS) {
                const Streamed streamed = stage(step).from_row(offset);
                Logits z;
                multiply(z, kept, warp_offset, streamed);
                weigh(z, warp_row, step * STREAMED_ROWS + offset);
                if constexpr (T != Task::Score) accumulate(z, streamed);
            }
        }
        if (warp_row >= schedule.kept_end) return;
        scale_by(sums, 1 / WEIGHT_SCALE);
        unroll<STRIPS>(
            [&](int i) { write_results(args, schedule, job.part, warp_row + i * STRIP_ROWS, running[i], sums[i]); });
    }

    static DEVICE void multiply(Logits& z, Kept kept, int warp_offset, Streamed streamed) {
        start_from_zero(z);
        unroll<Width / 16>([&](int slice) {
            uint32_t a[STRIPS][4];
            unroll<STRIPS>([&](int i) { kept.template load_a<false>(a[i], warp_offset + 16 * i, 16 * slice); });
            unroll<LOGIT_TILES / 2>([&](int j) {
                uint32_t b[4];
                streamed.template load_b<false>(b, 16 * j, 16 * slice);
                unroll<STRIPS>([&](int i) {
                    mma(z[i][2 * j], a[i], b[0], b[1]);
                    mma(z[i][2 * j + 1], a[i], b[2], b[3]);
                });
            });
        });
    }

    // Turns logits into what the streamed rows, from `first_streamed` on, are weighted by.
    DEVICE void weigh(Logits& z, int warp_row, int first_streamed) {
        if constexpr (T == Task::Words) {
            unroll<LOGIT_TILES>([&](int tile) {
                const TokenPair tokens = TokenPair::load(args.scores, first_streamed + 8 * tile + 2 * quad_lane());
                unroll<STRIPS>([&](int i) { tokens.to_gradient(z[i][tile], warp_row + i * STRIP_ROWS); });
            });
        } else {
            unroll<STRIPS>([&](int i) {
                const RowFactors factors = running[i].absorb(z[i], args.entries - first_streamed);
                if constexpr (T == Task::Expect) rescale(sums[i], factors);
            });
        }
    }

    // sums += z · streamed
    DEVICE void accumulate(const Logits& z, Streamed streamed) {
        unroll<LOGIT_TILES / 2>([&](int slice) {
            uint32_t a[STRIPS][4];
            unroll<STRIPS>([&](int i) { to_operand(a[i], z[i], slice); });
            unroll<Width / 16>([&](int j) {
                uint32_t b[4];
                streamed.template load_b<true>(b, 16 * j, 16 * slice);
                unroll<STRIPS>([&](int i) {
                    mma(sums[i][2 * j], a[i], b[0], b[1]);
                    mma(sums[i][2 * j + 1], a[i], b[2], b[3]);
                });
            });
        });
    }
};

// On sm_75 a stage waits in registers, which leaves room for two blocks only.
#define NARROW_TAIL_KERNEL(name, task, width, blocks_per_sm)                             \
    KERNEL(softmax_tail_##name##_##width, THREADS, OPERANDS_ARE_F16 ? 2 : blocks_per_sm, \
           (NarrowTail<width, Task::task>::SHARED_BYTES))                                \
    (const __grid_constant__ NarrowTailArgs args) { NarrowTail<width, Task::task>{args}.run(); }

NARROW_TAIL_KERNEL(score, Score, 32, 4)
NARROW_TAIL_KERNEL(score, Score, 64, 4)
NARROW_TAIL_KERNEL(score, Score, 128, 2)
NARROW_TAIL_KERNEL(expect, Expect, 32, 3)
NARROW_TAIL_KERNEL(expect, Expect, 64, 2)
NARROW_TAIL_KERNEL(expect, Expect, 128, 2)
NARROW_TAIL_KERNEL(words, Words, 32, 3)
NARROW_TAIL_KERNEL(words, Words, 64, 2)
NARROW_TAIL_KERNEL(words, Words, 128, 2)

// dH = (the expected word vector - the target's) · loss scale. A block takes a row, and a thread a channel.
KERNEL(softmax_tail_hidden, THREADS, 8, 0)(const __grid_constant__ NarrowTailArgs args) {
    wait_for_previous_kernel();
    const ClusterScores& scores = args.scores;
    const int parts = scores.cluster->parts;
    const int columns = scores.hidden.columns;
    const int column = threadIdx.x;
    for (int row = blockIdx.x; row < scores.cluster->rows.count && column < columns; row += gridDim.x) {
        float gradient = 0;
        const int target = scores.targets[row];
        if (target >= 0) {
#pragma unroll 4
            for (int part = row * parts; part < (row + 1) * parts; part++) {
                const float weight = exp_approx(scores.parts[part].x - scores.log_sums[row]);
                gradient += weight * args.expectations[int64_t(part) * columns + column];
            }
            gradient -= __bfloat162float(*element(scores.words, target, column));
        }
        *element(args.hidden_gradient, row, column) = __float2bfloat16(gradient * args.settings->loss_scale);
    }
}
