// A sum over a block, always in the same order.
#pragma once

#include "ptx.cuh"

// Every thread gets the result. It is also a barrier, and may be called again at once.
template <int Threads>
DEVICE float block_sum(float x) {
    __shared__ float warp_sums[Threads / WARP];
    x = lane_sum<WARP>(x);
    if (lane_index() == 0) warp_sums[threadIdx.x / WARP] = x;
    __syncthreads();
    const float warp_sum = lane_index() < Threads / WARP ? warp_sums[lane_index()] : 0.f;
    x = lane_sum<WARP>(warp_sum);
    __syncthreads();
    return x;
}
