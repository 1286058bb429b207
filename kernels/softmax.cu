// The softmax over the head, a wide tail or the whole vocabulary, and the loss.
//
// Logits exist only in the product's accumulators. Each strip leaves its rows' largest logit and sum of exponentials,
// and a small kernel merges those parts. Training also keeps the exponentials: in bf16 they have three good digits
// where a logit would have one or two, and the gradient then needs no second exp.
#include "core/block_sum.cuh"
#include "core/gemm.cuh"

struct LogSumExp : PlainEpilogue {
    using Args = LogitsArgs;
    static constexpr Form FORM = Form::Forward;
    enum Output { EXPONENTIALS };

    template <int Tiles, class Store>
    static DEVICE void finish(const Args& args, const Strip& strip, float (&acc)[Tiles][4], Store& store) {
        constexpr int COLUMNS = 8 * Tiles;
        const RowPair rows = rows_of(strip);
        const RowPair targets = look_up(args.targets, rows);
        const int lane_column = strip.column + 2 * quad_lane();

        unroll<2>([&](int half) {
            const int row = rows.at[half];
            if (args.logits && targets.at[half] >= 0) {
                unroll<Tiles>([&](int tile) {
                    const int column = strip.column + 8 * tile;
                    if (column >= strip.column_end) return;
                    const float2 pair = {acc[tile][2 * half], acc[tile][2 * half + 1]};
                    *f32_pair(args.logits, strip.column_end, row, column) = pair;
                });
            }
            // Padding must get no probability.
            if (strip.column + COLUMNS > args.entries) {
                each_in_row(acc, half,
                            [&](float& z, int offset) { z = offset < args.entries - lane_column ? z : -INFINITY; });
            }
            // A lane holds the first two of every eight columns from `lane_column` on.
            const int target = targets.at[half] - lane_column;
            const bool holds_target = unsigned(target) < COLUMNS && target % 8 < 2;
            if (__any_sync(ALL_LANES, holds_target)) {
                float logit = 0;
                each_in_row(acc, half, [&](float z, int offset) { logit = offset == target ? z : logit; });
                if (holds_target) args.target_logits[row] = logit;
            }

            float largest = -INFINITY;
            float sum = 0;
            each_in_row(acc, half, [&](float z, int) { largest = fmaxf(largest, z); });
            largest = lane_max<4>(largest);
            const float shift = -largest * LOG2_E;
            each_in_row(acc, half, [&](float& z, int) {
                z = exp2_approx(fmaf(z, LOG2_E, shift));
                sum += z;
            });
            sum = lane_sum<4>(sum);
            if (quad_lane() == 0) args.parts[int64_t(row) * args.part_count + strip.column / COLUMNS] = {largest, sum};
        });

        if (!args.exponentials.data) return;
        unroll<Tiles / 4>([&](int index) {
            const int column = strip.column + index * FRAGMENT_COLUMNS;
            if (column >= strip.column_end) return;
            store(EXPONENTIALS, args.exponentials, strip, column, pack(take_fragment(acc, index)));
        });
    }
};

FORWARD_KERNELS(softmax_logits, LogSumExp)

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int LOSS_THREADS = 1024;

// One warp merges a row's parts, and returns its target's log-probability within the cluster.
DEVICE float merge_row(const ClusterScores& scores, int row) {
    const int count = scores.cluster->parts;
    const int target = scores.targets[row];
    const float2* parts = scores.parts + int64_t(row) * count;
    float largest = -INFINITY;
    float sum = 0;
#pragma unroll 4
    for (int i = lane_index(); i < count; i += WARP) largest = fmaxf(largest, parts[i].x);
    largest = lane_max<WARP>(largest);
#pragma unroll 4
    for (int i = lane_index(); i < count; i += WARP) sum += parts[i].y * exp_approx(parts[i].x - largest);
    const float log_sum = largest + logf(lane_sum<WARP>(sum));
    if (lane_index() == 0) scores.log_sums[row] = log_sum;

    float logit = 0;
    if (scores.target_logits) {
        logit = scores.target_logits[row];
    } else {
        for (int column = 2 * lane_index(); column < scores.hidden.columns; column += 2 * WARP) {
            uint32_t h = *reinterpret_cast<const uint32_t*>(element(scores.hidden, row, column));
            uint32_t w = *reinterpret_cast<const uint32_t*>(element(scores.words, target, column));
            logit += low_half(h) * low_half(w) + high_half(h) * high_half(w);
        }
        logit = lane_sum<WARP>(logit);
    }
    // Rounding must not put a probability above 1, and a NaN must get through.
    return logit > log_sum ? 0.f : logit - log_sum;
}

// A tail word's log-probability is its tail's in the head plus its own in the tail. Rows without a target get 0.
KERNEL(softmax_merge, THREADS, 4, 0)(const __grid_constant__ MergeArgs args) {
    wait_for_previous_kernel();
    const ClusterScores& head = args.clusters[0];
    for (int row = blockIdx.x * WARPS + warp_index(); row < head.cluster->rows.count; row += gridDim.x * WARPS) {
        float logprob = head.targets[row] < 0 ? 0.f : merge_row(head, row);
        const int slot = args.cluster_count > 1 ? args.slots[row] : -1;
        if (slot >= 0) {
            int tail = args.cluster_count - 1;
            while (slot < args.clusters[tail].first_slot) tail--;
            logprob += merge_row(args.clusters[tail], slot - args.clusters[tail].first_slot);
        }
        if (lane_index() == 0) args.logprobs[row] = logprob;
    }
}

KERNEL(softmax_loss, LOSS_THREADS, 1, 0)(const __grid_constant__ LossArgs args) {
    wait_for_previous_kernel();
    float sum = 0;
#pragma unroll 8
    for (int row = threadIdx.x; row < args.tokens->count; row += LOSS_THREADS) sum += args.logprobs[row];
    sum = block_sum<LOSS_THREADS>(sum);
    if (threadIdx.x == 0) *args.report = {-double(sum) * args.settings->loss_scale};
}

// What turns one row's exponentials into (probability - onehot) · loss scale.
struct RowGradient {
    const LogitGradientArgs& args;
    int row;
    int target = args.scores.targets[row];
    float log_sum = args.scores.log_sums[row];
    float loss_scale = args.settings->loss_scale * (args.loss_weights ? args.loss_weights[row] : 1.f);

    DEVICE float scale(int part) const {
        const float largest = args.scores.parts[int64_t(row) * args.scores.cluster->parts + part].x;
        return loss_scale * exp_approx(largest - log_sum);
    }

    // Replaces the eight from `column` on. A row without a target becomes zero.
    DEVICE void rewrite(int column) const {
        uint4& eight = *reinterpret_cast<uint4*>(element(args.exponentials, row, column));
        if (target < 0) {
            eight = {};
            return;
        }
        const uint4 loaded = eight;
        const uint32_t pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
        const float factor = scale(unsigned(column) / args.part_columns);
        float dz[8];
        unroll<4>([&](int pair) {
            dz[2 * pair] = factor * low_half(pairs[pair]);
            dz[2 * pair + 1] = factor * high_half(pairs[pair]);
        });
        if (unsigned(target - column) < 8) {
            // This comes from the f32 logit, since p - 1 cancels when the model is sure.
            const float own = loss_scale * (exp_approx(args.scores.target_logits[row] - log_sum) - 1.f);
            unroll<8>([&](int i) { dz[i] = column + i == target ? own : dz[i]; });
        }
        eight = {pack_pair(dz[0], dz[1]), pack_pair(dz[2], dz[3]), pack_pair(dz[4], dz[5]), pack_pair(dz[6], dz[7])};
    }
};

KERNEL(softmax_gradient, THREADS, 4, 0)(const __grid_constant__ LogitGradientArgs args) {
    wait_for_previous_kernel();
    for (int row = blockIdx.x; row < args.scores.cluster->rows.count; row += gridDim.x) {
        const RowGradient gradient{args, row};
        for (int column = 8 * threadIdx.x; column < args.exponentials.columns; column += 8 * THREADS) {
            gradient.rewrite(column);
        }
    }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Rewrites only the part that holds a row's target, and leaves the others' factors to softmax_products.cu.
KERNEL(softmax_scales, THREADS, 4, 0)(const __grid_constant__ LogitGradientArgs args) {
    wait_for_previous_kernel();
    const Cluster cluster = *args.scores.cluster;
    for (int row = blockIdx.x * WARPS + warp_index(); row < cluster.rows.count; row += gridDim.x * WARPS) {
        const RowGradient gradient{args, row};
        const bool has_target = gradient.target >= 0;
        const int target_part = gradient.target / args.part_columns;
        for (int part = lane_index(); part < cluster.parts; part += WARP) {
            const float scale = !has_target ? 0.f : part == target_part ? 1.f : gradient.scale(part);
            args.part_scales[int64_t(part) * args.exponentials.rows + row] = scale;
        }
        // A part is at most 256 columns, which is eight for each lane.
        const int offset = 8 * lane_index();
        const int column = target_part * args.part_columns + offset;
        if (has_target && offset < args.part_columns && column < args.exponentials.columns) gradient.rewrite(column);
    }
}
#endif
