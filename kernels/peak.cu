// The tensor cores with nothing to wait for, which is the arithmetic limit that benchmarks are judged against.
//
// Both kernels multiply ones for some turns. Each thread then writes how many multiply-adds its sums have counted.
#include "core/mma.cuh"

constexpr int PEAK_THREADS = 256;

template <int Tiles>
DEVICE void write_count(const float (&sums)[Tiles][4], float* counts) {
    float count = 0;
    unroll<Tiles * 4>([&](int i) { count += sums[i / 4][i % 4]; });
    counts[blockIdx.x * PEAK_THREADS + threadIdx.x] = count;
}

KERNEL(peak_mma, PEAK_THREADS, 2, 0)(float* counts, int turns) {
    // Independent sums hide the instruction's latency.
    constexpr int CHAINS = 8;
    const uint32_t ones[4] = {OPERAND_ONES, OPERAND_ONES, OPERAND_ONES, OPERAND_ONES};
    float sums[CHAINS][4];
    // The compiler would merge chains that began alike. These beginnings add up to zero.
    unroll<CHAINS * 4>([&](int i) { sums[i / 4][i % 4] = i % 2 ? i / 4 : -(i / 4); });
    wait_for_previous_kernel();
    for (int turn = 0; turn < turns; turn++) {
        unroll<CHAINS>([&](int chain) { mma(sums[chain], ones, OPERAND_ONES, OPERAND_ONES); });
    }
    write_count(sums, counts);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#include "core/wgmma.cuh"

using namespace sm90;

// The widest product reads the least shared memory for its work. Its first box is also the left operand.
constexpr int COLUMNS = 256;
constexpr int OPERAND_BYTES = COLUMNS / BOX * BOX_BYTES;

KERNEL(peak_wgmma, PEAK_THREADS, 1, BOX_ALIGNMENT + OPERAND_BYTES)(float* counts, int turns) {
    const uint32_t ones = aligned_shared_base();
    for (int at = 4 * threadIdx.x; at < OPERAND_BYTES; at += 4 * PEAK_THREADS) store_shared(ones + at, OPERAND_ONES);
    fence_async_proxy();
    __syncthreads();
    wait_for_previous_kernel();

    float sums[1][COLUMNS / 8][4] = {};
    for (int turn = 0; turn < turns; turn++) {
        pin(sums);
        wgmma_fence();
        unroll<BOX_SLICES>([&](int slice) {
            wgmma<COLUMNS, false, false>(sums[0], descriptor<false>(ones, slice), descriptor<false>(ones, slice));
        });
        wgmma_commit();
        // While this warpgroup waits, the other keeps the tensor cores busy.
        wgmma_wait<0>();
        pin(sums);
    }
    write_count(sums[0], counts);
}

#endif
