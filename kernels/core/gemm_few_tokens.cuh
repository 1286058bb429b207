// Hopper's forward product for a sentence or two, where a layer takes microseconds and the wait between layers is
// most of that.
//
// A block does everything that does not need the previous layer before it waits for it: it finds its job, and loads the
// bias and its share of the weights. It takes under half of an SM, so that this overlaps the previous layer's blocks.
// A tile's reduction is split over a cluster, whose blocks add their sums through shared memory.
#pragma once

#include "cluster.cuh"
#include "wgmma.cuh"

namespace sm90 {

template <class Epilogue>
struct FewTokens {
    static_assert(Epilogue::FORM == Form::Forward, "the weights are taken as they are stored");
    struct Tile {
        static constexpr int ROWS = 32;
        static constexpr int COLUMNS = BOX;
        static constexpr int DEPTH = BOX;
    };
    static constexpr int STRIPS = Tile::ROWS / STRIP_ROWS;
    static constexpr int TILES = Tile::COLUMNS / 8;
    // The largest cluster that every Hopper card can launch.
    static constexpr int MAX_SPLITS = 8;
    // One warpgroup multiplies, and one more warp loads.
    static constexpr int THREADS = WARPGROUP + WARP;

    // A stage is the tokens' rows, then the weights. A wgmma always takes 64 rows, so it reads on into the weights, and
    // the two warps that get those products discard them.
    static constexpr int STAGES = 5;
    static constexpr int ROWS_BYTES = Tile::ROWS * BOX * sizeof(bf16);
    using Stages = Ring<STAGES, ROWS_BYTES + BOX_BYTES>;

    // Shared memory, in order: the ring, the sums that this block sends, those that it receives, barriers.
    static constexpr int SUMS_BYTES = STRIP_ROWS * Tile::COLUMNS * sizeof(float);
    static constexpr int OUTBOX_AT = Stages::DATA_BYTES;
    static constexpr int INBOX_AT = OUTBOX_AT + STRIPS * SUMS_BYTES;
    static constexpr int BARRIERS_AT = INBOX_AT + MAX_SPLITS * SUMS_BYTES;
    static constexpr int DELIVERED_AT = BARRIERS_AT + Stages::BARRIER_BYTES;
    static constexpr int SHARED_BYTES = BOX_ALIGNMENT + DELIVERED_AT + Barrier::BYTES;
    static_assert(2 * SHARED_BYTES + 1024 <= MAX_SHARED_BYTES, "the next layer's block must fit beside this one");

    using Accumulators = float[1][TILES][4];

    static DEVICE void run(const Gemm& gemm, const typename Epilogue::Args& args, const GemmMaps& maps) {
        const Schedule<Form::Forward, Tile> schedule(gemm);
        // Whole clusters leave here, since the count of jobs is a multiple of their size.
        if (blockIdx.x >= schedule.jobs) return wait_for_previous_kernel();
        const unsigned tile = blockIdx.x / gemm.splits;
        const unsigned split = blockIdx.x % gemm.splits;
        const Job job = schedule.job(tile, split);

        const uint32_t shared = aligned_shared_base();
        Stages ring(shared, shared + BARRIERS_AT);
        if (threadIdx.x == 0) {
            prefetch_map(maps.a);
            ring.init(WARPGROUP_WARPS);
            Barrier{shared + DELIVERED_AT}.init(1);
        }
        fence_async_proxy();
        __syncthreads();
        share_barriers_with_cluster();

        const int warp = warp_index();
        if (warp == WARPGROUP_WARPS) {
            if (lane_index() == 0) produce(schedule, job, maps, ring);
            return;
        }
        Accumulators acc;
        start_from(acc, schedule.bias(job), job.column);
        pin(acc);
        const Strip strip = schedule.strip(job, warp * STRIP_ROWS, 0);
        const bool is_split = gemm.splits > 1;
        // The block of rank 0 finishes the first strip, and that of rank 1 the second.
        const bool finishes = warp < STRIPS && (!is_split || job.split == warp);
        wait_for_previous_kernel();
        const auto finish = start_epilogue(args, strip, finishes);
        multiply(acc, job.steps, ring);

        if (warp >= STRIPS || strip.row >= schedule.row_end) return;
        if (is_split) {
            if (finishes) {
                gather(acc, shared, job.split, gemm.splits);
            } else {
                send(acc, shared, job.split, warp);
            }
            cluster_arrive();
        }
        if (finishes) finish(acc[0]);
        // A sender's shared memory must last until the receivers, which arrive only then, have all of it.
        if (is_split) cluster_wait();
    }

    // Starts the loads that the epilogue would otherwise wait for after the join, and returns the rest of it.
    static DEVICE auto start_epilogue(const typename Epilogue::Args& args, Strip strip, bool finishes) {
        // A strip without rows loads nothing.
        if (!finishes) strip.row_end = 0;
        if constexpr (Epilogue::HAS_DROPOUT) {
            return Epilogue::start(args, strip);
        } else {
            return [&args, strip](float (&sums)[TILES][4]) {
                DirectStore store;
                Epilogue::finish(args, strip, sums, store);
            };
        }
    }

    static DEVICE void produce(const Schedule<Form::Forward, Tile>& schedule, Job job, const GemmMaps& maps,
                               Stages ring) {
        auto load_weights = [&](const Job& at) {
            const auto stage = ring.claim();
            load_box(stage.data + ROWS_BYTES, maps.b, schedule.b_origin(at), stage.full);
            return stage;
        };

        // The weights that do not fit the ring are brought as far as L2.
        Job ahead = job;
#pragma unroll 1
        for (int step = 0; step < job.steps; step++) {
            if (step < STAGES) {
                load_weights(ahead);
            } else {
                prefetch_box(maps.b, schedule.b_origin(ahead));
            }
            schedule.advance(ahead);
        }
        wait_for_previous_kernel();
#pragma unroll 1
        for (int step = 0; step < job.steps; step++) {
            const auto stage = step < STAGES ? ring.stage(step) : load_weights(job);
            load_box(stage.data, maps.a, schedule.a_origin(job), stage.full);
            schedule.advance(job);
        }
        ring.drain();
    }

    static DEVICE void multiply(Accumulators& acc, int steps, Stages ring) {
        __builtin_assume(steps > 0);
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            const auto stage = ring.receive();
            multiply_boxes(acc, stage.data, stage.data + ROWS_BYTES);
            stage.empty.arrive_for_warp();
        }
    }

    // A strip's sums are stored as [tile][lane][4], and each lane reads back its own part.
    static DEVICE uint32_t lane_sums(uint32_t sums, int tile) {
        return sums + (tile * WARP + lane_index()) * sizeof(float4);
    }

    static DEVICE void put(const Accumulators& acc, uint32_t sums) {
        unroll<TILES>([&](int tile) {
            const float (&d)[4] = acc[0][tile];
            store_shared(lane_sums(sums, tile), make_float4(d[0], d[1], d[2], d[3]));
        });
    }

    static DEVICE void send(const Accumulators& acc, uint32_t shared, int own_rank, int strip) {
        const uint32_t outbox = shared + OUTBOX_AT + strip * SUMS_BYTES;
        put(acc, outbox);
        fence_async_proxy();
        __syncwarp();
        const uint32_t slot = shared + INBOX_AT + own_rank * SUMS_BYTES;
        if (lane_index() == 0) send_to_block(strip, slot, outbox, SUMS_BYTES, {shared + DELIVERED_AT});
        __syncwarp();
    }

    // Adds all blocks' sums in the order of their ranks, so that the result does not depend on timing.
    static DEVICE void gather(Accumulators& acc, uint32_t shared, int own_rank, int splits) {
        const uint32_t inbox = shared + INBOX_AT;
        const Barrier delivered = {shared + DELIVERED_AT};
        put(acc, inbox + own_rank * SUMS_BYTES);
        if (lane_index() == 0) delivered.arrive_expecting((splits - 1) * SUMS_BYTES);
        delivered.wait(0);
        __syncwarp();

        start_from_zero(acc);
#pragma unroll 1
        for (int rank = 0; rank < splits; rank++) {
            unroll<TILES>([&](int tile) {
                const float4 sums = load_shared(lane_sums(inbox + rank * SUMS_BYTES, tile));
                float (&d)[4] = acc[0][tile];
                d[0] += sums.x;
                d[1] += sums.y;
                d[2] += sums.z;
                d[3] += sums.w;
            });
        }
    }
};

}  // namespace sm90
