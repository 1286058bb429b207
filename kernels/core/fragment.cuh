// The unit that every epilogue works in.
//
// mma.sync and wgmma leave the same thing in a warp: strips of 16 rows, in tiles of 8 columns, of which lane l holds
// columns 2·(l % 4) and the next, in rows l / 4 and l / 4 + 8. Epilogues are written against that alone, a fragment of
// 32 columns at a time, and so serve every main loop.
//
// One row of a fragment, with the lane of its quad that holds each pair of columns:
//
//     column          0  2  4  6   8 10 12 14  16 18 20 22  24 26 28 30
//     accumulators    0  1  2  3   0  1  2  3   0  1  2  3   0  1  2  3
//     16-byte access  0  0  0  0   1  1  1  1   2  2  2  2   3  3  3  3
//
// A transposition within the quad leads from one to the other. A matrix that only epilogues read skips it both ways,
// and is in *lane order*: each lane's four pairs lie together.
#pragma once

#include <type_traits>

#include "ptx.cuh"

constexpr int STRIP_ROWS = 16;
constexpr int FRAGMENT_COLUMNS = 32;

// The accumulators of a strip are float[tile of 8 columns][2 · half + column of the pair], where half 0 is the lane's
// upper row and half 1 its lower.

// Where a strip of accumulators lies in the result, and where the result ends.
struct Strip {
    int row, row_end;
    int column, column_end;
    int tap;
};

// [upper or lower row][2 · tile + column of the pair]
struct Fragment {
    float at[2][8];
};

// A fragment in bf16: [upper or lower row][tile].
struct Packed {
    uint32_t at[2][4];
};

// A fragment as memory has it: [upper or lower row], with 16 consecutive bytes in each lane of a quad.
struct Fetched {
    uint4 at[2];
};

// The matrix rows behind a lane's upper and lower row; -1 reads zeros and writes nothing.
struct RowPair {
    int at[2];
};

template <class Body>
DEVICE void each_value(Body body) {
    unroll<2>([&](int half) { unroll<8>([&](int i) { body(half, i); }); });
}

DEVICE int quad_lane() { return threadIdx.x % 4; }

DEVICE RowPair rows_of(const Strip& strip) {
    RowPair rows;
    unroll<2>([&](int half) {
        int row = strip.row + lane_index() / 4 + 8 * half;
        rows.at[half] = row < strip.row_end ? row : -1;
    });
    return rows;
}

DEVICE RowPair look_up(const int* table, RowPair rows) {
    unroll<2>([&](int half) { rows.at[half] = rows.at[half] < 0 ? -1 : table[rows.at[half]]; });
    return rows;
}

template <int Tiles>
DEVICE Fragment take_fragment(const float (&strip)[Tiles][4], int index) {
    Fragment fragment;
    each_value([&](int half, int i) {
        const int tile = 4 * index + i / 2;
        fragment.at[half][i] = strip[tile][2 * half + i % 2];
    });
    return fragment;
}

// Calls body(value, offset) for each accumulator in a lane's upper or lower row. `offset` counts columns from the
// lane's first.
template <int Tiles, class Body>
DEVICE void each_in_row(float (&strip)[Tiles][4], int half, Body body) {
    unroll<2 * Tiles>([&](int i) {
        const int tile = i / 2;
        const int in_pair = i % 2;
        body(strip[tile][2 * half + in_pair], 8 * tile + in_pair);
    });
}

DEVICE Packed pack(const Fragment& fragment) {
    Packed packed;
    unroll<2>([&](int half) {
        const float (&row)[8] = fragment.at[half];
        unroll<4>([&](int tile) { packed.at[half][tile] = pack_pair(row[2 * tile], row[2 * tile + 1]); });
    });
    return packed;
}

// Transposes 4×4 words across a quad. It turns accumulator order into memory order and back, so that global accesses
// are 16 bytes a lane and fill their sectors without a trip through shared memory.
DEVICE void transpose_quad(uint32_t (&words)[4]) {
    auto exchange = [](uint32_t& low, uint32_t& high, int mask) {
        bool upper = quad_lane() & mask;
        uint32_t received = __shfl_xor_sync(ALL_LANES, upper ? low : high, mask);
        low = upper ? received : low;
        high = upper ? high : received;
    };
    exchange(words[0], words[1], 1);
    exchange(words[2], words[3], 1);
    exchange(words[0], words[2], 2);
    exchange(words[1], words[3], 2);
}

// This only starts the loads, so the caller should do other work before it unpacks them.
DEVICE Fetched fetch(const Matrix& matrix, RowPair rows, int column) {
    Fetched fetched = {};
    unroll<2>([&](int half) {
        if (rows.at[half] < 0) return;
        fetched.at[half] = *reinterpret_cast<const uint4*>(element(matrix, rows.at[half], column + 8 * quad_lane()));
    });
    return fetched;
}

enum class Order { Columns, Lanes };

template <Order Stored = Order::Columns>
DEVICE Fragment unpack(const Fetched& fetched) {
    Fragment fragment;
    unroll<2>([&](int half) {
        uint32_t words[4] = {fetched.at[half].x, fetched.at[half].y, fetched.at[half].z, fetched.at[half].w};
        if constexpr (Stored == Order::Columns) transpose_quad(words);
        unroll<4>([&](int tile) {
            fragment.at[half][2 * tile] = low_half(words[tile]);
            fragment.at[half][2 * tile + 1] = high_half(words[tile]);
        });
    });
    return fragment;
}

template <Order Stored = Order::Columns>
DEVICE void store(const Matrix& matrix, RowPair rows, int column, Packed packed) {
    unroll<2>([&](int half) {
        uint32_t (&words)[4] = packed.at[half];
        if constexpr (Stored == Order::Columns) transpose_quad(words);
        if (rows.at[half] < 0) return;
        *reinterpret_cast<uint4*>(element(matrix, rows.at[half], column + 8 * quad_lane())) =
            make_uint4(words[0], words[1], words[2], words[3]);
    });
}

// A lane's pair of columns in an f32 matrix. A quad's pairs fill a sector, so these need no transposing.
template <class Float>
DEVICE auto* f32_pair(Float* matrix, int64_t pitch, int row, int tile_column) {
    using Pair = std::conditional_t<std::is_const_v<Float>, const float2, float2>;
    return reinterpret_cast<Pair*>(matrix + (row * pitch + tile_column + 2 * quad_lane()));
}

// Writes or adds the first Count tiles of a strip to an f32 matrix. All loads come before the first store: the
// compiler cannot know that they do not overlap, and would otherwise wait for each in turn.
template <int Count, int Tiles>
DEVICE void write_f32(float* matrix, int pitch, const Strip& strip, float (&acc)[Tiles][4], bool add) {
    const RowPair rows = rows_of(strip);
    auto each_pair = [&](auto body) {
        unroll<2 * Count>([&](int i) {
            const int half = i / Count;
            const int tile = i % Count;
            if (rows.at[half] < 0) return;
            const int fragment_column = strip.column + tile / 4 * FRAGMENT_COLUMNS;
            if (fragment_column >= strip.column_end) return;
            body(f32_pair(matrix, pitch, rows.at[half], strip.column + 8 * tile), acc[tile] + 2 * half);
        });
    };
    if (add) {
        each_pair([](const float2* stored, float* own) {
            const float2 old = *stored;
            own[0] += old.x;
            own[1] += old.y;
        });
    }
    each_pair([](float2* stored, const float* own) { *stored = make_float2(own[0], own[1]); });
}

// Asks L2 for the part of `matrix` that a strip's epilogue will read, while the main loop runs.
DEVICE void prefetch_strip(const Matrix& matrix, const Strip& strip, int first_column, int columns) {
    constexpr int CACHE_LINE_COLUMNS = 128 / sizeof(bf16);
    constexpr int LANES_PER_ROW = WARP / STRIP_ROWS;
    int row = strip.row + lane_index() % STRIP_ROWS;
    if (!matrix.data || row >= strip.row_end) return;
    for (int offset = lane_index() / STRIP_ROWS * CACHE_LINE_COLUMNS; offset < columns;
         offset += LANES_PER_ROW * CACHE_LINE_COLUMNS) {
        if (first_column + offset < matrix.columns) prefetch_cache_line(element(matrix, row, first_column + offset));
    }
}

// How an epilogue writes a bf16 output, where there is no TMA. `output` numbers the epilogue's matrices.
struct DirectStore {
    DEVICE void operator()(int output, const Matrix& matrix, const Strip& strip, int column, const Packed& packed) {
        store(matrix, rows_of(strip), column, packed);
    }
};
