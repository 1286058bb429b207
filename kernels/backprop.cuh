// The backward epilogue. It takes the gradient d of a layer's input back through the epilogue that made that input:
//
//     g = (dropout(d) + addend) · scale       the skip's gradient, and the gate output's
//     dZ = g · ∂gate/∂Z                       the operand of the previous layer's two gradients
#pragma once

#include "core/dropout.cuh"
#include "core/gate.cuh"
#include "core/schedule.cuh"

struct Backprop {
    using Args = BackpropArgs;
    static constexpr Form FORM = Form::Dgrad;
    static constexpr bool HAS_DROPOUT = true;
    enum Output { SUM, PREACTIVATION_GRADIENT };

    template <int Columns>
    static DEVICE void prefetch(const Args& args, const Strip& strip) {
        const int parts = 1 + args.gate.paired;
        if (!args.addend_rows) prefetch_strip(args.addend, strip, strip.column, Columns);
        prefetch_strip(args.preactivations, strip, parts * strip.column, parts * Columns);
    }

    template <int Columns>
    static DEVICE auto early_masks(const Args& args, const Strip& strip) {
        return EarlyMasks<Columns / FRAGMENT_COLUMNS>(args.rows, rows_of(strip), strip.column);
    }

    template <int Tiles, class Store>
    static DEVICE void finish(const Args& args, const Strip& strip, const float (&acc)[Tiles][4], Store& store) {
        finish(args, strip, acc, store, Masks(args.rows, rows_of(strip), strip.column));
    }

    template <int Tiles, class Store, class AnyMasks>
    static DEVICE void finish(const Args& args, const Strip& strip, const float (&acc)[Tiles][4], Store& store,
                              const AnyMasks& masks) {
        constexpr int FRAGMENTS = Tiles / 4;
        const int parts = 1 + args.gate.paired;
        const RowPair rows = rows_of(strip);
        const RowPair addend_rows = args.addend_rows ? look_up(args.addend_rows, rows) : rows;

        // Each input is fetched for the next fragment as soon as this one's has been unpacked.
        Fetched addend = {};
        Fetched value = {};
        Fetched gate = {};
        auto fetch_addend = [&](int column) { addend = fetch(args.addend, addend_rows, column); };
        auto fetch_preactivations = [&](int column) {
            value = fetch(args.preactivations, rows, parts * column);
            if (args.gate.paired) gate = fetch(args.preactivations, rows, 2 * column + FRAGMENT_COLUMNS);
        };
        if (args.addend.data) fetch_addend(strip.column);
        if (args.preactivations.data) fetch_preactivations(strip.column);

#pragma unroll
        for (int index = 0; index < FRAGMENTS; index++) {
            const int column = strip.column + index * FRAGMENT_COLUMNS;
            const int next_column = column + FRAGMENT_COLUMNS;
            if (column >= strip.column_end) break;
            const bool has_next = index + 1 < FRAGMENTS && next_column < strip.column_end;

            Fragment g = take_fragment(acc, index);
            Fragment share = {};
            if (args.addend.data) {
                share = unpack(addend);
                if (has_next) fetch_addend(next_column);
            }
            if (args.addend_rows) {
                // The tails' share belongs to the same product, so it goes through the dropout mask too.
                each_value([&](int half, int i) {
                    g.at[half][i] += share.at[half][i];
                    share.at[half][i] = 0;
                });
            }
            masks.drop_out(g, index);
            each_value([&](int half, int i) { g.at[half][i] = (g.at[half][i] + share.at[half][i]) * args.scale; });
            if (args.sum.data) store(SUM, args.sum, strip, column, masks.pack_tokens(g));
            if (!args.preactivations.data) continue;

            auto store_gradient = [&](int z_column, const Fragment& dz) {
                store(PREACTIVATION_GRADIENT, args.preactivation_gradient, strip, z_column, masks.pack_tokens(dz));
            };
            Fragment a = unpack<Order::Lanes>(value);
            if (args.gate.paired) {
                Fragment b = unpack<Order::Lanes>(gate);
                paired_gradient(args.gate, g, a, b);
                if (has_next) fetch_preactivations(next_column);
                store_gradient(2 * column + FRAGMENT_COLUMNS, b);
            } else {
                if (has_next) fetch_preactivations(next_column);
                value_gradient(args.gate, g, a);
            }
            store_gradient(parts * column, g);
        }
    }
};
