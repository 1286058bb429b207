// The two masks of an epilogue: dropout, and rows that hold no token. Both come from one key per row.
#pragma once

#include "fragment.cuh"

// 16 random bits for each of a pair of channels. The twin of `pair_bits` in src/backend/dropout.rs.
DEVICE uint32_t pair_bits(uint32_t row_key, uint32_t site, uint32_t pair) {
    uint32_t bits = row_key + ((site << 16) + pair) * 0x9e3779b9u;
    bits = (bits ^ bits >> 16) * 0x7feb352du;
    bits = (bits ^ bits >> 15) * 0x846ca68bu;
    return bits ^ bits >> 16;
}

// The masks of one strip, whose fragments are numbered from the one at `first_column`.
class Masks {
public:
    DEVICE Masks(const RowKeys& source, RowPair rows, int first_column)
        : site(source.site), first_column(first_column) {
        unroll<2>([&](int half) {
            const int row = rows.at[half];
            // Without keys, every row that exists holds a token.
            keys[half] = row < 0 ? 0 : (source.keys ? source.keys[row] : 1);
        });
        if (site < 0) return;
        threshold = source.settings->dropout_threshold;
        scale = source.settings->dropout_scale;
    }

    DEVICE void drop_out(Fragment& x, int fragment) const {
        if (site < 0) return;
        each_value([&](int half, int i) { x.at[half][i] *= keeps(fragment, half, i) ? scale : 0.f; });
    }

    // Packs a fragment, with zeros in the rows between segments: those are the next convolution's padding. It selects
    // and does not multiply, since such a row may have been computed from memory that nothing wrote.
    DEVICE Packed pack_tokens(const Fragment& x) const {
        Packed packed = pack(x);
        unroll<2>([&](int half) {
            unroll<4>([&](int tile) { packed.at[half][tile] = keys[half] ? packed.at[half][tile] : 0; });
        });
        return packed;
    }

protected:
    DEVICE bool keeps(int fragment, int half, int i) const {
        const int fragment_column = first_column + fragment * FRAGMENT_COLUMNS;
        const int tile = i / 2;
        const int pair = fragment_column / 2 + 4 * tile + quad_lane();
        const uint32_t bits = pair_bits(keys[half], site, pair);
        const uint32_t own_bits = i % 2 ? bits >> 16 : bits & 0xffff;
        return own_bits >= threshold;
    }

    int site;
    int first_column;
    // The keys of this lane's upper and lower row. A row that holds no token has the key 0.
    uint32_t keys[2];
    uint32_t threshold = 0;
    float scale = 1;
};

// The same masks, hashed while a warp waits for its wgmmas and kept as a bit for each value. The main loop draws one
// fragment in each step, which is little enough not to delay the next.
template <int Fragments>
class EarlyMasks : public Masks {
    static constexpr int FRAGMENT_BITS = 16;
    static constexpr int WORDS = ceil_div(Fragments, 2);

public:
    using Masks::Masks;

    DEVICE void draw_next() {
        if (!is_drawing()) return;
        uint32_t drawn_bits = 0;
        each_value([&](int half, int i) { drawn_bits |= uint32_t(keeps(drawn, half, i)) << (8 * half + i); });
        // Registers cannot be indexed at run time, so the new bits are shifted in from the top.
        unroll<WORDS>([&](int word) {
            const uint32_t above = word + 1 < WORDS ? kept[word + 1] : drawn_bits;
            kept[word] = __funnelshift_r(kept[word], above, FRAGMENT_BITS);
        });
        drawn++;
    }

    // A short reduction ends before all are drawn.
    DEVICE void draw_rest() {
#pragma unroll 1
        while (is_drawing()) draw_next();
    }

    DEVICE void drop_out(Fragment& x, int fragment) const {
        if (site < 0) return;
        const int first_bit = (2 * WORDS - Fragments + fragment) * FRAGMENT_BITS;
        each_value([&](int half, int i) {
            const int bit = first_bit + 8 * half + i;
            const uint32_t is_kept = kept[bit / 32] & (1u << (bit % 32));
            x.at[half][i] *= is_kept ? scale : 0.f;
        });
    }

private:
    DEVICE bool is_drawing() const { return site >= 0 && drawn < Fragments; }

    int drawn = 0;
    uint32_t kept[WORDS] = {};
};
