// Joins an epilogue to every main loop and tile of the architecture being compiled.
//
// An epilogue is a type with:
//   FORM                               which of the three products it follows
//   Args                               its kernel argument
//   prefetch<Columns>(args, strip)     hints, given before the main loop
//   finish(args, strip, acc, store)    turns one strip of sums into results
//   HAS_DROPOUT                        whether it also has early_masks<Columns>(args, strip), and a finish for them
#pragma once

#include "gemm_sm80.cuh"

#define SM80_KERNEL(name, Epilogue, tile)                                                                    \
    using name##_sm80_##tile##_loop = sm80::MainLoop<sm80::Tile##tile, Epilogue>;                            \
    KERNEL(name##_sm80_##tile, name##_sm80_##tile##_loop::THREADS, name##_sm80_##tile##_loop::BLOCKS_PER_SM, \
           name##_sm80_##tile##_loop::SHARED_BYTES)                                                          \
    (const __grid_constant__ Gemm gemm, const __grid_constant__ Epilogue::Args args) {                       \
        name##_sm80_##tile##_loop::run(gemm, args);                                                          \
    }

// Turing has no room for the large tile, and Hopper has better ones.
#if __CUDA_ARCH__ >= 800 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define LARGE_SM80_KERNEL(name, Epilogue) SM80_KERNEL(name, Epilogue, 128x256)
#else
#define LARGE_SM80_KERNEL(name, Epilogue)
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm_few_tokens.cuh"
#include "gemm_sm90.cuh"

#define SM90_KERNEL(name, Epilogue, tile)                                                                      \
    using name##_sm90_##tile##_loop = sm90::MainLoop<sm90::Tile##tile, Epilogue>;                              \
    KERNEL(name##_sm90_##tile, name##_sm90_##tile##_loop::THREADS, 1, name##_sm90_##tile##_loop::SHARED_BYTES) \
    (const __grid_constant__ Gemm gemm, const __grid_constant__ Epilogue::Args args,                           \
     const __grid_constant__ GemmMaps maps) {                                                                  \
        name##_sm90_##tile##_loop::run(gemm, args, maps);                                                      \
    }

#define FEW_TOKENS_KERNEL(name, Epilogue)                                                                     \
    KERNEL(name##_sm90_32x64, sm90::FewTokens<Epilogue>::THREADS, 2, sm90::FewTokens<Epilogue>::SHARED_BYTES) \
    (const __grid_constant__ Gemm gemm, const __grid_constant__ Epilogue::Args args,                          \
     const __grid_constant__ GemmMaps maps) {                                                                 \
        sm90::FewTokens<Epilogue>::run(gemm, args, maps);                                                     \
    }
#else
#define SM90_KERNEL(name, Epilogue, tile)
#define FEW_TOKENS_KERNEL(name, Epilogue)
#endif

// These three are the same list as TILES in src/backend/cuda/tiles.rs.
#define COMMON_KERNELS(name, Epilogue)   \
    LARGE_SM80_KERNEL(name, Epilogue)    \
    SM80_KERNEL(name, Epilogue, 128x128) \
    SM80_KERNEL(name, Epilogue, 128x64)  \
    SM80_KERNEL(name, Epilogue, 32x64)   \
    SM90_KERNEL(name, Epilogue, 128x256) \
    SM90_KERNEL(name, Epilogue, 128x192) \
    SM90_KERNEL(name, Epilogue, 128x128) \
    SM90_KERNEL(name, Epilogue, 128x64)

#define FORWARD_KERNELS(name, Epilogue)            \
    COMMON_KERNELS(name, Epilogue)                 \
    SM90_KERNEL(name, Epilogue, 256x256_multicast) \
    FEW_TOKENS_KERNEL(name, Epilogue)

#define GRADIENT_KERNELS(name, Epilogue)           \
    COMMON_KERNELS(name, Epilogue)                 \
    SM90_KERNEL(name, Epilogue, 128x224)           \
    SM90_KERNEL(name, Epilogue, 256x256_multicast) \
    SM90_KERNEL(name, Epilogue, 256x224_multicast)

// The defaults of an epilogue that has no work to do before the sums are there.
struct PlainEpilogue {
    static constexpr bool HAS_DROPOUT = false;

    template <int Columns, class Args>
    static DEVICE void prefetch(const Args&, const Strip&) {}
};
