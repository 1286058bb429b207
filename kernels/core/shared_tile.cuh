// A bf16 tile in shared memory, filled by cp.async and read by ldmatrix without bank conflicts.
#pragma once

#include "schedule.cuh"

template <int Rows, int Columns>
struct SharedTile {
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

    // Starts copying the tile at `origin`, with zeros for whatever is outside the matrix.
    template <int Threads>
    DEVICE void fill(const Matrix& matrix, Origin origin) const {
        constexpr int ROWS_PER_PASS = Threads / CHUNKS;
        static_assert(Threads % CHUNKS == 0 && Rows % ROWS_PER_PASS == 0 && ROWS_PER_PASS % 8 == 0,
                      "threads must cover the tile evenly");
        int row = threadIdx.x / CHUNKS;
        int chunk = threadIdx.x % CHUNKS;
        unsigned rows_inside = origin.column + 8 * chunk < matrix.columns ? matrix.rows : 0;
        const bf16* source = element(matrix, origin.row + row, origin.column + 8 * chunk);
        unroll<Rows / ROWS_PER_PASS>([&](int pass) {
            int offset = pass * ROWS_PER_PASS;
            bool inside = unsigned(origin.row + row + offset) < rows_inside;
            copy_async(from_row(offset).address(row, chunk), source + int64_t(offset) * matrix.pitch, inside);
        });
    }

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
