// Named wrappers for the PTX that every card has, and the small vocabulary that every kernel uses.
#pragma once

#include "../abi.cuh"

#define DEVICE __device__ __forceinline__

// Declares a kernel with a plain name, and exports its Geometry as `name_geometry`.
#define KERNEL(name, threads, blocks_per_sm, shared_bytes)                                 \
    extern "C" __device__ const Geometry name##_geometry = {(threads), int(shared_bytes)}; \
    extern "C" __global__ void __launch_bounds__((threads), (blocks_per_sm)) name

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE int lane_index() { return threadIdx.x % WARP; }

// The shuffle tells the compiler that the result is the same in every lane, so it can use uniform registers.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, int(threadIdx.x) / WARP, 0); }

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Calls body(0) to body(Count - 1), unrolled, so that arrays indexed by the argument stay in registers.
template <int Count, class Body>
DEVICE void unroll(Body body) {
#pragma unroll
    for (int i = 0; i < Count; i++) body(i);
}

// ---- Arithmetic: one special-function instruction each ----

DEVICE float exp2_approx(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float reciprocal_approx(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float tanh_approx(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float exp_approx(float x) { return exp2_approx(x * LOG2_E); }

DEVICE uint32_t pack_pair(float low, float high) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
}

DEVICE float low_half(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float high_half(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }

// These two reduce each aligned group of Lanes lanes, and every lane gets the result.
template <int Lanes>
DEVICE float lane_sum(float x) {
#pragma unroll
    for (int mask = Lanes / 2; mask > 0; mask /= 2) x += __shfl_xor_sync(ALL_LANES, x, mask);
    return x;
}

template <int Lanes>
DEVICE float lane_max(float x) {
#pragma unroll
    for (int mask = Lanes / 2; mask > 0; mask /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, mask));
    return x;
}

// ---- Memory ----

DEVICE bf16* element(const Matrix& matrix, int row, int column) {
    return matrix.data + (int64_t(row) * matrix.pitch + column);
}

// The block's dynamic shared memory, as an address in the shared window.
DEVICE uint32_t shared_base() {
    extern __shared__ __align__(128) char dynamic_shared[];
    return uint32_t(__cvta_generic_to_shared(dynamic_shared));
}

DEVICE void store_shared(uint32_t address, uint32_t word) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

DEVICE void store_shared(uint32_t address, float4 four) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(four.x), "f"(four.y), "f"(four.z),
                 "f"(four.w)
                 : "memory");
}

DEVICE float4 load_shared(uint32_t address) {
    float4 four;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
                 : "r"(address)
                 : "memory");
    return four;
}

// What was written before one block's store is visible after another's load has seen it.
DEVICE void store_release(uint32_t* flag, uint32_t value) {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

DEVICE uint32_t load_acquire(const uint32_t* flag) {
    uint32_t value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

DEVICE void prefetch_cache_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Loads four 8×8 matrices. Lane l names row l % 8 of matrix l / 8.
template <bool Transposed>
DEVICE void load_matrices(uint32_t (&r)[4], uint32_t address) {
    if constexpr (Transposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(address)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(address)
                     : "memory");
    }
}

// Transposes an 8×8 matrix, of which lane l holds two columns of row l / 4.
DEVICE uint32_t transpose_matrix(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// ---- Dependent launch ----

// From Hopper on, a kernel may start while the one before it still runs. Until this returns it may read only the
// batch's upload and the layers' parameters, which change in a graph's last kernel alone. Every kernel calls it, so the
// wait reaches back through the whole chain; the next kernel may start now.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
