// mma.sync, and how a bf16 matrix becomes its operand. This is all that differs between sm_75 and later cards.
//
// sm_75 has neither bf16 products nor cp.async. Memory holds bf16 there too, and operands turn into f16 on their way
// through registers to shared memory. That is exact from 2^-17 to 65,504. Whatever may be smaller is multiplied by a
// power of two first, and its sums are divided by it.
#pragma once

#include <cuda_fp16.h>

#include "ptx.cuh"

#if __CUDA_ARCH__ >= 800

constexpr bool OPERANDS_ARE_F16 = false;
constexpr uint32_t OPERAND_ONES = 0x3f803f80;

DEVICE uint32_t pack_operands(float low, float high) { return pack_pair(low, high); }

// d (16×8) += a (16×16) · b (16×8)
DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// 16 bytes on their way to shared memory. They are zeros, and `source` is not touched, unless they are `inside`.
struct ChunkCopy {
    DEVICE void start(uint32_t target, const bf16* source, bool inside) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(inside ? 16 : 0)
                     : "memory");
    }

    DEVICE void finish(uint32_t, float) const {}
};

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// How many stages a ring has, of those that it could use.
constexpr int stages_of(int wanted) { return wanted; }

#else

constexpr bool OPERANDS_ARE_F16 = true;
constexpr uint32_t OPERAND_ONES = 0x3c003c00;

// What overflows becomes NaN, which reaches the loss or the gradient. A gate could turn an infinity into a wrong
// number.
DEVICE uint32_t pack_operands(float low, float high) {
    const __half2 rounded = __floats2half2_rn(low, high);
    const __half2 pair = __hfma2(rounded, __float2half2_rn(0.f), rounded);
    return reinterpret_cast<const uint32_t&>(pair);
}

DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    unroll<2>([&](int half) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    });
}

struct ChunkCopy {
    uint4 loaded;

    DEVICE void start(uint32_t, const bf16* source, bool inside) {
        loaded = inside ? *reinterpret_cast<const uint4*>(source) : uint4{};
    }

    DEVICE void finish(uint32_t target, float scale) const {
        auto convert = [&](uint32_t pair) {
            return __uint_as_float(pack_operands(scale * low_half(pair), scale * high_half(pair)));
        };
        store_shared(target, make_float4(convert(loaded.x), convert(loaded.y), convert(loaded.z), convert(loaded.w)));
    }
};

DEVICE void commit_copies() {}

template <int Pending>
DEVICE void wait_for_copies() {}

// Registers hold the one stage that is on its way.
constexpr int stages_of(int) { return 2; }

#endif
