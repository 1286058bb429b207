// Moves memory for a sentence or two, where a graph's copy, or a wait for weights, costs as much as a layer.
#include "core/ptx.cuh"

constexpr int THREADS = 256;
constexpr int CACHE_LINE_CHUNKS = 128 / sizeof(uint4);

// Copies the batch's upload from the host's memory.
KERNEL(transfer_upload, THREADS, 4, 0)(const __grid_constant__ RangeArgs args) {
    wait_for_previous_kernel();
    const int index = blockIdx.x * THREADS + threadIdx.x;
    if (index < args.count) args.target[index] = args.source[index];
}

// Brings weights into L2 while the layers in front of them leave the memory idle.
KERNEL(transfer_prefetch, THREADS, 4, 0)(const __grid_constant__ RangeArgs args) {
    wait_for_previous_kernel();
    const int index = (blockIdx.x * THREADS + threadIdx.x) * CACHE_LINE_CHUNKS;
    if (index < args.count) prefetch_cache_line(args.source + index);
}
