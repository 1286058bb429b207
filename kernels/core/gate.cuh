// The six gates and their derivatives. The branches are uniform and enclose a whole fragment, so one kernel serves
// them all at the cost of a few instructions per 512 values.
#pragma once

#include "fragment.cuh"

// This takes one special-function instruction, where ex2 and rcp are two. Its absolute error is under 2^-12, an eighth
// of bf16's rounding at an open gate; a nearly closed gate has few good digits, but passes as little.
DEVICE float gate_sigmoid(float x) { return fmaf(tanh_approx(0.5f * x), 0.5f, 0.5f); }

// This is for a gate that decides how long a memory lasts. It acts hundreds of times over, so its small values count.
DEVICE float sigmoid(float x) { return reciprocal_approx(1.f + exp_approx(-x)); }

// Unlike fmaxf, it keeps a NaN, which has to reach the loss.
DEVICE float relu(float x) { return x < 0 ? 0.f : x; }

// a ← f(a)
DEVICE void apply_gate(const Gate& gate, Fragment& a) {
    if (gate.tanh_value) each_value([&](int half, int i) { a.at[half][i] = tanh_approx(a.at[half][i]); });
    if (gate.relu_value) each_value([&](int half, int i) { a.at[half][i] = relu(a.at[half][i]); });
}

// a ← f(a) ⊗ g(b)
DEVICE void apply_gate(const Gate& gate, Fragment& a, Fragment b) {
    if (gate.tanh_value) each_value([&](int half, int i) { a.at[half][i] = tanh_approx(a.at[half][i]); });
    if (gate.sigmoid_gate) each_value([&](int half, int i) { b.at[half][i] = gate_sigmoid(b.at[half][i]); });
    each_value([&](int half, int i) { a.at[half][i] *= b.at[half][i]; });
}

// The `index`th fragment of a paired gate's output, from a strip of its pre-activations.
template <int Tiles>
DEVICE Fragment gated(const Gate& gate, const float (&strip)[Tiles][4], int index) {
    Fragment y = take_fragment(strip, 2 * index);
    apply_gate(gate, y, take_fragment(strip, 2 * index + 1));
    return y;
}

// d ← d · f'(a), and a ← f(a) if the gate is paired.
DEVICE void value_gradient(const Gate& gate, Fragment& d, Fragment& a) {
    if (gate.tanh_value) {
        each_value([&](int half, int i) {
            const float value = tanh_approx(a.at[half][i]);
            a.at[half][i] = value;
            d.at[half][i] *= fmaf(-value, value, 1.f);
        });
    }
    if (gate.relu_value) each_value([&](int half, int i) { d.at[half][i] = a.at[half][i] > 0 ? d.at[half][i] : 0.f; });
}

// Takes the output's gradient `d` and the pre-activations, and leaves the gradient of A in `d` and that of B in `b`.
DEVICE void paired_gradient(const Gate& gate, Fragment& d, Fragment a, Fragment& b) {
    if (gate.sigmoid_gate) {
        each_value([&](int half, int i) {
            const float open = gate_sigmoid(b.at[half][i]);
            d.at[half][i] *= open;
            b.at[half][i] = d.at[half][i] * (1.f - open);
        });
    } else {
        each_value([&](int half, int i) {
            float incoming = d.at[half][i];
            d.at[half][i] *= b.at[half][i];
            b.at[half][i] = incoming;
        });
    }
    value_gradient(gate, d, a);
    each_value([&](int half, int i) { b.at[half][i] *= a.at[half][i]; });
}
