// A tile of operands in shared memory, which is filled and then read by ldmatrix without bank conflicts.
#pragma once

#include "mma.cuh"
#include "schedule.cuh"

template <int Rows, int Columns>
struct SharedTile {
    static constexpr int ROWS = Rows;
    // A row has this many chunks of 16 bytes.
    static constexpr int CHUNKS = Columns / 8;
    static constexpr int BYTES = Rows * Columns * sizeof(bf16);
    static_assert(CHUNKS == 4 || CHUNKS % 8 == 0, "the swizzle covers rows of 64 bytes, or of a multiple of 128");

    uint32_t base;

    // The XOR sends one chunk of any eight consecutive rows to eight different groups of banks.
    DEVICE uint32_t address(unsigned row, unsigned chunk) const {
        const unsigned group_start = row * CHUNKS + chunk / 8 * 8;
        const unsigned in_group = chunk % 8;
        const unsigned swizzle = CHUNKS == 4 ? (row >> 1) & 3 : row & 7;
        return base + (group_start + (in_group ^ swizzle)) * 16;
    }

    // The rows from `row` on. A multiple of 8 keeps the swizzle, which is then a function of the lane alone and need
    // not be computed again for every access.
    DEVICE SharedTile from_row(int row) const { return {base + row * CHUNKS * 16}; }

    // The 16×16 A operand of an mma, at result row m and reduction index k.
    template <bool Transposed>
    DEVICE void load_a(uint32_t (&a)[4], int m, int k) const {
        load_matrices<Transposed>(a, Transposed ? across_first(k, m) : down_first(m, k));
    }

    // The B operands of two mmas, at result columns n and n + 8.
    template <bool Transposed>
    DEVICE void load_b(uint32_t (&b)[4], int n, int k) const {
        load_matrices<Transposed>(b, Transposed ? down_first(k, n) : across_first(n, k));
    }

private:
    // The two orders in which ldmatrix can take the quarters of a 16×16 block.
    DEVICE uint32_t down_first(int row, int column) const {
        const SharedTile block = from_row(row);
        const int lane_row = lane_index() % 16;
        const int chunk = (column / 8) ^ (lane_index() / 16);
        return block.address(lane_row, chunk);
    }

    DEVICE uint32_t across_first(int row, int column) const {
        const SharedTile block = from_row(row);
        const int lane_row = lane_index() % 8 + lane_index() / 16 * 8;
        const int chunk = (column / 8) ^ (lane_index() / 8 % 2);
        return block.address(lane_row, chunk);
    }
};

// A thread's share of filling a tile from a matrix, with zeros for whatever is outside it.
template <class Tile, int Threads>
class TileCopy {
    static constexpr int ROWS_PER_PASS = Threads / Tile::CHUNKS;
    static constexpr int PASSES = Tile::ROWS / ROWS_PER_PASS;
    static_assert(Threads % Tile::CHUNKS == 0 && Tile::ROWS % ROWS_PER_PASS == 0 && ROWS_PER_PASS % 8 == 0,
                  "threads must cover the tile evenly");

public:
    DEVICE void start(Tile tile, const Matrix& matrix, Origin origin) {
        const unsigned rows_inside = origin.column + 8 * chunk() < matrix.columns ? matrix.rows : 0;
        const bf16* source = element(matrix, origin.row + row(), origin.column + 8 * chunk());
        unroll<PASSES>([&](int pass) {
            const int offset = pass * ROWS_PER_PASS;
            const bool inside = unsigned(origin.row + row() + offset) < rows_inside;
            chunks[pass].start(target(tile, pass), source, inside);
            source += ROWS_PER_PASS * matrix.pitch;
        });
    }

    // This comes before the wait for the copies. Only f16 operands are scaled.
    DEVICE void finish(Tile tile, float scale = 1) const {
        unroll<PASSES>([&](int pass) { chunks[pass].finish(target(tile, pass), scale); });
    }

private:
    static DEVICE int row() { return threadIdx.x / Tile::CHUNKS; }
    static DEVICE int chunk() { return threadIdx.x % Tile::CHUNKS; }
    static DEVICE uint32_t target(Tile tile, int pass) {
        return tile.from_row(pass * ROWS_PER_PASS).address(row(), chunk());
    }

    ChunkCopy chunks[PASSES];
};
