// The softmax over a tail of width 128 or less, with no rows × words buffer.
//
// Such a tail has most of the vocabulary and so little width that one trip of its logits through memory costs more
// than computing them twice. It is attention with the word vectors W as both keys and values. A block keeps 128 rows of
// one matrix and streams the other past them:
//
//     Score      keeps hidden rows H, streams W      each row's log-sum-exp, online
//     Expect     the same                            and Σ exp(logit) · W, from which dH follows
//     Words      keeps W, streams H                  dW = (P - onehot)ᵀ · H, with P computed again
//
// No probability is skipped, so the gradients are exact. A tail has few rows, so the first two split its words between
// blocks, and softmax_merge joins the parts.
//
// This file has the arithmetic on one strip of logits. narrow_tail.cu feeds it from mma.sync, and narrow_tail_sm90.cu
// from wgmma.
#pragma once

#include "core/mma.cuh"
#include "core/schedule.cuh"

enum class Task { Score, Expect, Words };

constexpr int KEPT_ROWS = 128;
// A large tail's probabilities are about 2^-17, so in f16 they are multiplied by this.
constexpr float WEIGHT_SCALE = OPERANDS_ARE_F16 ? 1 << 15 : 1;

// One tile of kept rows, and the steps of the streamed matrix that pass it.
struct TailJob {
    int first_row;
    int part;
    int first_step, end_step;
};

template <Task T, int StreamedRows>
struct TailSchedule {
    // The rows in use of each matrix.
    int kept_end, streamed_end;
    int tiles, parts, jobs;

    DEVICE explicit TailSchedule(const NarrowTailArgs& args) {
        const Cluster cluster = *args.scores.cluster;
        // Padded words must keep a zero gradient, and their probabilities are not zero.
        kept_end = T == Task::Words ? args.entries : cluster.rows.count;
        streamed_end = T == Task::Words ? cluster.rows.count : args.entries;
        tiles = ceil_div(kept_end, KEPT_ROWS);
        parts = T == Task::Words ? 1 : cluster.parts;
        jobs = tiles * parts;
    }

    // Neighbouring jobs stream the same part, and share it in L2.
    DEVICE TailJob job(unsigned index) const {
        const unsigned tile = index % tiles;
        const unsigned part = index / tiles;
        const unsigned steps = ceil_div(streamed_end, StreamedRows);
        const int first_row = int(tile) * KEPT_ROWS;
        const int first_step = steps * part / parts;
        const int end_step = steps * (part + 1) / parts;
        return {first_row, int(part), first_step, end_step};
    }
};

// A factor for a lane's upper and lower row.
struct RowFactors {
    float at[2];
};

// The log-sum-exp of a strip's rows so far, as their largest logits and this lane's share of Σ exp(logit - largest).
struct RunningSums {
    float largest[2] = {-INFINITY, -INFINITY};
    float total[2] = {};

    // Turns logits into exp(logit - largest), or into zero from column `words` on. Returns what earlier sums of such
    // exponentials must be scaled by.
    template <int Tiles>
    DEVICE RowFactors absorb(float (&z)[Tiles][4], int words) {
        if (words < 8 * Tiles) {
            const int limit = words - 2 * quad_lane();
            unroll<2>([&](int half) {
                each_in_row(z, half, [&](float& logit, int offset) { logit = offset < limit ? logit : -INFINITY; });
            });
        }
        RowFactors factors;
        unroll<2>([&](int half) {
            float top = largest[half];
            each_in_row(z, half, [&](float logit, int) { top = fmaxf(top, logit); });
            top = lane_max<4>(top);
            factors.at[half] = exp_approx(largest[half] - top);
            largest[half] = top;
            total[half] *= factors.at[half];

            const float shift = -top * LOG2_E;
            each_in_row(z, half, [&](float& logit, int) {
                logit = exp2_approx(fmaf(logit, LOG2_E, shift));
                total[half] += logit;
            });
        });
        return factors;
    }
};

template <int Tiles>
DEVICE void rescale(float (&sums)[Tiles][4], RowFactors factors) {
    // After the first few steps a new largest logit is rare.
    if (!__any_sync(ALL_LANES, factors.at[0] != 1.f || factors.at[1] != 1.f)) return;
    unroll<Tiles>([&](int tile) { unroll<4>([&](int i) { sums[tile][i] *= factors.at[i / 2]; }); });
}

// What the words' gradient needs of two neighbouring tokens.
struct TokenPair {
    // A probability is exp2(logit · log₂e + shift), which is zero for a row that has no target.
    float shifts[2];
    int targets[2];

    static DEVICE TokenPair none() { return {{-INFINITY, -INFINITY}, {-1, -1}}; }

    static DEVICE TokenPair load(const ClusterScores& scores, int first_token) {
        const int2 targets = *reinterpret_cast<const int2*>(scores.targets + first_token);
        const float2 log_sums = *reinterpret_cast<const float2*>(scores.log_sums + first_token);
        auto shift = [](int target, float log_sum) { return target < 0 ? -INFINITY : -LOG2_E * log_sum; };
        return {{shift(targets.x, log_sums.x), shift(targets.y, log_sums.y)}, {targets.x, targets.y}};
    }

    // Turns one tile of logits into probability - onehot. Its rows are words, and its columns tokens.
    DEVICE void to_gradient(float (&tile)[4], int first_word) const {
        unroll<4>([&](int i) {
            const int word = first_word + lane_index() / 4 + 8 * (i / 2);
            tile[i] = exp2_approx(fmaf(tile[i], LOG2_E, shifts[i % 2]));
            if (word == targets[i % 2]) tile[i] -= 1.f;
        });
    }
};

// Two tiles of accumulators are exactly the A operand of one slice of the next product.
template <int Tiles>
DEVICE void to_operand(uint32_t (&a)[4], const float (&z)[Tiles][4], int slice) {
    unroll<4>([&](int i) {
        const int tile = 2 * slice + i / 2;
        const int half = i % 2;
        const float* pair = z[tile] + 2 * half;
        a[i] = pack_operands(WEIGHT_SCALE * pair[0], WEIGHT_SCALE * pair[1]);
    });
}

// Writes what a job has found for the strip of kept rows at `row`.
template <Task T, int StreamedRows, int Tiles>
DEVICE void write_results(const NarrowTailArgs& args, const TailSchedule<T, StreamedRows>& schedule, int part, int row,
                          const RunningSums& running, float (&sums)[Tiles][4]) {
    const int columns = args.scores.hidden.columns;
    const Strip strip = {row, schedule.kept_end, 0, columns};
    if constexpr (T == Task::Words) {
        const float scale = args.settings->loss_scale;
        unroll<Tiles>([&](int tile) { unroll<4>([&](int i) { sums[tile][i] *= scale; }); });
        write_f32<Tiles>(args.word_gradients, columns, strip, sums, args.accumulate);
    } else {
        const RowPair rows = rows_of(strip);
        unroll<2>([&](int half) {
            const float total = lane_sum<4>(running.total[half]);
            if (quad_lane() != 0 || rows.at[half] < 0) return;
            args.scores.parts[rows.at[half] * schedule.parts + part] = {running.largest[half], total};
        });
    }
    if constexpr (T == Task::Expect) {
        write_f32<Tiles>(args.expectations + part * columns, schedule.parts * columns, strip, sums, false);
    }
}
