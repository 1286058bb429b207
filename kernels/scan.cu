// The scan of a gate that remembers, with its gates:
//
//     m[t] = m[t−1] + σ(f[t]) · (a[t] − m[t−1])        y = gate(m, g)
//
// Each pass reads the pre-activations once, and holds them in registers while scan_chain.cuh finds what enters its
// rows. Training keeps m only in front of each strip, and the backward pass computes the rest again.
//
// A Fragment here is [channel of the lane's pair][row of the strip], which is all the same to the gates.
#include "core/dropout.cuh"
#include "core/gate.cuh"
#include "scan_chain.cuh"

enum Part { A, F, G };

// A lane's pair of channels in each row of a strip, as memory has them.
struct Pairs {
    uint32_t of_row[ROWS];

    DEVICE Fragment unpack() const {
        Fragment x;
        each_value([&](int c, int i) { x.at[c][i] = c == 0 ? low_half(of_row[i]) : high_half(of_row[i]); });
        return x;
    }
};

// Where a lane's values are.
struct Place {
    const ScanArgs& args;
    int strip;
    int channel;

    // A batch's rows come in whole strips.
    DEVICE bool exists() const { return strip * ROWS < args.tokens->count && channel < args.channels; }

    DEVICE int column(Part part) const {
        const int parts = 2 + args.output.gate.paired;
        return (channel / FRAGMENT_COLUMNS * parts + part) * FRAGMENT_COLUMNS + channel % FRAGMENT_COLUMNS;
    }

    DEVICE uint32_t& pair(const Matrix& matrix, int i, int column) const {
        return *reinterpret_cast<uint32_t*>(element(matrix, strip * ROWS + i, column));
    }

    DEVICE Pairs fetch(const Matrix& matrix, int column) const {
        Pairs pairs = {};
        if (exists()) unroll<ROWS>([&](int i) { pairs.of_row[i] = pair(matrix, i, column); });
        return pairs;
    }

    DEVICE Pairs fetch(Part part) const {
        return part != G || args.output.gate.paired ? fetch(args.preactivations, column(part)) : Pairs{};
    }

    DEVICE float2& kept_memory() const {
        return *reinterpret_cast<float2*>(args.memories + (int64_t(strip) * args.channels + channel));
    }
};

// A place with the segments of its rows. Finding those waits for memory, so it is made after the fetches have started.
class Rows : Place {
public:
    template <bool Backward>
    DEVICE Rows(const Place& place, const Link<Backward>& link) : Place(place) {
        // Lane i has row i's segment, and compares it with those of the rows on either side.
        const int row = strip * ROWS + lane_index() % ROWS;
        segment = link.segment_of(row);
        const int before = link.segment_of(row - 1);
        const int after = link.segment_of(row + 1);
        tokens = __ballot_sync(ALL_LANES, segment >= 0) & (exists() ? ALL_LANES : 0);
        firsts = __ballot_sync(ALL_LANES, segment != before) & tokens;
        lasts = __ballot_sync(ALL_LANES, segment != after) & tokens;
    }

    DEVICE bool holds_token(int i) const { return tokens >> i & 1; }
    DEVICE bool starts_segment(int i) const { return firsts >> i & 1; }

    // The rows between segments get zeros, which are the next convolution's padding.
    DEVICE void store(const Matrix& matrix, int column, const Fragment& x) const {
        if (!exists()) return;
        unroll<ROWS>([&](int i) { pair(matrix, i, column) = holds_token(i) ? pack_pair(x.at[0][i], x.at[1][i]) : 0; });
    }

    // Turns `a` into what each row adds to m. In a segment's first row that includes what is left of its state.
    DEVICE Fragment inflow(Fragment a, const Fragment& taken) const {
        each_value([&](int c, int i) { a.at[c][i] *= taken.at[c][i]; });
        if (!args.states) return a;
        unroll<ROWS>([&](int i) {
            const StatePair* states = states_of(i);
            if (!starts_segment(i) || !states->from) return;
            const float2 m = *reinterpret_cast<const float2*>(states->from + state_offset());
            a.at[0][i] += fmaf(-taken.at[0][i], m.x, m.x);
            a.at[1][i] += fmaf(-taken.at[1][i], m.y, m.y);
        });
        return a;
    }

    // What row i does to m.
    DEVICE Run step(int c, int i, const Fragment& taken, const Fragment& inflow) const {
        return {starts_segment(i) ? 1 : taken.at[c][i], inflow.at[c][i]};
    }

    DEVICE Fragment memory(float2 entering, const Fragment& taken, const Fragment& inflow) const {
        Fragment m;
        float latest[2] = {entering.x, entering.y};
        each_value([&](int c, int i) { m.at[c][i] = latest[c] = step(c, i, taken, inflow)(latest[c]); });
        return m;
    }

    DEVICE void save_states(const Fragment& m) const {
        unroll<ROWS>([&](int i) {
            const StatePair* states = states_of(i);
            if (lasts >> i & 1) *reinterpret_cast<float2*>(states->to + state_offset()) = {m.at[0][i], m.at[1][i]};
        });
    }

    DEVICE void drop_out(const RowKeys& source, Fragment& y) const {
        const Settings& settings = *source.settings;
        unroll<ROWS>([&](int i) {
            if (!holds_token(i)) return;
            const uint32_t bits = pair_bits(source.keys[strip * ROWS + i], source.site, channel / 2);
            y.at[0][i] *= (bits & 0xffff) >= settings.dropout_threshold ? settings.dropout_scale : 0.f;
            y.at[1][i] *= bits >> 16 >= settings.dropout_threshold ? settings.dropout_scale : 0.f;
        });
    }

private:
    DEVICE const StatePair* states_of(int i) const { return args.states + __shfl_sync(ALL_LANES, segment, i); }
    DEVICE int state_offset() const { return args.offset + channel * sizeof(float); }

    int segment;
    // Each has a bit for each row. A lane that is past the last channel has no tokens.
    uint32_t tokens;
    uint32_t firsts;
    uint32_t lasts;
};

DEVICE Fragment sigmoids(Fragment f) {
    each_value([&](int c, int i) { f.at[c][i] = sigmoid(f.at[c][i]); });
    return f;
}

KERNEL(scan_forward, THREADS, 3, 0)(const __grid_constant__ ScanArgs args) {
    wait_for_previous_kernel();
    const Link<false> link(args);
    if (!link.has_rows()) return;
    const ActivateArgs& output = args.output;
    const Place place = {args, link.strip(), link.channel()};
    const Pairs a = place.fetch(A);
    const Pairs f = place.fetch(F);
    const Pairs g = place.fetch(G);
    const Rows rows(place, link);
    const Fragment taken = sigmoids(f.unpack());
    const Fragment inflow = rows.inflow(a.unpack(), taken);

    Runs own = {};
    each_value([&](int c, int i) { own.of[c] = own.of[c].then(rows.step(c, i, taken, inflow)); });
    const float2 entering = link.entering(own);
    if (args.memories && place.exists()) place.kept_memory() = entering;
    Fragment y = rows.memory(entering, taken, inflow);
    if (args.states) rows.save_states(y);

    if (output.gate.paired) {
        apply_gate(output.gate, y, g.unpack());
    } else {
        apply_gate(output.gate, y);
    }
    if (output.plain.data) rows.store(output.plain, place.channel, y);
    if (!output.dropped.data) return;
    rows.drop_out(output.rows, y);
    rows.store(output.dropped, place.channel, y);
}

// With d the gradient that the gate gives m, and s = σ(f):
//
//     D[t] = d[t] + (1 − s[t+1]) · D[t+1]        da = s · D        df = s · D · (a − m[t])
KERNEL(scan_backward, THREADS, 2, 0)(const __grid_constant__ ScanArgs args) {
    wait_for_previous_kernel();
    const Link<true> link(args);
    if (!link.has_rows()) return;
    const Gate& gate = args.output.gate;
    const Matrix& result = args.preactivation_gradient;
    const Place place = {args, link.strip(), link.channel()};
    Fragment a = place.fetch(A).unpack();
    Fragment g = place.fetch(G).unpack();
    Fragment d = place.fetch(args.output_gradient, place.channel).unpack();
    const Pairs f = place.fetch(F);
    const float2 kept = place.exists() ? place.kept_memory() : float2{};
    const Rows rows(place, link);
    const Fragment taken = sigmoids(f.unpack());
    Fragment m = rows.memory(kept, taken, rows.inflow(a, taken));
    each_value([&](int c, int i) { a.at[c][i] -= m.at[c][i]; });
    if (gate.paired) {
        paired_gradient(gate, d, m, g);
        rows.store(result, place.column(G), g);
    } else {
        value_gradient(gate, d, m);
    }

    // What row i makes of the gradient from the rows after it, for the row before. A segment's first passes none on.
    auto step = [&](int c, int i) {
        const bool passes_on = rows.holds_token(i) && !rows.starts_segment(i);
        return passes_on ? Run{taken.at[c][i], fmaf(-taken.at[c][i], d.at[c][i], d.at[c][i])} : Run{1, 0};
    };
    Runs own = {};
    each_value([&](int c, int back) { own.of[c] = own.of[c].then(step(c, ROWS - 1 - back)); });
    const float2 entering = link.entering(own);
    float from_later[2] = {entering.x, entering.y};
    each_value([&](int c, int back) {
        const int i = ROWS - 1 - back;
        const float d_memory = d.at[c][i] + from_later[c];
        from_later[c] = step(c, i)(from_later[c]);
        d.at[c][i] = taken.at[c][i] * d_memory;
        a.at[c][i] *= d.at[c][i];
    });
    rows.store(result, place.column(A), d);
    rows.store(result, place.column(F), a);
}
