// One LSTM step as one kernel: the recurrent product, with the cell in its epilogue. The inputs' share of every step
// comes from one conv_forward beforehand, and both weight gradients from conv_wgrad afterwards.
//
// Pre-activations are packed as 16 channels each of i, f, g and o, so all four meet in one lane. A step's rows end
// anywhere, so these epilogues mask their own stores and do not use TMA.
#include "core/gate.cuh"
#include "core/gemm.cuh"

constexpr int GROUP_CHANNELS = 16;
constexpr int GROUP_COLUMNS = 4 * GROUP_CHANNELS;

// The pre-activations of 16 channels, or their gradients.
struct Gates {
    Fragment i_f, g_o;

    DEVICE float& i(int half, int k) { return i_f.at[half][k]; }
    DEVICE float& f(int half, int k) { return i_f.at[half][4 + k]; }
    DEVICE float& g(int half, int k) { return g_o.at[half][k]; }
    DEVICE float& o(int half, int k) { return g_o.at[half][4 + k]; }

    static DEVICE Gates load(const Matrix& matrix, RowPair rows, int column) {
        const Fetched i_f = fetch(matrix, rows, column);
        const Fetched g_o = fetch(matrix, rows, column + FRAGMENT_COLUMNS);
        return {unpack(i_f), unpack(g_o)};
    }

    DEVICE void save(const Matrix& matrix, RowPair rows, int column) const {
        store(matrix, rows, column, pack(i_f));
        store(matrix, rows, column + FRAGMENT_COLUMNS, pack(g_o));
    }
};

// A lane's share of 16 channels of an f32 matrix.
struct Cells {
    // [upper or lower row][2 · tile + column of the pair]
    float at[2][4];

    // Calls body(half, tile) for each of the lane's pairs whose row exists.
    template <class Body>
    static DEVICE void each_pair(RowPair rows, Body body) {
        unroll<4>([&](int i) {
            const int half = i / 2;
            const int tile = i % 2;
            if (rows.at[half] < 0) return;
            body(half, tile);
        });
    }

    static DEVICE Cells load(const float* matrix, int pitch, RowPair rows, int channel) {
        Cells cells = {};
        each_pair(rows, [&](int half, int tile) {
            const float2 pair = *f32_pair(matrix, pitch, rows.at[half], channel + 8 * tile);
            cells.at[half][2 * tile] = pair.x;
            cells.at[half][2 * tile + 1] = pair.y;
        });
        return cells;
    }

    DEVICE void save(float* matrix, int pitch, RowPair rows, int channel) const {
        each_pair(rows, [&](int half, int tile) {
            const float2 pair = {at[half][2 * tile], at[half][2 * tile + 1]};
            *f32_pair(matrix, pitch, rows.at[half], channel + 8 * tile) = pair;
        });
    }

    DEVICE void save(const Matrix& matrix, RowPair rows, int channel) const {
        each_pair(rows, [&](int half, int tile) {
            const uint32_t pair = pack_pair(at[half][2 * tile], at[half][2 * tile + 1]);
            const int column = channel + 8 * tile + 2 * quad_lane();
            *reinterpret_cast<uint32_t*>(element(matrix, rows.at[half], column)) = pair;
        });
    }
};

template <class Body>
DEVICE void each_cell(Body body) {
    unroll<8>([&](int i) { body(i / 4, i % 4); });
}

DEVICE RowPair shifted(RowPair rows, int offset) {
    unroll<2>([&](int half) { rows.at[half] += rows.at[half] < 0 ? 0 : offset; });
    return rows;
}

// c = σ(f)·c + σ(i)·tanh(g),  h = σ(o)·tanh(c)
struct LstmForward : PlainEpilogue {
    using Args = LstmForwardArgs;
    static constexpr Form FORM = Form::Forward;

    template <int Columns>
    static DEVICE void prefetch(const Args& args, Strip strip) {
        strip.row += args.step->first_row;
        strip.row_end += args.step->first_row;
        prefetch_strip(args.preactivations, strip, strip.column, Columns);
    }

    template <int Tiles, class Store>
    static DEVICE void finish(const Args& args, const Strip& strip, const float (&acc)[Tiles][4], Store&) {
        const RowPair sequences = rows_of(strip);
        const RowPair rows = shifted(sequences, args.step->first_row);
        const int channels = args.output.columns;
        unroll<Tiles / 8>([&](int group) {
            const int column = strip.column + group * GROUP_COLUMNS;
            const int channel = column / 4;
            if (column >= strip.column_end) return;
            Cells c = Cells::load(args.cells, channels, sequences, channel);
            Cells h;
            Gates z = Gates::load(args.preactivations, rows, column);
            const Gates recurrent = {take_fragment(acc, 2 * group), take_fragment(acc, 2 * group + 1)};
            each_value([&](int half, int i) {
                z.i_f.at[half][i] += recurrent.i_f.at[half][i];
                z.g_o.at[half][i] += recurrent.g_o.at[half][i];
            });
            if (args.previous_cells) {
                z.save(args.preactivations, rows, column);
                c.save(args.previous_cells, channels, rows, channel);
            }
            each_cell([&](int half, int k) {
                float& cell = c.at[half][k];
                cell = sigmoid(z.f(half, k)) * cell + sigmoid(z.i(half, k)) * tanh_approx(z.g(half, k));
                h.at[half][k] = sigmoid(z.o(half, k)) * tanh_approx(cell);
            });
            c.save(args.cells, channels, sequences, channel);
            h.save(args.next_state, sequences, channel);
            h.save(args.output, rows, channel);
        });
    }
};

// The product takes the next step's pre-activation gradient back to h. The epilogue makes this step's.
struct LstmBackward : PlainEpilogue {
    using Args = LstmBackwardArgs;
    static constexpr Form FORM = Form::Dgrad;

    template <int Tiles, class Store>
    static DEVICE void finish(const Args& args, const Strip& strip, const float (&acc)[Tiles][4], Store&) {
        const RowPair sequences = shifted(rows_of(strip), -args.step->backward.first);
        const RowPair rows = shifted(sequences, args.step->first_row);
        const int channels = strip.column_end;

        unroll<Tiles / 4>([&](int index) {
            if (strip.column + index * FRAGMENT_COLUMNS >= channels) return;
            const Fragment later = take_fragment(acc, index);
            // Kept across the loop, these would spill.
            const RowPair batch_rows = look_up(args.batch_rows, rows);
            // A sequence that ends here has no gradient from later steps, whatever the product read in its place.
            RowPair continuing = sequences;
            unroll<2>([&](int half) {
                continuing.at[half] = sequences.at[half] < args.step->continuing ? sequences.at[half] : -1;
            });
            Fragment dh = unpack(fetch(args.output_gradient, batch_rows, strip.column + index * FRAGMENT_COLUMNS));
            each_value([&](int half, int i) { dh.at[half][i] += continuing.at[half] < 0 ? 0.f : later.at[half][i]; });

            unroll<2>([&](int group) {
                const int channel = strip.column + index * FRAGMENT_COLUMNS + group * GROUP_CHANNELS;
                const Cells previous = Cells::load(args.previous_cells, channels, rows, channel);
                Cells dc = Cells::load(args.cell_gradients, channels, continuing, channel);
                Gates z = Gates::load(args.preactivations, rows, 4 * channel);
                each_cell([&](int half, int k) {
                    const float i = sigmoid(z.i(half, k));
                    const float f = sigmoid(z.f(half, k));
                    const float o = sigmoid(z.o(half, k));
                    const float g = tanh_approx(z.g(half, k));
                    const float squashed = tanh_approx(f * previous.at[half][k] + i * g);
                    const float d_output = dh.at[half][4 * group + k] * o;
                    const float d_cell = dc.at[half][k] + d_output * (1.f - squashed * squashed);
                    z.i(half, k) = d_cell * g * i * (1.f - i);
                    z.f(half, k) = d_cell * previous.at[half][k] * f * (1.f - f);
                    z.g(half, k) = d_cell * i * (1.f - g * g);
                    z.o(half, k) = d_output * squashed * (1.f - o);
                    dc.at[half][k] = d_cell * f;
                });
                z.save(args.preactivations, rows, 4 * channel);
                dc.save(args.cell_gradients, channels, sequences, channel);
            });
        });
    }
};

FORWARD_KERNELS(lstm_forward, LstmForward)
GRADIENT_KERNELS(lstm_backward, LstmBackward)
