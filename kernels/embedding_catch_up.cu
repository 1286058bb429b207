// Makes up for the updates that an embedding's slabs have missed.
//
// A batch looks up few rows of a large table, and the others only coast and decay. So the update leaves them alone, and
// this kernel replays their steps in registers when they are next needed. The steps are the same whenever that is, so
// validating or saving in between changes no bit.
#include "batch_words.cuh"
#include "update_rules.cuh"

DEVICE void catch_up(const UpdateArgs& args, int index) {
    const uint32_t missed = args.missed[index];
    if (missed == 0) return;
    const Slab slab = args.slabs[index];
    const uint64_t updates = *args.updates;
    const uint32_t latest = updates % args.history_length;
    const bool uses_adamw = args.history[latest].uses_adamw;
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < slab.length; i += 4 * THREADS) {
        float4 values = four(args.values, slab, i);
        float4 mean = four(args.momentum, slab, i);
        float4 square = uses_adamw ? four(args.squares, slab, i) : float4{};
#pragma unroll 1
        for (int ago = missed - 1; ago >= 0; ago--) {
            const Settings& settings = args.history[(latest + args.history_length - ago) % args.history_length];
            if (uses_adamw) {
                move_four(AdamW(settings, updates - ago, true), values, mean, square, {});
            } else {
                move_four(Nesterov(settings), values, mean, square, {});
            }
        }
        four(args.values, slab, i) = values;
        four(args.momentum, slab, i) = mean;
        if (uses_adamw) four(args.squares, slab, i) = square;
    }
    __syncthreads();  // Every warp has read the count.
    if (threadIdx.x == 0) args.missed[index] = 0;
}

// With `words`, this takes the slabs that they lie in, and otherwise all.
KERNEL(embedding_catch_up, THREADS, 4, 0)
(const __grid_constant__ UpdateArgs args, const __grid_constant__ BatchWords words) {
    wait_for_previous_kernel();
    auto slab_of = [&](int index) { return words.distinct ? word_at(words, index) / words.words_per_slab : index; };
    const int count = words.distinct ? words.distinct->count : args.slab_count;
#pragma unroll 1
    for (int index = blockIdx.x; index < count; index += gridDim.x) {
        const int slab = slab_of(index);
        if (index == 0 || slab_of(index - 1) != slab) catch_up(args, slab);
    }
}
