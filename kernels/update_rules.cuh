// How a block walks through its slab of the parameters, and how each optimiser moves one of them.
#pragma once

#include "core/ptx.cuh"

constexpr int THREADS = 256;

DEVICE float4& four(float* array, const Slab& slab, int i) {
    return *reinterpret_cast<float4*>(array + slab.first + i);
}

template <class Body>
DEVICE void each_four(const Slab& slab, Body body) {
#pragma unroll 4
    for (int i = 4 * threadIdx.x; i < slab.length; i += 4 * THREADS) body(i);
}

// A rule moves one parameter. It may keep a mean of the gradient and, if HAS_SQUARES, one of its square.
struct Nesterov {
    static constexpr bool HAS_SQUARES = false;
    float lr, momentum, decay;

    DEVICE explicit Nesterov(const Settings& settings)
        : lr(settings.lr), momentum(settings.momentum), decay(settings.lr * settings.weight_decay) {}

    DEVICE float direction(float& velocity, float gradient) const {
        velocity = momentum * velocity + gradient;
        return gradient + momentum * velocity;
    }

    DEVICE void move(float& value, float& velocity, float&, float gradient) const {
        value -= decay * value + lr * direction(velocity, gradient);
    }
};

struct AdamW {
    static constexpr bool HAS_SQUARES = true;
    float beta1, beta2, epsilon, decay;
    // These undo the bias of means that started from zero.
    float step_size, root_correction;

    // `updates` counts this one too.
    DEVICE AdamW(const Settings& settings, uint64_t updates, bool for_table) {
        const float lr = for_table ? settings.table_lr : settings.lr;
        const float count = float(updates);
        beta1 = settings.betas[0];
        beta2 = settings.betas[1];
        epsilon = settings.epsilon;
        decay = lr * settings.weight_decay;
        step_size = lr / -expm1f(count * settings.log_betas[0]);
        root_correction = rsqrtf(-expm1f(count * settings.log_betas[1]));
    }

    DEVICE AdamW(const UpdateArgs& args, bool for_table) : AdamW(*args.settings, *args.updates, for_table) {}

    DEVICE void move(float& value, float& mean, float& square, float gradient) const {
        mean = beta1 * mean + (1 - beta1) * gradient;
        square = beta2 * square + (1 - beta2) * gradient * gradient;
        value -= decay * value + step_size * __fdividef(mean, sqrtf(square) * root_correction + epsilon);
    }
};

template <class Rule>
DEVICE void move_four(const Rule& rule, float4& values, float4& mean, float4& square, float4 gradient) {
    rule.move(values.x, mean.x, square.x, gradient.x);
    rule.move(values.y, mean.y, square.y, gradient.y);
    rule.move(values.z, mean.z, square.z, gradient.z);
    rule.move(values.w, mean.w, square.w, gradient.w);
}
