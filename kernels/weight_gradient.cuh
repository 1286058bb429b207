// The epilogue that writes or adds the gradient of weights and bias straight into the parameter store.
#pragma once

#include "core/gemm.cuh"

struct WeightGradient : PlainEpilogue {
    using Args = WgradArgs;
    static constexpr Form FORM = Form::Wgrad;

    template <int Tiles, class Store>
    static DEVICE void finish(const Args& args, const Strip& strip, float (&acc)[Tiles][4], Store&) {
        constexpr int BIAS_TILE = Tiles - 1;
        const RowPair rows = rows_of(strip);
        float* tap = args.weights + strip.tap * strip.column_end;
        write_f32<BIAS_TILE>(tap, args.pitch, strip, acc, args.accumulate);
        if (!args.bias || !owns_bias_gradient(strip) || quad_lane() != 0) return;
        unroll<2>([&](int half) {
            float* target = args.bias + rows.at[half];
            *target = (args.accumulate ? *target : 0.f) + acc[BIAS_TILE][2 * half];
        });
    }
};
