// Clipping, the optimiser's step, weight normalisation and the bf16 copy, in the two passes that clipping allows: one
// for the gradient's norm, and one for everything else. Between them, Muon turns its matrices' gradients into
// directions, which other kernels orthogonalise in place.
//
// A normalised row is w = g · v / ‖v‖, and the backward pass leaves dw. With n = v / ‖v‖:
//
//     dg = dw · n        dv = g / ‖v‖ · (dw - dg · n)        ‖dv‖² = (g / ‖v‖)² · (‖dw‖² - dg²)
//
// so the first pass gets the norm from three sums, and dv is never stored.
#include "core/block_sum.cuh"
#include "update_rules.cuh"

constexpr int TOTAL_THREADS = 1024;

DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

DEVICE bool has_gradient(const UpdateArgs& args, const Slab& slab) { return !slab.sparse || args.touched[blockIdx.x]; }

DEVICE float inverse_norm(float squares) { return squares == 0 ? 0.f : rsqrtf(squares); }

DEVICE void write_packed(const UpdateArgs& args, const Slab& slab, unsigned i, float4 v, float scale) {
    const unsigned row = i / slab.columns;
    const unsigned column = i % slab.columns;
    bf16* target = args.packed + slab.packed + row * slab.pitch + column;
    const uint64_t low = pack_pair(scale * v.x, scale * v.y);
    const uint64_t high = pack_pair(scale * v.z, scale * v.w);
    *reinterpret_cast<uint64_t*>(target) = low | high << 32;
}

KERNEL(update_norms, THREADS, 4, 0)(const __grid_constant__ UpdateArgs args) {
    wait_for_previous_kernel();
    const Slab slab = args.slabs[blockIdx.x];
    float squares = 0;
    float along = 0;
    float row_squares = 0;
    float inverse = 0;
    if (slab.gain >= 0) {
        each_four(slab, [&](int i) {
            float4 dw = four(args.gradients, slab, i);
            float4 v = four(args.values, slab, i);
            squares += dot(dw, dw);
            along += dot(dw, v);
            row_squares += dot(v, v);
        });
        inverse = inverse_norm(block_sum<THREADS>(row_squares));
        float dg = block_sum<THREADS>(along) * inverse;
        float scale = args.values[slab.gain] * inverse;
        float across = block_sum<THREADS>(squares) - dg * dg;
        squares = dg * dg + scale * scale * (across < 0 ? 0.f : across);
        if (threadIdx.x == 0) args.gradients[slab.gain] = dg;
    } else if (has_gradient(args, slab)) {
        each_four(slab, [&](int i) { squares += dot(four(args.gradients, slab, i), four(args.gradients, slab, i)); });
        squares = block_sum<THREADS>(squares);
    }
    if (threadIdx.x == 0) args.statistics[blockIdx.x] = {squares, inverse};
}

KERNEL(update_clip, TOTAL_THREADS, 1, 0)(const __grid_constant__ UpdateArgs args) {
    wait_for_previous_kernel();
    float squares = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < args.slab_count; i += TOTAL_THREADS) squares += args.statistics[i].x;
    const float norm = sqrtf(block_sum<TOTAL_THREADS>(squares));
    const float clip = args.settings->clip;
    if (threadIdx.x != 0) return;
    args.report->grad_norm = norm;
    args.report->clip_scale = clip > 0 ? fminf(1.f, clip / (norm + 1e-6f)) : 1.f;
    const bool applied = isfinite(norm) && isfinite(args.report->loss);
    args.report->applied = applied;
    if (applied) args.history[++*args.updates % args.history_length] = *args.settings;
}

// A slab's clipped gradient is of_dw · dw + of_v · v.
struct Mix {
    float of_dw, of_v;

    DEVICE Mix(const UpdateArgs& args, const Slab& slab) : of_dw(args.report->clip_scale), of_v(0) {
        if (slab.gain < 0) return;
        const float inverse = args.statistics[blockIdx.x].y;
        of_dw *= args.values[slab.gain] * inverse;
        of_v = -of_dw * args.gradients[slab.gain] * inverse;
    }

    DEVICE float4 gradient(float4 dw, float4 v) const {
        return {of_dw * dw.x + of_v * v.x, of_dw * dw.y + of_v * v.y, of_dw * dw.z + of_v * v.z,
                of_dw * dw.w + of_v * v.w};
    }
};

// Gives each four values of the slab to `move`, moves a normalised row's gain by `rule`, and writes the bf16 copy.
template <class Rule, class Move>
DEVICE void move_and_pack(const UpdateArgs& args, const Slab& slab, const Rule& rule, Move move) {
    const bool normalized = slab.gain >= 0;
    float gain = 1;
    float gain_mean = 0;
    float gain_square = 0;
    if (normalized) {
        gain = args.values[slab.gain];
        gain_mean = args.momentum[slab.gain];
        if (Rule::HAS_SQUARES) gain_square = args.squares[slab.gain];
        rule.move(gain, gain_mean, gain_square, args.report->clip_scale * args.gradients[slab.gain]);
    }

    float row_squares = 0;
    each_four(slab, [&](int i) {
        float4 v = four(args.values, slab, i);
        move(i, v);
        four(args.values, slab, i) = v;
        row_squares += dot(v, v);
        if (!normalized && slab.packed >= 0) write_packed(args, slab, i, v, 1.f);
    });
    if (!normalized) return;

    // Each thread reads back what it has just written, from cache. The sum's barrier also lets the gain be replaced.
    const float scale = gain * inverse_norm(block_sum<THREADS>(row_squares));
    each_four(slab, [&](int i) { write_packed(args, slab, i, four(args.values, slab, i), scale); });
    if (threadIdx.x == 0) {
        args.values[slab.gain] = gain;
        args.momentum[slab.gain] = gain_mean;
        if (Rule::HAS_SQUARES) args.squares[slab.gain] = gain_square;
    }
}

template <class Rule>
DEVICE void follow_gradient(const UpdateArgs& args, const Slab& slab, const Rule& rule, const Rule& gain_rule) {
    const bool read_gradient = has_gradient(args, slab);
    if (!read_gradient && args.missed) {
        // embedding_catch_up makes up for this step when the slab is next needed.
        if (threadIdx.x == 0) args.missed[blockIdx.x]++;
        return;
    }
    const Mix mix(args, slab);
    move_and_pack(args, slab, gain_rule, [&](int i, float4& v) {
        float4 mean = four(args.momentum, slab, i);
        float4 square = Rule::HAS_SQUARES ? four(args.squares, slab, i) : float4{};
        move_four(rule, v, mean, square, mix.gradient(read_gradient ? four(args.gradients, slab, i) : float4{}, v));
        four(args.momentum, slab, i) = mean;
        if (Rule::HAS_SQUARES) four(args.squares, slab, i) = square;
    });
}

KERNEL(update_step, THREADS, 4, 0)(const __grid_constant__ UpdateArgs args) {
    wait_for_previous_kernel();
    if (!args.report->applied) return;
    const Slab slab = args.slabs[blockIdx.x];
    const Nesterov rule(*args.settings);
    follow_gradient(args, slab, rule, rule);
}

KERNEL(update_adamw, THREADS, 3, 0)(const __grid_constant__ UpdateArgs args) {
    wait_for_previous_kernel();
    if (!args.report->applied) return;
    const Slab slab = args.slabs[blockIdx.x];
    follow_gradient(args, slab, AdamW(args, slab.is_table), AdamW(args, false));
}

// Replaces the gradient of Muon's matrices with Nesterov's direction, and their statistics with its squared norm.
KERNEL(update_directions, THREADS, 4, 0)(const __grid_constant__ UpdateArgs args) {
    wait_for_previous_kernel();
    const Slab slab = args.slabs[blockIdx.x];
    if (!args.report->applied || slab.muon_scale == 0) return;
    const Nesterov rule(*args.settings);
    const Mix mix(args, slab);
    float squares = 0;
    each_four(slab, [&](int i) {
        float4 u = four(args.momentum, slab, i);
        const float4 g = mix.gradient(four(args.gradients, slab, i), four(args.values, slab, i));
        const float4 direction = {rule.direction(u.x, g.x), rule.direction(u.y, g.y), rule.direction(u.z, g.z),
                                  rule.direction(u.w, g.w)};
        four(args.momentum, slab, i) = u;
        four(args.gradients, slab, i) = direction;
        squares += dot(direction, direction);
    });
    squares = block_sum<THREADS>(squares);
    if (threadIdx.x == 0) args.statistics[blockIdx.x].x = squares;
}

KERNEL(update_muon, THREADS, 3, 0)(const __grid_constant__ UpdateArgs args) {
    wait_for_previous_kernel();
    if (!args.report->applied) return;
    const Slab slab = args.slabs[blockIdx.x];
    const AdamW gain_rule(args, false);
    if (slab.muon_scale == 0) return follow_gradient(args, slab, AdamW(args, slab.is_table), gain_rule);

    const float step_size = args.settings->lr * slab.muon_scale;
    move_and_pack(args, slab, gain_rule, [&](int i, float4& v) {
        const float4 direction = four(args.gradients, slab, i);
        v.x -= gain_rule.decay * v.x + step_size * direction.x;
        v.y -= gain_rule.decay * v.y + step_size * direction.y;
        v.z -= gain_rule.decay * v.z + step_size * direction.z;
        v.w -= gain_rule.decay * v.w + step_size * direction.w;
    });
}

// Writes the bf16 copy alone, after the host has written parameters.
KERNEL(update_pack, THREADS, 4, 0)(const __grid_constant__ UpdateArgs args) {
    wait_for_previous_kernel();
    const Slab slab = args.slabs[blockIdx.x];
    if (slab.packed < 0) return;
    float scale = 1;
    if (slab.gain >= 0) {
        float row_squares = 0;
        each_four(slab, [&](int i) { row_squares += dot(four(args.values, slab, i), four(args.values, slab, i)); });
        scale = args.values[slab.gain] * inverse_norm(block_sum<THREADS>(row_squares));
    }
    each_four(slab, [&](int i) { write_packed(args, slab, i, four(args.values, slab, i), scale); });
}

// Returns the slabs of an embedding that the last batch touched to zero, which is all that the next backward pass
// needs.
KERNEL(update_clear, THREADS, 4, 0)(const __grid_constant__ UpdateArgs args) {
    wait_for_previous_kernel();
    if (!args.touched[blockIdx.x]) return;
    const Slab slab = args.slabs[blockIdx.x];
    each_four(slab, [&](int i) { four(args.gradients, slab, i) = {}; });
    __syncthreads();  // Every warp has read the flag.
    if (threadIdx.x == 0) args.touched[blockIdx.x] = 0;
}

// An update of several passes carries its loss from each to the next, in the entry after the slabs' statistics.
DEVICE double& carried_loss(const UpdateArgs& args) {
    return *reinterpret_cast<double*>(args.statistics + args.slab_count);
}

KERNEL(update_keep_loss, WARP, 1, 0)(const __grid_constant__ UpdateArgs args) {
    wait_for_previous_kernel();
    if (threadIdx.x == 0) carried_loss(args) = args.report->loss;
}

KERNEL(update_add_loss, WARP, 1, 0)(const __grid_constant__ UpdateArgs args) {
    wait_for_previous_kernel();
    if (threadIdx.x == 0) args.report->loss += carried_loss(args);
}
