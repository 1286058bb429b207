// The products of Muon's iteration, each over a whole stack of matrices of one shape:
//
//     gram   = X·Xᵀ                           muon_symmetric
//     factor = b·gram + c·gram·gramᵀ          muon_symmetric
//     X      = a·X + factor·X                 muon_apply
//
// The matrices lie one below the other, padded with zeros to whole tiles of rows. Of a symmetric result, only the tiles
// that touch its lower half are computed, and they are stored twice.
#include "core/gemm.cuh"

template <bool Symmetric>
struct Iterate : PlainEpilogue {
    using Args = IterateArgs;
    static constexpr Form FORM = Symmetric ? Form::Forward : Form::Dgrad;
    enum Output { RESULT };

    template <int Columns>
    static DEVICE void prefetch(const Args& args, const Strip& strip) {
        prefetch_strip(args.addend, strip, strip.column, Columns);
    }

    template <int Tiles, class Store>
    static DEVICE void finish(const Args& args, const Strip& strip, const float (&acc)[Tiles][4], Store& store) {
        const RowPair rows = rows_of(strip);
        // The column of the fragment that the diagonal runs through.
        const int diagonal = unsigned(strip.row) % args.side / FRAGMENT_COLUMNS * FRAGMENT_COLUMNS;
        const int column_end = Symmetric ? diagonal + FRAGMENT_COLUMNS : strip.column_end;
        auto fetch_addend = [&](int column) {
            return args.addend.data && column < column_end ? fetch(args.addend, rows, column) : Fetched{};
        };
        Fetched next_addend = fetch_addend(strip.column);
#pragma unroll
        for (int index = 0; index < Tiles / 4; index++) {
            const int column = strip.column + index * FRAGMENT_COLUMNS;
            if (column >= column_end) break;
            const Fragment addend = unpack(next_addend);
            if (index + 1 < Tiles / 4) next_addend = fetch_addend(column + FRAGMENT_COLUMNS);
            Fragment y = take_fragment(acc, index);
            each_value([&](int half, int i) {
                y.at[half][i] = args.scale * y.at[half][i] + args.addend_scale * addend.at[half][i];
            });
            const Packed packed = pack(y);
            store(RESULT, args.result, strip, column, packed);
            if (Symmetric && column < diagonal) store_mirrored(args, strip.row, column, packed);
        }
    }

    static DEVICE void store_mirrored(const Args& args, int row, int column, const Packed& packed) {
        const int row_in_matrix = unsigned(row) % args.side;
        const int mirrored_row = row - row_in_matrix + column + lane_index() / 4;
        unroll<4>([&](int tile) {
            unroll<2>([&](int half) {
                bf16* target =
                    element(args.result, mirrored_row + 8 * tile, row_in_matrix + 8 * half + 2 * quad_lane());
                *reinterpret_cast<uint32_t*>(target) = transpose_matrix(packed.at[half][tile]);
            });
        });
    }
};

// The tiles of one matrix after those of another, row by row. No reduction is split.
template <bool Symmetric, class Tile>
struct StackSchedule : Schedule<Iterate<Symmetric>::FORM, Tile> {
    using Base = Schedule<Iterate<Symmetric>::FORM, Tile>;
    int side;
    int matrix_tiles = 0;

    DEVICE explicit StackSchedule(const Gemm& gemm)
        : Base(gemm, {0, gemm.a.rows}), side(Symmetric ? gemm.columns : gemm.a.columns) {
#pragma unroll 1
        for (int row = 0; row < side; row += Tile::ROWS) matrix_tiles += tiles_in_row(row);
        this->jobs = gemm.a.rows / side * matrix_tiles;
    }

    DEVICE int tiles_in_row(int row) const {
        return Symmetric ? ceil_div(row + Tile::ROWS, Tile::COLUMNS) : this->column_tiles;
    }

    DEVICE Job job(unsigned index) const {
        const int first_row = index / matrix_tiles * side;
        int row = 0;
        int in_row = index % matrix_tiles;
#pragma unroll 1
        for (; in_row >= tiles_in_row(row); row += Tile::ROWS) in_row -= tiles_in_row(row);
        return {int(index), 0, first_row + row, in_row * Tile::COLUMNS, this->steps_per_tap, 0, 0, first_row};
    }

    // There are no taps to step through.
    DEVICE void advance(Job& job) const { job.depth += Tile::DEPTH; }
    DEVICE Origin a_origin(const Job& job) const { return {job.row, job.depth}; }

    // An iterate's values are at most about 1, and matter only beside the largest.
    DEVICE float f16_scale() const { return 1; }
};

template <bool Symmetric, class Tile>
struct ScheduleOf<Iterate<Symmetric>, Tile> {
    using Type = StackSchedule<Symmetric, Tile>;
};

#define STACK_KERNELS(name, Epilogue)    \
    SM80_KERNEL(name, Epilogue, 128x128) \
    SM90_KERNEL(name, Epilogue, 128x256) \
    SM90_KERNEL(name, Epilogue, 128x64)

STACK_KERNELS(muon_symmetric, Iterate<true>)
STACK_KERNELS(muon_apply, Iterate<false>)
