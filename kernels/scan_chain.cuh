// Carries a first-order recurrence from row to row, across warps and blocks, in one launch and in a fixed order.
//
// A lane has two channels. A warp has a *strip* of 8 rows, and a block a *chunk* of 8 strips in a *band* of 64
// channels. Whatever a stretch of rows does to the value that enters it is a Run, and runs compose. So each block
// publishes its chunk's run at once, and then composes those of the chunks before it that its first segment reaches
// into.
//
// Every 32nd chunk publishes later, and includes all that came before it. No block looks further back than that, so the
// work stays linear in the length. Which runs are composed never depends on timing, so neither does the rounding.
#pragma once

#include "core/ptx.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int ROWS = 8;
constexpr int CHUNK_ROWS = WARPS * ROWS;
constexpr int BAND_CHANNELS = 2 * WARP;
constexpr int CHUNKS_PER_WARP = 4;
constexpr int LOOK_BACK = WARPS * CHUNKS_PER_WARP;

// x → x − lost · x + sum. It holds what is lost and not what is kept, which would round to 1 at a nearly shut gate.
struct Run {
    float lost;
    float sum;

    // It selects where all is lost, so that not even a NaN passes from one segment to the next.
    DEVICE float operator()(float x) const { return lost == 1 ? sum : x + fmaf(-lost, x, sum); }

    DEVICE Run then(Run later) const { return {later.lost == 1 ? 1 : fmaf(later.lost, 1 - lost, lost), later(sum)}; }
};

// The runs of a lane's two channels. With all zeros it changes nothing.
struct alignas(16) Runs {
    Run of[2];

    DEVICE Runs then(const Runs& later) const { return {of[0].then(later.of[0]), of[1].then(later.of[1])}; }

    // As one vector. The compiler would move the fields apart, and lanes would then meet in the same banks.
    DEVICE void store(Runs& shared) const {
        store_shared(__cvta_generic_to_shared(&shared), make_float4(of[0].lost, of[0].sum, of[1].lost, of[1].sum));
    }

    static DEVICE Runs load(const Runs& shared) {
        const float4 four = load_shared(__cvta_generic_to_shared(&shared));
        return {{{four.x, four.y}, {four.z, four.w}}};
    }
};

// A block's place in the scan, whose order is that of the rows or, Backward, the reverse.
template <bool Backward>
class Link {
public:
    // Blocks take their places in the order in which they start, so none waits for one that is not yet running.
    explicit DEVICE Link(const ScanArgs& args)
        : args(args), bands(ceil_div(args.channels, BAND_CHANNELS)), chunks(ceil_div(args.tokens->count, CHUNK_ROWS)) {
        __shared__ unsigned long long shared_ticket;
        unsigned long long ticket = blockIdx.x;
        if (args.chain.tickets) {
            if (threadIdx.x == 0) {
                shared_ticket = ticket = atomicAdd(args.chain.tickets, 1);
                // The last block starts the count of the next scan, whose flags then all read as old.
                if (uint32_t(ticket) == gridDim.x - 1) atomicAdd(args.chain.tickets, (1ull << 32) - gridDim.x);
            }
            __syncthreads();
            ticket = shared_ticket;
        }
        flag = uint32_t(ticket >> 32) + 1;
        turn = uint32_t(ticket) / bands;
        band = uint32_t(ticket) % bands;
    }

    DEVICE bool has_rows() const { return turn < chunks; }
    DEVICE int channel() const { return band * BAND_CHANNELS + 2 * lane_index(); }
    DEVICE int strip() const { return in_order(turn * WARPS + warp_index(), chunks * WARPS); }

    DEVICE int segment_of(int row) const { return row >= 0 && row < args.tokens->count ? args.segments[row] : -1; }

    // Takes the runs of this warp's strip, and returns the values that enter it. The whole block must call it.
    DEVICE float2 entering(const Runs& own) const {
        // The first half has the earlier chunks, and the second this chunk's strips.
        __shared__ Runs runs[2 * WARPS][WARP];
        const int warp = warp_index();
        const int lane = lane_index();
        auto compose = [&](Runs total, int first, int end) {
            for (int i = first; i < end; i++) total = total.then(Runs::load(runs[i][lane]));
            return total;
        };
        const bool publishes = warp == WARPS - 1 && reaches(turn, turn + 1);
        const bool includes_all = turn % LOOK_BACK == 0;

        own.store(runs[WARPS + warp][lane]);
        __syncthreads();
        if (publishes && !includes_all) publish(compose({}, WARPS, 2 * WARPS));
        look_back(warp).store(runs[warp][lane]);
        __syncthreads();
        const Runs before = compose({}, 0, WARPS + warp);
        if (publishes && includes_all) publish(before.then(own));
        return {before.of[0].sum, before.of[1].sum};
    }

private:
    static DEVICE int in_order(int index, int count) { return Backward ? count - 1 - index : index; }

    // Whether the segment that the `earlier` chunk ends with is the one that the `later` starts with.
    DEVICE bool reaches(int earlier, int later) const {
        const int rows = chunks * CHUNK_ROWS;
        const int segment = segment_of(in_order(later * CHUNK_ROWS, rows));
        return segment >= 0 && segment == segment_of(in_order((earlier + 1) * CHUNK_ROWS - 1, rows));
    }

    DEVICE Runs* published(int chunk) const {
        return reinterpret_cast<Runs*>(args.chain.runs) + (int64_t(chunk) * bands + band) * WARP + lane_index();
    }

    DEVICE void publish(const Runs& runs) const {
        *published(turn) = runs;
        __syncwarp();
        if (lane_index() == 0) store_release(args.chain.flags + turn * bands + band, flag);
    }

    // Composes this warp's share of the earlier chunks. A lane waits for each.
    DEVICE Runs look_back(int warp) const {
        const int first = max(turn - 1, 0) / LOOK_BACK * LOOK_BACK + warp * CHUNKS_PER_WARP;
        const int chunk = first + lane_index();
        const bool is_needed = lane_index() < CHUNKS_PER_WARP && chunk < turn && reaches(chunk, turn);
        while (is_needed && load_acquire(args.chain.flags + chunk * bands + band) != flag) continue;
        __syncwarp();
        const uint32_t needed = __ballot_sync(ALL_LANES, is_needed);
        Runs total = {};
#pragma unroll 2
        for (int i = 0; i < CHUNKS_PER_WARP; i++) total = total.then(needed >> i & 1 ? *published(first + i) : Runs{});
        return total;
    }

    const ScanArgs& args;
    int bands;
    int chunks;
    // The chunk's place in the scan's order.
    int turn;
    int band;
    uint32_t flag;
};
