// Clipping, the Nesterov step, weight normalisation and the bf16 copy, in the two passes that clipping allows: one for
// the gradient's norm, and one for everything else.
//
// A normalised row is w = g · v / ‖v‖, and the backward pass leaves dw. With n = v / ‖v‖:
//
//     dg = dw · n        dv = g / ‖v‖ · (dw - dg · n)        ‖dv‖² = (g / ‖v‖)² · (‖dw‖² - dg²)
//
// so the first pass gets the norm from three sums, and dv is never stored.
#include "core/block_sum.cuh"

constexpr int THREADS = 256;
constexpr int TOTAL_THREADS = 1024;

DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

DEVICE float4& four(float* array, const Slab& slab, int i) {
    return *reinterpret_cast<float4*>(array + slab.first + i);
}

template <class Body>
DEVICE void each_four(const Slab& slab, Body body) {
#pragma unroll 4
    for (int i = 4 * threadIdx.x; i < slab.length; i += 4 * THREADS) body(i);
}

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
    args.report->applied = isfinite(norm) && isfinite(args.report->loss);
}

KERNEL(update_step, THREADS, 4, 0)(const __grid_constant__ UpdateArgs args) {
    wait_for_previous_kernel();
    if (!args.report->applied) return;
    const Slab slab = args.slabs[blockIdx.x];
    const float lr = args.settings->lr;
    const float momentum = args.settings->momentum;
    const float clip = args.report->clip_scale;
    const float decay = lr * args.settings->weight_decay;
    auto nesterov = [&](float& value, float& velocity, float gradient) {
        velocity = momentum * velocity + gradient;
        value -= decay * value + lr * (gradient + momentum * velocity);
    };

    // The clipped gradient is of_dw · dw + of_v · v.
    const bool normalized = slab.gain >= 0;
    const bool read_gradient = has_gradient(args, slab);
    float of_dw = clip;
    float of_v = 0;
    float gain = 1;
    float gain_velocity = 0;
    if (normalized) {
        const float inverse = args.statistics[blockIdx.x].y;
        const float dg = args.gradients[slab.gain];
        gain = args.values[slab.gain];
        gain_velocity = args.momentum[slab.gain];
        of_dw = clip * gain * inverse;
        of_v = -of_dw * dg * inverse;
        nesterov(gain, gain_velocity, clip * dg);
    }

    float row_squares = 0;
    each_four(slab, [&](int i) {
        float4 v = four(args.values, slab, i);
        float4 u = four(args.momentum, slab, i);
        float4 dw = read_gradient ? four(args.gradients, slab, i) : float4{};
        nesterov(v.x, u.x, of_dw * dw.x + of_v * v.x);
        nesterov(v.y, u.y, of_dw * dw.y + of_v * v.y);
        nesterov(v.z, u.z, of_dw * dw.z + of_v * v.z);
        nesterov(v.w, u.w, of_dw * dw.w + of_v * v.w);
        four(args.values, slab, i) = v;
        four(args.momentum, slab, i) = u;
        row_squares += dot(v, v);
        if (!normalized && slab.packed >= 0) write_packed(args, slab, i, v, 1.f);
    });
    if (!normalized) return;

    // Each thread reads back what it has just written, from cache. The sum's barrier also lets the gain be replaced.
    const float scale = gain * inverse_norm(block_sum<THREADS>(row_squares));
    each_four(slab, [&](int i) { write_packed(args, slab, i, four(args.values, slab, i), scale); });
    if (threadIdx.x == 0) {
        args.values[slab.gain] = gain;
        args.momentum[slab.gain] = gain_velocity;
    }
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
