// Hopper's asynchronous machinery: mbarriers, TMA, and a block of one producer and two consumer warpgroups.
#pragma once

#include "schedule.cuh"

namespace sm90 {

constexpr int WARPGROUP_WARPS = 4;
constexpr int WARPGROUP = WARPGROUP_WARPS * WARP;
constexpr int CONSUMERS = 2;
constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP;
constexpr int MAX_SHARED_BYTES = 227 * 1024;

// A TMA load is a box of 64 × 64 with the 128-byte swizzle or, for one tile's sake, half as wide with the 64-byte one.
constexpr int BOX = 64;
constexpr int BOX_BYTES = BOX * BOX * sizeof(bf16);
constexpr int BOX_SLICES = BOX / 16;

// The swizzle is a function of the address, so boxes must start where its pattern does.
constexpr int BOX_ALIGNMENT = 1024;
DEVICE uint32_t aligned_shared_base() { return (shared_base() + BOX_ALIGNMENT - 1) / BOX_ALIGNMENT * BOX_ALIGNMENT; }

// The producer needs few registers and gives the rest to the consumers: 40 + 2 · 232 = 3 · 168.
DEVICE void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
DEVICE void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

DEVICE void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS * WARPGROUP) : "memory"); }

// Makes this thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Stores four 8×8 matrices. Lane l names row l % 8 of matrix l / 8.
DEVICE void store_matrices(uint32_t address, const uint32_t (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]),
                 "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
}

struct Barrier {
    static constexpr int BYTES = 8;
    uint32_t address;

    DEVICE void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    DEVICE void arrive_for_warp() const {
        __syncwarp();
        if (lane_index() == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    DEVICE void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    // Whether the phase with this parity has ended. On a new barrier, parity 1 has.
    DEVICE bool try_wait(uint32_t parity) const {
        uint32_t ended;
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(address), "r"(parity)
                     : "memory");
        return ended;
    }

    DEVICE void wait(uint32_t parity) const {
        while (!try_wait(parity)) {
        }
    }

    // It traps after about 40 seconds, which is far more than a wait takes even under ncu or compute-sanitizer.
    DEVICE void wait_or_trap(uint32_t parity) const {
        constexpr long long PATIENCE_CYCLES = 1ll << 36;
        if (try_wait(parity)) return;
        const long long start = clock64();
        while (!try_wait(parity)) {
            if (clock64() - start > PATIENCE_CYCLES) __trap();
        }
    }
};

DEVICE void load_box(uint32_t target, const TensorMap& map, Origin origin, Barrier landed) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            target),
        "l"(&map), "r"(origin.column), "r"(origin.row), "r"(landed.address)
        : "memory");
}

DEVICE void prefetch_box(const TensorMap& map, Origin origin) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(origin.column),
                 "r"(origin.row)
                 : "memory");
}

// An operand's boxes continue down the matrix or, if it is transposed, across it.
template <bool Transposed, int BoxColumns = BOX>
DEVICE Origin box_origin(Origin first, int box) {
    return Transposed ? Origin{first.row, first.column + box * BoxColumns}
                      : Origin{first.row + box * BOX, first.column};
}

template <int Count, bool Transposed = false>
DEVICE void load_boxes(uint32_t target, const TensorMap& map, Origin origin, Barrier landed) {
    unroll<Count>(
        [&](int box) { load_box(target + box * BOX_BYTES, map, box_origin<Transposed>(origin, box), landed); });
}

// A ring of stages between the producer and the consumers. Each thread's copy tracks its own position.
//
// Only the producer's waits are bounded, since a trap in a consumer would cost it its extra registers. That is enough:
// the producer stays until every stage has been released, so whatever stalls a consumer stalls it too.
template <int Stages, int StageBytes>
class Ring {
public:
    static constexpr int DATA_BYTES = Stages * StageBytes;
    static constexpr int BARRIER_BYTES = 2 * Stages * Barrier::BYTES;

    struct Stage {
        uint32_t data;
        Barrier full, empty;
    };

    DEVICE Ring(uint32_t data, uint32_t barriers) : data(data), barriers(barriers) {}

    DEVICE void init(int releasing_warps) const {
        unroll<Stages>([&](int i) {
            stage(i).full.init(1);
            stage(i).empty.init(releasing_warps);
        });
    }

    // Gives the producer the next stage, once it is free. The caller then says how many bytes `full` is to expect.
    DEVICE Stage await_free() {
        Stage next = stage(index);
        next.empty.wait_or_trap(parity ^ 1);
        advance();
        return next;
    }

    // Does the same for a caller that loads exactly `bytes` into it.
    DEVICE Stage claim(int bytes = StageBytes) {
        Stage next = await_free();
        next.full.arrive_expecting(bytes);
        return next;
    }

    DEVICE void drain() {
        for (int i = 0; i < Stages; i++) await_free();
    }

    // Gives a consumer the next stage, once it has landed. Each warp arrives on `empty` when its wgmmas have retired.
    DEVICE Stage receive() {
        Stage next = stage(index);
        next.full.wait(parity);
        advance();
        return next;
    }

    DEVICE void skip(unsigned stages) {
        parity ^= (index + stages) / Stages & 1;
        index = (index + stages) % Stages;
    }

    DEVICE Stage stage(uint32_t i) const {
        uint32_t pair = barriers + 2 * i * Barrier::BYTES;
        return {data + i * StageBytes, {pair}, {pair + Barrier::BYTES}};
    }

private:
    DEVICE void advance() {
        index++;
        if (index == Stages) {
            index = 0;
            parity ^= 1;
        }
    }

    // The addresses in shared memory of the first stage and of its barriers.
    uint32_t data, barriers;
    uint32_t index = 0;
    // It flips with each trip around the ring.
    uint32_t parity = 0;
};

// Makes the two consumers use the tensor cores in turn, so that each one's epilogue overlaps the other's wgmmas.
class Turns {
public:
    static constexpr int BYTES = CONSUMERS * Barrier::BYTES;

    DEVICE Turns(uint32_t barriers, int consumer)
        : mine{barriers + (consumer & 1) * Barrier::BYTES},
          theirs{barriers + (~consumer & 1) * Barrier::BYTES},
          parity(consumer == 0) {}

    DEVICE void init() const {
        mine.init(WARPGROUP_WARPS);
        theirs.init(WARPGROUP_WARPS);
    }

    DEVICE void wait() {
        mine.wait(parity);
        parity ^= 1;
    }

    DEVICE void hand_over() const { theirs.arrive_for_warp(); }

private:
    Barrier mine, theirs;
    uint32_t parity;
};

// How an epilogue writes a bf16 output on Hopper: stmatrix into one of the warp's own buffers, then TMA. Warps never
// wait for each other, and the stores drain while the next tile is multiplied.
class TmaStore {
    static constexpr int BUFFERS = 3;
    static constexpr int ROW_BYTES = FRAGMENT_COLUMNS * sizeof(bf16);
    static constexpr int BUFFER_BYTES = STRIP_ROWS * ROW_BYTES;

public:
    static constexpr int WARP_BYTES = BUFFERS * BUFFER_BYTES;

    DEVICE TmaStore(uint32_t buffers, const TensorMap* maps) : buffers(buffers), maps(maps) {}

    DEVICE void operator()(int output, const Matrix&, const Strip& strip, int column, const Packed& packed) {
        uint32_t buffer = buffers + next * BUFFER_BYTES;
        next = next + 1 == BUFFERS ? 0 : next + 1;
        wait_until_read<BUFFERS - 1>();
        const int row = lane_index() % 8;
        // The 64-byte swizzle permutes a row's four chunks of 16 bytes.
        const int chunk = (lane_index() / 8) ^ (row / 2);
        unroll<2>(
            [&](int half) { store_matrices(buffer + (row + 8 * half) * ROW_BYTES + 16 * chunk, packed.at[half]); });
        fence_async_proxy();
        __syncwarp();
        if (lane_index() != 0) return;
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(maps + output),
                     "r"(column), "r"(strip.row), "r"(buffer)
                     : "memory");
        asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }

    // A block may not exit while TMA still reads its shared memory.
    template <int Pending = 0>
    DEVICE void wait_until_read() const {
        if (lane_index() == 0) asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
        __syncwarp();
    }

private:
    uint32_t buffers;
    uint32_t next = 0;
    const TensorMap* maps;
};

}  // namespace sm90
