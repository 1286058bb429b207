// A narrow tail of width 96 or 128 on wgmma; narrow_tail.cuh says what it computes.
//
// Each consumer keeps 64 rows. Its exponentials take as long as a product, and run on another unit, so the two are
// overlapped twice, as in FlashAttention-3 (Shah et al., 2024). The consumers take turns at the tensor cores, and each
// starts the next step's logits before it adds the previous step's exponentials to its sums:
//
//     consumer 0    logits 1 | sums 0 |                    logits 2 | sums 1 |
//                            | exponentials 1 |                     | exponentials 2 |
//     consumer 1                      | logits 1 | sums 0 |                  | logits 2 | sums 1 |
//                                                | exponentials 1 |                     | exponentials 2 |
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#include "core/wgmma.cuh"
#include "narrow_tail.cuh"

using namespace sm90;

// Kept and streamed tiles are both 128 × 128, as four boxes. Those of the same channels are stacked, so that the tile
// serves as it is for the logits, whose reduction runs over channels, and transposed for the sums, over rows.
//
//                    channels 0-63    channels 64-127
//     rows 0-63          box 0             box 2
//     rows 64-127        box 1             box 3
constexpr int WIDTH = 128;
constexpr int STREAMED_ROWS = 128;
constexpr int STACK_BYTES = 2 * BOX_BYTES;
constexpr int TILE_BYTES = 2 * STACK_BYTES;
static_assert(KEPT_ROWS == STREAMED_ROWS && KEPT_ROWS == CONSUMERS * BOX);

// For the words' gradient, a streamed tile is followed by its rows' TokenPairs.
constexpr int PAIRS = STREAMED_ROWS / 2;
constexpr int PAIRS_BYTES = PAIRS * sizeof(TokenPair);
static_assert(PAIRS_BYTES % BOX_ALIGNMENT == 0 && sizeof(TokenPair) == sizeof(float4));

// With two kept tiles, the next job's arrives while this one runs.
using KeptStages = Ring<2, TILE_BYTES>;
using StreamedStages = Ring<4, TILE_BYTES + PAIRS_BYTES>;

constexpr int STREAMED_AT = KeptStages::DATA_BYTES;
constexpr int KEPT_BARRIERS_AT = STREAMED_AT + StreamedStages::DATA_BYTES;
constexpr int STREAMED_BARRIERS_AT = KEPT_BARRIERS_AT + KeptStages::BARRIER_BYTES;
constexpr int TURNS_AT = STREAMED_BARRIERS_AT + StreamedStages::BARRIER_BYTES;
constexpr int SHARED_BYTES = BOX_ALIGNMENT + TURNS_AT + Turns::BYTES;
static_assert(SHARED_BYTES <= MAX_SHARED_BYTES);

template <Task T>
struct HopperTail {
    static constexpr int LOGIT_TILES = STREAMED_ROWS / 8;
    static constexpr int SUM_TILES = WIDTH / 8;
    static constexpr int SUM_SLICES = STREAMED_ROWS / 16;
    using Schedule = TailSchedule<T, STREAMED_ROWS>;
    using Logits = float[1][LOGIT_TILES][4];
    using Sums = float[1][SUM_TILES][4];
    using Operand = uint32_t[SUM_SLICES][4];

    const NarrowTailArgs& args;
    KeptStages kept_ring;
    StreamedStages streamed_ring;
    Turns turns;

    static DEVICE void run(const NarrowTailArgs& args, const NarrowTailMaps& maps) {
        const uint32_t shared = aligned_shared_base();
        const int warp = warp_index();
        const int consumer = warp / WARPGROUP_WARPS - 1;
        HopperTail block{args,
                         {shared, shared + KEPT_BARRIERS_AT},
                         {shared + STREAMED_AT, shared + STREAMED_BARRIERS_AT},
                         {shared + TURNS_AT, consumer}};
        if (threadIdx.x == 0) {
            prefetch_map(maps.hidden);
            prefetch_map(maps.words);
            block.kept_ring.init(CONSUMERS * WARPGROUP_WARPS);
            block.streamed_ring.init(CONSUMERS * WARPGROUP_WARPS);
            block.turns.init();
        }
        fence_async_proxy();
        __syncthreads();
        wait_for_previous_kernel();

        if (consumer < 0) {
            become_producer();
            if (warp == 0) block.produce(maps);
        } else {
            become_consumer();
            block.consume(consumer, (warp - WARPGROUP_WARPS) * STRIP_ROWS);
        }
    }

    // A box that starts at or past `row_end` would hold stale rows, whose NaNs survive a weight of zero. It is taken
    // from beyond the matrix instead, where TMA reads zeros.
    static DEVICE void load_tile(uint32_t target, Barrier landed, const TensorMap& map, const Matrix& matrix,
                                 int first_row, int row_end) {
        __syncwarp();
        if (lane_index() != 0) return;
        landed.arrive_expecting(TILE_BYTES);
        unroll<4>([&](int box) {
            const int row = first_row + box % 2 * BOX;
            const int source_row = row < row_end ? row : matrix.rows;
            const int column = box / 2 * BOX;
            load_box(target + box * BOX_BYTES, map, {source_row, column}, landed);
        });
    }

    // A whole warp runs this, since the TokenPairs are computed and not copied.
    DEVICE void produce(const NarrowTailMaps& maps) {
        constexpr bool KEEPS_WORDS = T == Task::Words;
        const Schedule schedule(args);
        const ClusterScores& scores = args.scores;
        for (int index = blockIdx.x; index < schedule.jobs; index += gridDim.x) {
            const TailJob job = schedule.job(index);
            const auto kept = kept_ring.await_free();
            load_tile(kept.data, kept.full, KEEPS_WORDS ? maps.words : maps.hidden,
                      KEEPS_WORDS ? scores.words : scores.hidden, job.first_row, schedule.kept_end);
            for (int step = job.first_step; step < job.end_step; step++) {
                const int first_row = step * STREAMED_ROWS;
                const auto streamed = streamed_ring.await_free();
                if (KEEPS_WORDS) write_pairs(streamed.data + TILE_BYTES, first_row, schedule.streamed_end);
                load_tile(streamed.data, streamed.full, KEEPS_WORDS ? maps.hidden : maps.words,
                          KEEPS_WORDS ? scores.hidden : scores.words, first_row, schedule.streamed_end);
            }
        }
        streamed_ring.drain();
        kept_ring.drain();
    }

    DEVICE void write_pairs(uint32_t target, int first_token, int token_end) const {
        TokenPair pairs[PAIRS / WARP];
        unroll<PAIRS / WARP>([&](int pass) {
            const int token = first_token + 2 * (pass * WARP + lane_index());
            pairs[pass] = token < token_end ? TokenPair::load(args.scores, token) : TokenPair::none();
        });
        unroll<PAIRS / WARP>([&](int pass) {
            const auto [shifts, targets] = pairs[pass];
            const float4 bits = {shifts[0], shifts[1], __int_as_float(targets[0]), __int_as_float(targets[1])};
            store_shared(target + (pass * WARP + lane_index()) * sizeof(TokenPair), bits);
        });
    }

    static DEVICE TokenPair read_pair(uint32_t pairs, int tile) {
        const float4 bits = load_shared(pairs + (4 * tile + quad_lane()) * sizeof(TokenPair));
        return {{bits.x, bits.y}, {__float_as_int(bits.z), __float_as_int(bits.w)}};
    }

    DEVICE void consume(int consumer, int warp_row) {
        const Schedule schedule(args);
        // The first wgmma overwrites the logits, but ptxas serialises those whose accumulators were never set.
        Logits z;
        start_from_zero(z);
        for (int index = blockIdx.x; index < schedule.jobs; index += gridDim.x) {
            const TailJob job = schedule.job(index);
            const int row = job.first_row + warp_row;
            RunningSums running;
            Sums sums;
            start_from_zero(sums);

            // Turns the logits of one step into what the streamed rows are weighted by.
            auto weigh = [&](int step, uint32_t streamed) -> RowFactors {
                if constexpr (T == Task::Words) {
                    const uint32_t pairs = streamed + TILE_BYTES;
                    unroll<LOGIT_TILES>([&](int tile) { read_pair(pairs, tile).to_gradient(z[0][tile], row); });
                    return {1.f, 1.f};
                } else {
                    return running.absorb(z[0], schedule.streamed_end - step * STREAMED_ROWS);
                }
            };
            const auto kept = kept_ring.receive();
            const uint32_t own_rows = kept.data + consumer * BOX_BYTES;
            if constexpr (T == Task::Score) {
                stream_logits(job, own_rows, z, weigh);
            } else if (job.first_step < job.end_step) {
                stream_logits_and_sums(job, own_rows, z, sums, weigh);
            }
            kept.empty.arrive_for_warp();
            write_results(args, schedule, job.part, row, running, sums[0]);
        }
    }

    template <class Weigh>
    DEVICE void stream_logits(const TailJob& job, uint32_t kept, Logits& z, Weigh weigh) {
        for (int step = job.first_step; step < job.end_step; step++) {
            const auto streamed = streamed_ring.receive();
            compute_logits(z, kept, streamed.data);
            streamed.empty.arrive_for_warp();
            weigh(step, streamed.data);
        }
    }

    template <class Weigh>
    DEVICE void stream_logits_and_sums(const TailJob& job, uint32_t kept, Logits& z, Sums& sums, Weigh weigh) {
        Operand weights;
        auto keep_weights = [&] { unroll<SUM_SLICES>([&](int slice) { to_operand(weights[slice], z[0], slice); }); };
        auto previous = streamed_ring.receive();
        auto await_sums = [&] {
            wgmma_wait<0>();
            pin(sums);
            pin(weights);
            previous.empty.arrive_for_warp();
        };

        compute_logits(z, kept, previous.data);
        weigh(job.first_step, previous.data);
        keep_weights();
        auto streamed = receive_unless_done(job, job.first_step + 1);
        for (int step = job.first_step + 1; step < job.end_step; step++) {
            turns.wait();
            pin(sums);
            pin(weights);
            start_logits(z, kept, streamed.data);
            start_sums(sums, weights, previous.data);
            turns.hand_over();

            wgmma_wait<1>();
            pin(z);
            const RowFactors factors = weigh(step, streamed.data);
            // Waiting for the next stage here ends a basic block. Within one, ptxas would move the wait for the sums in
            // front of the exponentials, which are to overlap them.
            pin(z);
            const auto next = receive_unless_done(job, step + 1);
            await_sums();
            if constexpr (T == Task::Expect) rescale(sums[0], factors);
            keep_weights();
            previous = streamed;
            streamed = next;
        }
        pin(sums);
        pin(weights);
        start_sums(sums, weights, previous.data);
        await_sums();
    }

    DEVICE StreamedStages::Stage receive_unless_done(const TailJob& job, int step) {
        return step < job.end_step ? streamed_ring.receive() : StreamedStages::Stage{};
    }

    DEVICE void compute_logits(Logits& z, uint32_t kept, uint32_t streamed) {
        turns.wait();
        start_logits(z, kept, streamed);
        turns.hand_over();
        wgmma_wait<0>();
        pin(z);
    }

    // z = kept · streamedᵀ
    static DEVICE void start_logits(Logits& z, uint32_t kept, uint32_t streamed) {
        pin(z);
        wgmma_fence();
        unroll<WIDTH / 16>([&](int slice) {
            const uint32_t stack = slice / BOX_SLICES * STACK_BYTES;
            const uint64_t a = descriptor<false>(kept + stack, slice % BOX_SLICES);
            const uint64_t b = descriptor<false>(streamed + stack, slice % BOX_SLICES);
            if (slice == 0) {
                wgmma_overwrite(z[0], a, b);
            } else {
                wgmma<STREAMED_ROWS, false, false>(z[0], a, b);
            }
        });
        wgmma_commit();
    }

    // sums += weights · streamed
    static DEVICE void start_sums(Sums& sums, const Operand& weights, uint32_t streamed) {
        wgmma_fence();
        unroll<SUM_SLICES>([&](int slice) {
            wgmma_from_registers<WIDTH, true>(sums[0], weights[slice],
                                              descriptor<true, BOX, STREAMED_ROWS>(streamed, slice));
        });
        wgmma_commit();
    }
};

#define HOPPER_TAIL_KERNEL(name, task)                                                           \
    KERNEL(softmax_tail_##name##_sm90_128, THREADS, 1, SHARED_BYTES)                             \
    (const __grid_constant__ NarrowTailArgs args, const __grid_constant__ NarrowTailMaps maps) { \
        HopperTail<Task::task>::run(args, maps);                                                 \
    }

HOPPER_TAIL_KERNEL(score, Score)
HOPPER_TAIL_KERNEL(expect, Expect)
HOPPER_TAIL_KERNEL(words, Words)

#endif
