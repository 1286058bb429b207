// Hopper's main loop. One block per SM walks the tiles. Its producer thread keeps a ring of stages full by TMA, across
// tile boundaries, and two consumer warpgroups multiply them with wgmma and run the epilogue.
#pragma once

#include "cluster.cuh"
#include "shared_tile.cuh"
#include "wgmma.cuh"

namespace sm90 {

// Cooperating consumers take 64 rows of each tile. Under ping-pong each takes every other tile whole, which hides the
// epilogue, and so suits short reductions.
//
// With two Blocks, a cluster shares a tile that is twice as tall. Both need the same B, so each loads half of its boxes
// for both, and L2 is asked for a third less.
template <int Columns, bool PingPong = false, int Blocks = 1>
struct TileOf {
    static constexpr int BLOCKS = Blocks;
    static constexpr int BLOCK_ROWS = 128;
    static constexpr int ROWS = BLOCKS * BLOCK_ROWS;
    static constexpr int COLUMNS = Columns;
    static constexpr int DEPTH = BOX;
    static constexpr bool PING_PONG = PingPong;
    // The last tile of a row is computed only this wide, if that covers it. The 1,728 columns of a gated layer of 850
    // are then 6 · 256 + 192, and the 864 of its gradients 3 · 224 + 192.
    static constexpr int LAST_COLUMNS = Columns > 192 ? 192 : Columns;
};
using Tile128x256 = TileOf<256>;
// Only gradients use this one, as a gate's halves would not fit.
using Tile128x224 = TileOf<224>;
using Tile128x192 = TileOf<192>;
using Tile128x128 = TileOf<128, true>;
using Tile128x64 = TileOf<64>;
using Tile256x256_multicast = TileOf<256, false, 2>;
using Tile256x224_multicast = TileOf<224, false, 2>;

template <class Tile, class Epilogue, class Schedule = ScheduleFor<Epilogue, Tile>>
struct MainLoop {
    static constexpr Form F = Epilogue::FORM;
    static constexpr bool TRANSPOSE_A = A_IS_TRANSPOSED<F>;
    static constexpr bool TRANSPOSE_B = B_IS_TRANSPOSED<F>;
    // A wgmma reads whole spans of the swizzle.
    static constexpr int B_BOX_COLUMNS = Tile::COLUMNS % BOX == 0 ? BOX : BOX / 2;
    static constexpr int B_BOX_BYTES = BOX * B_BOX_COLUMNS * sizeof(bf16);
    static constexpr int A_BOXES = Tile::BLOCK_ROWS / BOX;
    static constexpr int A_BYTES = A_BOXES * BOX_BYTES;
    static_assert(F != Form::Forward || Tile::COLUMNS % 64 == 0, "forward epilogues take 64 columns at a time");
    static constexpr int STRIPS = Tile::PING_PONG ? A_BOXES : 1;
    static constexpr int TILES = Tile::COLUMNS / 8;
    // The warps of all blocks that work on one tile.
    static constexpr int TILE_WARPS = Tile::ROWS / STRIP_ROWS / STRIPS;
    // Under ping-pong the whole epilogue is hidden already.
    static constexpr bool DRAWS_EARLY = Epilogue::HAS_DROPOUT && !Tile::PING_PONG;

    // Shared memory, in order: the ring, the warps' store buffers, a tile of ones, barriers.
    static constexpr int STAGE_BYTES = A_BYTES + Tile::COLUMNS * BOX * sizeof(bf16);
    using Stages = Ring<200 * 1024 / STAGE_BYTES, STAGE_BYTES>;
    static constexpr int STORES_AT = Stages::DATA_BYTES;
    static constexpr int ONES_AT = STORES_AT + CONSUMERS * WARPGROUP_WARPS * TmaStore::WARP_BYTES;
    static constexpr int ONES_BYTES = 1024;
    static constexpr int BARRIERS_AT = ONES_AT + ONES_BYTES;
    static constexpr int TURNS_AT = BARRIERS_AT + Stages::BARRIER_BYTES;
    static constexpr int THREADS = sm90::THREADS;
    static constexpr int SHARED_BYTES = BOX_ALIGNMENT + TURNS_AT + Turns::BYTES;
    static_assert(SHARED_BYTES <= MAX_SHARED_BYTES && ONES_AT % BOX_ALIGNMENT == 0);

    using Accumulators = float[STRIPS][TILES + BIAS_TILES<F>][4];

    static DEVICE void run(const Gemm& gemm, const typename Epilogue::Args& args, const GemmMaps& maps) {
        const uint32_t shared = aligned_shared_base();
        const int warp = warp_index();
        const int consumer = warp / WARPGROUP_WARPS - 1;
        Stages ring(shared, shared + BARRIERS_AT);
        Turns turns(shared + TURNS_AT, consumer);
        if (threadIdx.x == 0) {
            prefetch_map(maps.a);
            prefetch_map(maps.b);
            ring.init(TILE_WARPS);
            turns.init();
        }
        if (F == Form::Wgrad && threadIdx.x < ONES_BYTES / 4) {
            store_shared(shared + ONES_AT + 4 * threadIdx.x, OPERAND_ONES);
        }
        fence_async_proxy();
        __syncthreads();
        if constexpr (Tile::BLOCKS > 1) share_barriers_with_cluster();
        wait_for_previous_kernel();

        if (consumer < 0) {
            become_producer();
            if (threadIdx.x == 0) produce(gemm, maps, ring);
        } else {
            become_consumer();
            TmaStore store(shared + STORES_AT + (warp - WARPGROUP_WARPS) * TmaStore::WARP_BYTES, maps.outputs);
            consume(gemm, args, ring, turns, store, consumer, warp % WARPGROUP_WARPS, shared + ONES_AT);
            store.wait_until_read();
        }
    }

    static DEVICE int rank() { return blockIdx.x % Tile::BLOCKS; }

    // Calls `body` with this block's rows of each of its cluster's jobs.
    template <class Body>
    static DEVICE void each_job(const Schedule& schedule, Body body) {
        for (int index = blockIdx.x / Tile::BLOCKS; index < schedule.jobs; index += gridDim.x / Tile::BLOCKS) {
            Job job = schedule.job(index);
            job.row += rank() * Tile::BLOCK_ROWS;
            body(job);
        }
    }

    static DEVICE bool is_narrow(const Gemm& gemm, const Job& job) {
        return Tile::LAST_COLUMNS < Tile::COLUMNS && gemm.columns - job.column <= Tile::LAST_COLUMNS;
    }

    static DEVICE void produce(const Gemm& gemm, const GemmMaps& maps, Stages ring) {
        const Schedule schedule(gemm);
        each_job(schedule, [&](Job job) {
            const int columns = is_narrow(gemm, job) ? Tile::LAST_COLUMNS : Tile::COLUMNS;
            const int b_boxes = columns / B_BOX_COLUMNS;
            while (job.steps > 0) {
                const auto stage = ring.claim(A_BYTES + b_boxes * B_BOX_BYTES);
                load_boxes<A_BOXES, TRANSPOSE_A>(stage.data, maps.a, schedule.a_origin(job), stage.full);
                unroll<Tile::COLUMNS / B_BOX_COLUMNS>([&](int box) {
                    if (box >= b_boxes || box % Tile::BLOCKS != rank()) return;
                    const uint32_t target = stage.data + A_BYTES + box * B_BOX_BYTES;
                    const Origin origin = box_origin<TRANSPOSE_B, B_BOX_COLUMNS>(schedule.b_origin(job), box);
                    if constexpr (Tile::BLOCKS > 1) {
                        multicast_box<Tile::BLOCKS>(target, maps.b, origin, stage.full);
                    } else {
                        load_box(target, maps.b, origin, stage.full);
                    }
                });
                job.steps--;
                schedule.advance(job);
            }
        });
        // This also keeps the block alive for as long as its partner's warps arrive on its barriers.
        ring.drain();
    }

    static DEVICE void consume(const Gemm& gemm, const typename Epilogue::Args& args, Stages ring, Turns turns,
                               TmaStore& store, int consumer, int warp, uint32_t ones) {
        const Schedule schedule(gemm);
        const int first_box = Tile::PING_PONG ? 0 : consumer;
        // Under ping-pong, this is the consumer that takes the current job.
        int owner = 1;
        each_job(schedule, [&](const Job& job) {
            owner ^= 1;
            if (Tile::PING_PONG && owner != consumer) return ring.skip(job.steps);
            auto strip = [&](int i) { return schedule.strip(job, (first_box + i) * BOX + warp * STRIP_ROWS, 0); };
            unroll<STRIPS>([&](int i) { Epilogue::template prefetch<Tile::COLUMNS>(args, strip(i)); });
            auto masks = early_masks(args, strip(0));

            Accumulators acc;
            start_from(acc, schedule.bias(job), job.column);
            const bool sums_rows = F == Form::Wgrad && owns_bias_gradient(strip(0));
            const Reduction reduction = {schedule, job, first_box, sums_rows, ones};
            // ptxas serialises wgmmas of two widths that share a loop.
            if (is_narrow(gemm, job)) {
                reduction.template run<Tile::LAST_COLUMNS>(acc, ring, turns, masks);
            } else {
                reduction.template run<Tile::COLUMNS>(acc, ring, turns, masks);
            }

            if (strip(0).row >= schedule.row_end) return;
            const int tile_warp = (rank() * CONSUMERS + first_box) * WARPGROUP_WARPS + warp;
            if (!join_splits(acc, gemm, job.split, job.tile * TILE_WARPS + tile_warp)) return;
            if constexpr (DRAWS_EARLY) {
                masks.draw_rest();
                Epilogue::finish(args, strip(0), acc[0], store, masks);
            } else {
                finish_strips<Epilogue>(args, strip(0), BOX, acc, store);
            }
        });
    }

    struct NoMasks {
        DEVICE void draw_next() {}
    };

    static DEVICE auto early_masks(const typename Epilogue::Args& args, const Strip& strip) {
        if constexpr (DRAWS_EARLY) {
            return Epilogue::template early_masks<Tile::COLUMNS>(args, strip);
        } else {
            return NoMasks{};
        }
    }

    // One consumer's walk through the stages of one job.
    struct Reduction {
        const Schedule& schedule;
        Job job;
        int first_box;
        // Whether it also computes the bias gradient, against the tile at `ones`.
        bool sums_rows;
        uint32_t ones;

        template <int Columns, class AnyMasks>
        DEVICE void run(Accumulators& acc, Stages& ring, Turns& turns, AnyMasks& masks) const {
            if constexpr (Schedule::SCALES_A) {
                run_scaled<Columns>(acc, ring, masks);
            } else {
                run_plain<Columns>(acc, ring, turns, masks);
            }
        }

        template <int Columns, class AnyMasks>
        DEVICE void run_plain(Accumulators& acc, Stages& ring, Turns& turns, AnyMasks& masks) const {
            if (Tile::PING_PONG) turns.wait();
            pin(acc);
            // Only an empty tail's weight gradient has no steps. With a way around the loop, ptxas would put copies of
            // the bias between the wgmmas and their wait, and serialise them.
            if (F != Form::Wgrad) __builtin_assume(job.steps > 0);
            Job cursor = job;
            Barrier previous = {};
            for (int step = 0; step < job.steps; step++) {
                const auto stage = ring.receive();
                // Widths are padded to half a box, so the last stage of a tap may be half empty.
                const bool half_empty = F != Form::Wgrad && cursor.depth + BOX > schedule.gemm.a.columns;
                if (half_empty) {
                    multiply<Columns, BOX_SLICES / 2, false>(acc, stage.data);
                } else if (sums_rows) {
                    multiply<Columns, BOX_SLICES, F == Form::Wgrad>(acc, stage.data);
                } else {
                    multiply<Columns, BOX_SLICES, false>(acc, stage.data);
                }
                // One stage's wgmmas stay in flight, so the tensor cores never wait for this loop.
                wgmma_wait<1>();
                if (step > 0) release(previous);
                previous = stage.empty;
                masks.draw_next();
                schedule.advance(cursor);
            }
            if (Tile::PING_PONG) turns.hand_over();
            wgmma_wait<0>();
            pin(acc);
            if (job.steps > 0) release(previous);
        }

        // A goes through registers to be scaled, and these can be filled again only when a stage's wgmmas have
        // retired. The other consumer has the tensor cores meanwhile.
        template <int Columns, class AnyMasks>
        DEVICE void run_scaled(Accumulators& acc, Stages& ring, AnyMasks& masks) const {
            static_assert(!Tile::PING_PONG, "each consumer takes one box of A");
            const int warp_row = warp_index() % WARPGROUP_WARPS * STRIP_ROWS;
            if (F != Form::Wgrad) __builtin_assume(job.steps > 0);
            Job cursor = job;
            auto scales = schedule.a_scales(cursor, first_box * BOX + warp_row);
            for (int step = 0; step < job.steps; step++) {
                const auto stage = ring.receive();
                const SharedTile<BOX, BOX> box{stage.data + first_box * BOX_BYTES};
                uint32_t a[BOX_SLICES][4];
                unroll<BOX_SLICES>([&](int slice) {
                    box.template load_a<TRANSPOSE_A>(a[slice], warp_row, 16 * slice);
                    scales.apply(a[slice], slice);
                });
                schedule.advance(cursor);
                scales = schedule.a_scales(cursor, first_box * BOX + warp_row);
                pin(a);
                pin(acc);
                wgmma_fence();
                unroll<BOX_SLICES>([&](int slice) {
                    const uint64_t b = descriptor<TRANSPOSE_B, B_BOX_COLUMNS>(stage.data + A_BYTES, slice);
                    wgmma_from_registers<Columns, TRANSPOSE_B>(acc[0], a[slice], b);
                });
                wgmma_commit();
                masks.draw_next();
                wgmma_wait<0>();
                pin(acc);
                pin(a);
                release(stage.empty);
                if constexpr (F == Form::Wgrad) {
                    if (sums_rows)
                        unroll<BOX_SLICES>([&](int i) { mma(acc[0][TILES], a[i], OPERAND_ONES, OPERAND_ONES); });
                }
            }
        }

        template <int Columns, int Slices, bool SumsRows>
        DEVICE void multiply(Accumulators& acc, uint32_t stage) const {
            wgmma_fence();
            unroll<Slices>([&](int slice) {
                const uint64_t b = descriptor<TRANSPOSE_B, B_BOX_COLUMNS>(stage + A_BYTES, slice);
                unroll<STRIPS>([&](int i) {
                    const uint64_t a = descriptor<TRANSPOSE_A>(stage + (first_box + i) * BOX_BYTES, slice);
                    wgmma<Columns, TRANSPOSE_A, TRANSPOSE_B>(acc[i], a, b);
                    if constexpr (SumsRows) wgmma<8, TRANSPOSE_A, false>(acc[i] + TILES, a, descriptor<false>(ones, 0));
                });
            });
            wgmma_commit();
        }

        // Each producer of a cluster writes into every block's stage, so all must hear that this one is free.
        static DEVICE void release(Barrier empty) {
            if constexpr (Tile::BLOCKS > 1) {
                arrive_in_each_block<Tile::BLOCKS>(empty);
            } else {
                empty.arrive_for_warp();
            }
        }
    };
};

}  // namespace sm90
