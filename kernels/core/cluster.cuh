// Clusters: blocks on neighbouring SMs that reach each other's shared memory. A block's rank is its place in its
// cluster.
//
// Data moves between blocks by TMA alone, and mbarriers say when it has landed. The alternative, plain stores and a
// releasing barrier, costs a fence over the whole GPU's memory.
#pragma once

#include "hopper.cuh"

namespace sm90 {

// The address, in the block of this rank, of what lies at `address` in the caller's.
DEVICE uint32_t in_block(uint32_t rank, uint32_t address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

// The two halves of a barrier over the cluster's threads that have not exited. It orders no memory.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Returns once every block of the cluster has started and has initialised its mbarriers.
DEVICE void share_barriers_with_cluster() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    cluster_arrive();
    cluster_wait();
}

// Arrives once for this warp on each block's copy of `barrier`.
template <int Blocks>
DEVICE void arrive_in_each_block(Barrier barrier) {
    __syncwarp();
    if (lane_index() >= Blocks) return;
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(lane_index(), barrier.address))
                 : "memory");
}

// Loads one box into every block, at the same address, and counts its bytes on each one's copy of `landed`.
template <int Blocks>
DEVICE void multicast_box(uint32_t target, const TensorMap& map, Origin origin, Barrier landed) {
    constexpr uint16_t EVERY_RANK = (1 << Blocks) - 1;
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
        "l"(&map), "r"(origin.column), "r"(origin.row), "r"(landed.address), "h"(EVERY_RANK)
        : "memory");
}

// Copies from the caller's shared memory to `target` in another block, and counts the bytes on that block's `landed`.
// The caller's block must not exit before they have landed.
DEVICE void send_to_block(uint32_t rank, uint32_t target, uint32_t source, int bytes, Barrier landed) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     in_block(rank, target)),
                 "r"(source), "r"(bytes), "r"(in_block(rank, landed.address))
                 : "memory");
}

}  // namespace sm90
