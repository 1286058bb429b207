// The forward epilogue:  y = (gate(Z) + skip) · scale,  stored as it is, dropped out for the next layer, or both.
//
// The weights of a paired gate are packed as 32 values, then their 32 gates, so both halves meet in one lane.
#pragma once

#include "core/dropout.cuh"
#include "core/gate.cuh"
#include "core/schedule.cuh"

template <bool Paired>
struct Activate {
    using Args = ActivateArgs;
    static constexpr Form FORM = Form::Forward;
    static constexpr int PARTS = Paired ? 2 : 1;
    static constexpr bool HAS_DROPOUT = true;
    enum Output { PLAIN, DROPPED };

    template <int Columns>
    static DEVICE void prefetch(const Args& args, const Strip& strip) {
        prefetch_strip(args.skip, strip, strip.column / PARTS, Columns / PARTS);
    }

    template <int Columns>
    static DEVICE auto early_masks(const Args& args, const Strip& strip) {
        return EarlyMasks<Columns / PARTS / FRAGMENT_COLUMNS>(args.rows, rows_of(strip), strip.column / PARTS);
    }

    template <int Tiles, class Store>
    static DEVICE void finish(const Args& args, const Strip& strip, const float (&acc)[Tiles][4], Store& store) {
        finish(args, strip, acc, store, Masks(args.rows, rows_of(strip), strip.column / PARTS));
    }

    template <int Tiles, class Store, class AnyMasks>
    static DEVICE void finish(const Args& args, const Strip& strip, const float (&acc)[Tiles][4], Store& store,
                              const AnyMasks& masks) {
        finish(args, strip, acc, store, masks, first_skip(args, strip));
    }

    // For a few tokens, where a trip to memory counts: starts the loads before the sums are there, and returns the
    // rest.
    static DEVICE auto start(const Args& args, const Strip& strip) {
        const Masks masks(args.rows, rows_of(strip), strip.column / PARTS);
        return [&args, strip, masks, skip = first_skip(args, strip)](const auto& acc) {
            DirectStore store;
            finish(args, strip, acc, store, masks, skip);
        };
    }

    static DEVICE Fetched first_skip(const Args& args, const Strip& strip) {
        return args.skip.data ? fetch(args.skip, rows_of(strip), strip.column / PARTS) : Fetched{};
    }

    // The skip is fetched one fragment ahead, so that its latency hides behind the gate.
    template <int Tiles, class Store, class AnyMasks>
    static DEVICE void finish(const Args& args, const Strip& strip, const float (&acc)[Tiles][4], Store& store,
                              const AnyMasks& masks, Fetched next_skip) {
        constexpr int FRAGMENTS = Tiles / 4 / PARTS;
        const int first_column = strip.column / PARTS;
        const int column_end = strip.column_end / PARTS;
        const RowPair rows = rows_of(strip);

#pragma unroll
        for (int index = 0; index < FRAGMENTS; index++) {
            const int column = first_column + index * FRAGMENT_COLUMNS;
            const int next_column = column + FRAGMENT_COLUMNS;
            if (column >= column_end) break;
            const Fetched fetched_skip = next_skip;
            if (args.skip.data && index + 1 < FRAGMENTS && next_column < column_end) {
                next_skip = fetch(args.skip, rows, next_column);
            }

            if (args.preactivations.data) {
                unroll<PARTS>([&](int part) {
                    const Packed z = pack(take_fragment(acc, PARTS * index + part));
                    const int z_column = PARTS * column + part * FRAGMENT_COLUMNS;
                    ::store<Order::Lanes>(args.preactivations, rows, z_column, z);
                });
            }
            Fragment y = take_fragment(acc, PARTS * index);
            if constexpr (Paired) {
                apply_gate(args.gate, y, take_fragment(acc, 2 * index + 1));
            } else {
                apply_gate(args.gate, y);
            }
            if (args.skip.data) {
                Fragment skip = unpack(fetched_skip);
                each_value([&](int half, int i) { y.at[half][i] = (y.at[half][i] + skip.at[half][i]) * args.scale; });
            }
            if (args.plain.data) store(PLAIN, args.plain, strip, column, masks.pack_tokens(y));
            if (args.dropped.data) {
                masks.drop_out(y, index);
                store(DROPPED, args.dropped, strip, column, masks.pack_tokens(y));
            }
        }
    }
};
