// wgmma: a warpgroup of four warps multiplies 64 × 16 by 16 × N, asynchronously, from tiles that TMA has swizzled.
#pragma once

#include "hopper.cuh"

namespace sm90 {

// Describes 16 steps of the reduction, the `slice`th such, in boxes of BoxColumns that start at `address`.
//
// The stride offset is eight rows of a box. A plain operand has the reduction along its rows: a slice is 32 bytes
// further, and boxes stack into one tall tile. A transposed one has it down the rows: a slice is 16 rows further, and
// the leading offset leads past StackedRows to the box with the next columns.
template <bool Transposed, int BoxColumns = BOX, int StackedRows = BOX>
DEVICE uint64_t descriptor(uint32_t address, int slice) {
    static_assert(BoxColumns == BOX || (Transposed && BoxColumns == BOX / 2), "a row is one span of the swizzle");
    constexpr uint32_t ROW_BYTES = BoxColumns * sizeof(bf16);
    constexpr uint64_t LEADING_OFFSET = Transposed ? StackedRows * ROW_BYTES : 16;
    constexpr uint64_t STRIDE_OFFSET = 8 * ROW_BYTES;
    constexpr uint64_t SWIZZLE = ROW_BYTES == 128 ? 1 : 2;
    constexpr uint32_t SLICE_BYTES = Transposed ? 16 * ROW_BYTES : 32;
    // A descriptor counts addresses and offsets in units of 16 bytes.
    constexpr uint64_t LAYOUT = (LEADING_OFFSET / 16) << 16 | (STRIDE_OFFSET / 16) << 32 | SWIZZLE << 62;
    const uint32_t start = (address & 0x3ffff) / 16 + slice * SLICE_BYTES / 16;
    return LAYOUT | start;
}

// Orders earlier register writes before the next wgmma.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler cannot see that a fence or a wait concerns the accumulators. This keeps their other uses on its side.
template <int Strips, int Tiles>
DEVICE void pin(float (&acc)[Strips][Tiles][4]) {
    unroll<Strips * Tiles * 4>([&](int i) {
        const int strip = i / 4 / Tiles;
        const int tile = i / 4 % Tiles;
        asm volatile("" : "+f"(acc[strip][tile][i % 4])::"memory");
    });
}

// This does the same for an operand in registers, which a wgmma reads until it retires.
template <int Slices>
DEVICE void pin(uint32_t (&operand)[Slices][4]) {
    unroll<Slices * 4>([&](int i) { asm volatile("" : "+r"(operand[i / 4][i % 4])::"memory"); });
}

// Inline PTX has no arrays, so each register is spelled out.
// clang-format off
#define NAMES_0 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_1 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_2 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_3 \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_4 \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define TILE(t) "+f"(d[t][0]), "+f"(d[t][1]), "+f"(d[t][2]), "+f"(d[t][3])
#define TILES(t) TILE(t), TILE(t + 1), TILE(t + 2), TILE(t + 3), TILE(t + 4), TILE(t + 5), TILE(t + 6), TILE(t + 7)
#define WGMMA_IF(adds, n, results, operands, transposes)                    \
    "{ .reg .pred add; setp.ne.b32 add, " #adds ", 0; "                     \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" results "}, " operands ", add, 1, 1, " transposes "; }"
#define WGMMA(n, results, operands, transposes) WGMMA_IF(1, n, results, operands, transposes)
#define INPUTS "l"(a), "l"(b), "n"(int(TransposeA)), "n"(int(TransposeB))
#define REGISTER_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(TransposeB))

// d (64 × N) += a · b, where d is N / 8 tiles of this warp's strip.
template <int N, bool TransposeA, bool TransposeB>
DEVICE void wgmma(float (*d)[4], uint64_t a, uint64_t b) {
    if constexpr (N == 8) {
        asm volatile(WGMMA(8, "%0, %1, %2, %3", "%4, %5", "%6, %7") : TILE(0) : INPUTS);
    } else if constexpr (N == 64) {
        asm volatile(WGMMA(64, NAMES_0, "%32, %33", "%34, %35") : TILES(0) : INPUTS);
    } else if constexpr (N == 128) {
        asm volatile(WGMMA(128, NAMES_0 NAMES_1, "%64, %65", "%66, %67") : TILES(0), TILES(8) : INPUTS);
    } else if constexpr (N == 192) {
        asm volatile(WGMMA(192, NAMES_0 NAMES_1 NAMES_2, "%96, %97", "%98, %99")
                     : TILES(0), TILES(8), TILES(16) : INPUTS);
    } else if constexpr (N == 224) {
        asm volatile(WGMMA(224, NAMES_0 NAMES_1 NAMES_2 NAMES_3, "%112, %113", "%114, %115")
                     : TILES(0), TILES(8), TILES(16), TILE(24), TILE(25), TILE(26), TILE(27) : INPUTS);
    } else {
        static_assert(N == 256, "no wrapper for this width");
        asm volatile(WGMMA(256, NAMES_0 NAMES_1 NAMES_2 NAMES_3 NAMES_4, "%128, %129", "%130, %131")
                     : TILES(0), TILES(8), TILES(16), TILES(24) : INPUTS);
    }
}

// d = a · b for N = 128, which spares clearing d.
DEVICE void wgmma_overwrite(float (&d)[16][4], uint64_t a, uint64_t b) {
    asm volatile(WGMMA_IF(0, 128, NAMES_0 NAMES_1, "%64, %65", "0, 0") : TILES(0), TILES(8) : "l"(a), "l"(b));
}

// d += a · b, with `a` in registers as mma.sync has it. They must not change until the wgmma retires.
template <int N, bool TransposeB = false>
DEVICE void wgmma_from_registers(float (*d)[4], const uint32_t (&a)[4], uint64_t b) {
    if constexpr (N == 64) {
        asm volatile(WGMMA(64, NAMES_0, "{%32, %33, %34, %35}, %36", "%37") : TILES(0) : REGISTER_INPUTS);
    } else if constexpr (N == 128) {
        asm volatile(WGMMA(128, NAMES_0 NAMES_1, "{%64, %65, %66, %67}, %68", "%69")
                     : TILES(0), TILES(8) : REGISTER_INPUTS);
    } else if constexpr (N == 192) {
        asm volatile(WGMMA(192, NAMES_0 NAMES_1 NAMES_2, "{%96, %97, %98, %99}, %100", "%101")
                     : TILES(0), TILES(8), TILES(16) : REGISTER_INPUTS);
    } else {
        static_assert(N == 256, "no wrapper for this width");
        asm volatile(WGMMA(256, NAMES_0 NAMES_1 NAMES_2 NAMES_3 NAMES_4, "{%128, %129, %130, %131}, %132", "%133")
                     : TILES(0), TILES(8), TILES(16), TILES(24) : REGISTER_INPUTS);
    }
}
// clang-format on

// sums += rows · weightsᵀ for one box of each, and waits. Where loads are the limit, a stage is better freed at once
// than kept in flight.
DEVICE void multiply_boxes(float (&sums)[1][BOX / 8][4], uint32_t rows, uint32_t weights) {
    pin(sums);
    wgmma_fence();
    unroll<BOX_SLICES>([&](int slice) {
        wgmma<BOX, false, false>(sums[0], descriptor<false>(rows, slice), descriptor<false>(weights, slice));
    });
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
}

#undef NAMES_0
#undef NAMES_1
#undef NAMES_2
#undef NAMES_3
#undef NAMES_4
#undef TILE
#undef TILES
#undef WGMMA_IF
#undef WGMMA
#undef INPUTS
#undef REGISTER_INPUTS

}  // namespace sm90
