// What the main loops share: which tiles there are, in what order, where each step's operands lie, and how
// accumulators start and meet.
//
// A causal convolution is a matrix product whose reduction runs over (tap, channel), with the rows of the activations
// shifted by the tap's delay s. Rows before the first read as zeros, and segments are kept apart by rows of zeros.
#pragma once

#include "fragment.cuh"

enum class Form {
    Forward,  // Z[t] = Σs X[t - s] · Wsᵀ       a = X, b = W
    Dgrad,    // dX[t] = Σs dZ[t + s] · Ws      a = dZ, b = W, transposed
    Wgrad,    // dWs = Σt dZ[t]ᵀ · X[t - s]     a = dZ and b = X, both transposed; each tap has its own tiles
};

// A transposed operand has the reduction down its rows, not along them.
template <Form F>
constexpr bool A_IS_TRANSPOSED = F == Form::Wgrad;
template <Form F>
constexpr bool B_IS_TRANSPOSED = F != Form::Forward;

struct Origin {
    int row, column;
};

// One block's share of one tile.
struct Job {
    int tile, split;
    int row, column;
    int steps;
    // The position in the reduction. It advances with each step.
    int tap, depth;
    // In a stack of products, the row at which this one's B starts.
    int b_row = 0;
};

template <Form F, class Tile>
struct Schedule {
    // Blocks that run together take this many row tiles across a few column tiles, and share operands in L2.
    static constexpr int BAND = 8;
    // Whether it has `a_scales`, which Hopper's loop multiplies A by.
    static constexpr bool SCALES_A = false;

    const Gemm& gemm;
    int row_begin, row_end, row_tiles, column_tiles, steps_per_tap, jobs;

    DEVICE explicit Schedule(const Gemm& gemm) : Schedule(gemm, *gemm.tokens) {}

    DEVICE Schedule(const Gemm& gemm, Span tokens) : gemm(gemm) {
        row_begin = F == Form::Wgrad ? 0 : tokens.first;
        row_end = F == Form::Wgrad ? gemm.a.columns : tokens.first + tokens.count;
        row_tiles = ceil_div(row_end - row_begin, Tile::ROWS);
        column_tiles = ceil_div(gemm.columns, Tile::COLUMNS) * (F == Form::Wgrad ? gemm.taps : 1);
        steps_per_tap = ceil_div(F == Form::Wgrad ? tokens.count : gemm.a.columns, Tile::DEPTH);
        jobs = row_tiles * column_tiles * gemm.splits;
    }

    DEVICE Job job(unsigned index) const {
        const unsigned tiles = row_tiles * column_tiles;
        return job(index % tiles, index / tiles);
    }

    DEVICE Job job(unsigned tile, unsigned split) const {
        unsigned band = tile / (BAND * column_tiles);
        unsigned in_band = tile % (BAND * column_tiles);
        unsigned height = min(BAND, row_tiles - int(band) * BAND);
        unsigned row_tile = band * BAND + in_band % height;
        unsigned column_tile = in_band / height;

        unsigned steps = steps_per_tap * (F == Form::Wgrad ? 1 : gemm.taps);
        unsigned first = steps * split / gemm.splits;
        unsigned end = steps * (split + 1) / gemm.splits;
        const int row = row_begin + int(row_tile) * Tile::ROWS;
        Job job = {int(tile), int(split), row, 0, int(end - first)};
        if constexpr (F == Form::Wgrad) {
            job.column = column_tile / gemm.taps * Tile::COLUMNS;
            job.tap = column_tile % gemm.taps;
            job.depth = first * Tile::DEPTH;
        } else {
            job.column = column_tile * Tile::COLUMNS;
            job.tap = first / steps_per_tap;
            job.depth = first % steps_per_tap * Tile::DEPTH;
        }
        return job;
    }

    DEVICE void advance(Job& job) const {
        job.depth += Tile::DEPTH;
        if (F != Form::Wgrad && job.depth >= gemm.a.columns) {
            job.depth = 0;
            job.tap++;
        }
    }

    DEVICE Origin a_origin(const Job& job) const {
        if constexpr (F == Form::Wgrad) return {job.depth, job.row};
        return {F == Form::Forward ? job.row - delay(job) : job.row + delay(job), job.depth};
    }

    DEVICE Origin b_origin(const Job& job) const {
        if constexpr (F == Form::Forward) return {job.b_row + job.column, job.tap * gemm.tap_pitch + job.depth};
        if constexpr (F == Form::Dgrad) return {job.b_row + job.depth, job.tap * gemm.tap_pitch + job.column};
        return {job.depth - delay(job), job.column};
    }

    // Only one of the blocks that share a tile adds the bias.
    DEVICE const float* bias(const Job& job) const {
        return F == Form::Forward && job.split == 0 ? gemm.bias : nullptr;
    }

    // What A is multiplied by on its way to f16. In both backward forms it is a gradient.
    DEVICE float f16_scale() const { return F == Form::Forward ? 1.f : gemm.settings->gradient_scale; }

    DEVICE int delay(const Job& job) const { return gemm.taps - 1 - job.tap; }

    DEVICE Strip strip(const Job& job, int row_offset, int column_offset) const {
        return {job.row + row_offset, row_end, job.column + column_offset, gemm.columns, job.tap};
    }
};

// An epilogue may bring a schedule of its own, by specialising this.
template <class Epilogue, class Tile>
struct ScheduleOf {
    using Type = Schedule<Epilogue::FORM, Tile>;
};
template <class Epilogue, class Tile>
using ScheduleFor = typename ScheduleOf<Epilogue, Tile>::Type;

// The bias gradient is dZᵀ times a column of ones. It rides along with the first tile of each row of a weight
// gradient, as one more tile of accumulators.
template <Form F>
constexpr int BIAS_TILES = F == Form::Wgrad;

DEVICE bool owns_bias_gradient(const Strip& strip) { return strip.column == 0 && strip.tap == 0; }

template <int Strips, int Tiles>
DEVICE void start_from_zero(float (&acc)[Strips][Tiles][4]) {
    unroll<Strips * Tiles>([&](int i) { unroll<4>([&](int j) { acc[i / Tiles][i % Tiles][j] = 0; }); });
}

template <int Strips, int Tiles>
DEVICE void scale_by(float (&acc)[Strips][Tiles][4], float factor) {
    unroll<Strips * Tiles>([&](int i) { unroll<4>([&](int j) { acc[i / Tiles][i % Tiles][j] *= factor; }); });
}

// Starting from the bias costs nothing in the epilogue, and its loads overlap the first operands'. They are not
// checked against the result's width: the parameter store has room for a tile past its end, and no epilogue looks at
// the columns that start from whatever follows the bias.
template <int Strips, int Tiles>
DEVICE void start_from(float (&acc)[Strips][Tiles][4], const float* bias, int column) {
    if (!bias) return start_from_zero(acc);
    const float2* pairs = f32_pair(bias, 0, 0, column);
    unroll<Tiles>([&](int tile) {
        const float2 pair = pairs[4 * tile];
        unroll<Strips>([&](int strip) { unroll<4>([&](int i) { acc[strip][tile][i] = i % 2 ? pair.y : pair.x; }); });
    });
}

// Moves each strip into the registers of the one before, so that a real loop can take one strip after another.
template <int Strips, int Tiles>
DEVICE void shift_strips(float (&acc)[Strips][Tiles][4]) {
    unroll<(Strips - 1) * Tiles>([&](int i) {
        const int to_strip = i / Tiles;
        const int tile = i % Tiles;
        unroll<4>([&](int j) { acc[to_strip][tile][j] = acc[to_strip + 1][tile][j]; });
    });
}

// Split reductions: each warp leaves its partial sums in memory and takes a ticket. The one that arrives last adds
// them all in split order, so the result does not depend on timing, and returns true to run the epilogue. No warp
// waits, and the ticket counter wraps to zero for the next launch.
template <int Strips, int Tiles>
DEVICE bool join_splits(float (&acc)[Strips][Tiles][4], const Gemm& gemm, int split, int warp_slot) {
    constexpr int PARTIAL = Strips * Tiles * WARP;
    if (gemm.splits == 1) return true;
    float4* partials = gemm.partials + int64_t(warp_slot) * gemm.splits * PARTIAL + lane_index();
    unroll<Strips * Tiles>([&](int i) {
        const float (&d)[4] = acc[i / Tiles][i % Tiles];
        __stcg(partials + split * PARTIAL + i * WARP, make_float4(d[0], d[1], d[2], d[3]));
    });

    __threadfence();
    __syncwarp();
    unsigned ticket = 0;
    if (lane_index() == 0) ticket = atomicInc(gemm.tickets + warp_slot, gemm.splits - 1);
    if (__shfl_sync(ALL_LANES, ticket, 0) != gemm.splits - 1) return false;
    __syncwarp();
    __threadfence();

    // The loads of all strips at once would spill.
#pragma unroll 1
    for (int strip = 0; strip < Strips; strip++) {
        shift_strips(acc);
        float (&sums)[Tiles][4] = acc[Strips - 1];
        unroll<Tiles * 4>([&](int i) { sums[i / 4][i % 4] = 0; });
#pragma unroll(Tiles > 9 ? 1 : Strips > 2 ? 2 : 4)
        for (int other = 0; other < gemm.splits; other++) {
            unroll<Tiles>([&](int tile) {
                const float4 partial = __ldcg(partials + other * PARTIAL + (strip * Tiles + tile) * WARP);
                sums[tile][0] += partial.x;
                sums[tile][1] += partial.y;
                sums[tile][2] += partial.z;
                sums[tile][3] += partial.w;
            });
        }
    }
    return true;
}

// Runs the epilogue over a warp's strips, which are `spacing` rows apart. It is a real loop, since an epilogue is
// thousands of instructions and copies of it would spill.
template <class Epilogue, int Strips, int Tiles, class Store>
DEVICE void finish_strips(const typename Epilogue::Args& args, Strip strip, int spacing, float (&acc)[Strips][Tiles][4],
                          Store& store) {
#pragma unroll 1
    for (int done = 0; done < Strips && strip.row < strip.row_end; done++) {
        Epilogue::finish(args, strip, acc[0], store);
        shift_strips(acc);
        strip.row += spacing;
    }
}
