// Copies between a caller's dense tensors and our padded matrices, and converts their numbers.
#include <cuda_fp16.h>

#include "core/mma.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
// A warp takes so many groups of 32 columns at a time, so that each lane has as many loads under way.
constexpr int GROUPS = 8;
// A gradient's largest value is scaled to below 2 to this power, which leaves room for a gate's derivative in f16.
constexpr int SCALED_EXPONENT = 8;

// Calls `body` with a pointer of the elements' own type. The branch stays outside its loops.
template <class Body>
DEVICE void with_type(Elements elements, Body body) {
    if (elements.element == F32) {
        body(static_cast<float*>(elements.data));
    } else if (elements.element == BF16) {
        body(static_cast<bf16*>(elements.data));
    } else {
        body(static_cast<half*>(elements.data));
    }
}

// The caller's index for one of ours, or -1 for padding.
DEVICE int their_index(Interleaving interleaving, unsigned ours) {
    const unsigned group = ours / WARP;
    const int channel = group / interleaving.parts * WARP + ours % WARP;
    return channel < interleaving.width ? int(group % interleaving.parts) * interleaving.width + channel : -1;
}

// A lane's values in one stretch of a row. A place is -1 where that side has no such value.
struct Places {
    int64_t theirs[GROUPS];
    int64_t ours[GROUPS];
    bool is_bad;
};

template <class Body>
DEVICE void each_stretch(const ExchangeArgs& args, Body body) {
    wait_for_previous_kernel();
    const unsigned across = ceil_div(args.columns, GROUPS * WARP);
    const unsigned stretches = unsigned(args.rows) * args.taps * across;
    const int their_pitch = args.column_parts.parts * args.column_parts.width;
    for (unsigned index = blockIdx.x * WARPS + warp_index(); index < stretches; index += gridDim.x * WARPS) {
        const int row = index / across / args.taps;
        const int tap = index / across % args.taps;
        const int their_row = args.tokens ? args.tokens[row] : their_index(args.row_parts, row);
        Places places;
        places.is_bad = their_row == BAD_TOKEN;
        unroll<GROUPS>([&](int i) {
            const int column = (index % across * GROUPS + i) * WARP + lane_index();
            const int their_column = their_index(args.column_parts, column);
            const bool is_theirs = their_row >= 0 && their_column >= 0;
            places.theirs[i] = is_theirs ? (int64_t(their_row) * args.taps + tap) * their_pitch + their_column : -1;
            places.ours[i] = column < args.columns ? int64_t(row) * args.row_pitch + tap * args.tap_pitch + column : -1;
        });
        body(places);
    }
}

KERNEL(exchange_in, THREADS, 3, 0)(const __grid_constant__ ExchangeArgs args) {
    float largest = 0;
    each_stretch(args, [&](const Places& places) {
        float values[GROUPS];
        const float missing = places.is_bad ? NAN : 0.f;
        with_type(args.theirs, [&](auto* theirs) {
            unroll<GROUPS>(
                [&](int i) { values[i] = places.theirs[i] < 0 ? missing : float(theirs[places.theirs[i]]); });
        });
        with_type(args.ours, [&](auto* ours) {
            unroll<GROUPS>([&](int i) {
                if (places.ours[i] >= 0) ours[places.ours[i]] = values[i];
            });
        });
        unroll<GROUPS>([&](int i) { largest = fmaxf(largest, fabsf(values[i])); });
    });
    if (!OPERANDS_ARE_F16 || !args.settings) return;
    // Positive floats are ordered as their bits are, and a minimum does not depend on the order of its terms.
    const int exponent = (__float_as_int(lane_max<WARP>(largest)) >> 23) - 126;
    const int scale_bits = min(SCALED_EXPONENT - exponent + 127, 254) << 23;
    if (lane_index() == 0) atomicMin(reinterpret_cast<int*>(&args.settings->gradient_scale), scale_bits);
}

KERNEL(exchange_out, THREADS, 3, 0)(const __grid_constant__ ExchangeArgs args) {
    each_stretch(args, [&](const Places& places) {
        float values[GROUPS];
        with_type(args.ours, [&](auto* ours) {
            unroll<GROUPS>([&](int i) { values[i] = places.theirs[i] < 0 ? 0.f : float(ours[places.ours[i]]); });
        });
        with_type(args.theirs, [&](auto* theirs) {
            unroll<GROUPS>([&](int i) {
                if (places.theirs[i] >= 0) theirs[places.theirs[i]] = values[i];
            });
        });
    });
}
