// Describes a batch whose bounds and targets are on the device. The host, which must not wait for them, would otherwise
// write the same arrays into its upload.
#include "core/ptx.cuh"

constexpr int THREADS = 256;
constexpr int SORTING_THREADS = 1024;
constexpr int SORTING_WARPS = SORTING_THREADS / WARP;
// A narrow tail divides its rows into tiles of this many.
constexpr int TILE_ROWS = 128;

// Whatever the caller's bounds hold, the result lies within the tokens.
DEVICE int start_of(const SequencesArgs& args, int sequence) {
    if (sequence == 0) return 0;
    if (sequence == args.sequences) return args.token_count;
    if (!args.starts) return sequence * (args.token_count / args.sequences);
    return min(max(args.starts[sequence], 0), args.token_count);
}

KERNEL(describe_sequences, THREADS, 4, 0)(const __grid_constant__ SequencesArgs args) {
    wait_for_previous_kernel();
    const int row = blockIdx.x * THREADS + threadIdx.x;
    if (row == 0) {
        args.settings->loss_scale = 1;
        args.settings->gradient_scale = args.gradient_scale;
        *args.row_span = {0, args.live_rows};
        *args.slot_span = {0, args.slot_count};
    }
    if (row >= args.rows) return;
    // This finds the last sequence that starts at or before the row.
    int sequence = 0;
    for (int end = args.sequences; end - sequence > 1;) {
        const int middle = (sequence + end) / 2;
        (start_of(args, middle) + middle * args.gap <= row ? sequence : end) = middle;
    }
    const int token = row - sequence * args.gap;
    const bool holds_token = token < start_of(args, sequence + 1);
    args.tokens[row] = holds_token ? token : NO_TOKEN;
    args.keys[row] = holds_token;
    if (args.segments) args.segments[row] = holds_token ? sequence : -1;
}

// A row's target.
struct Target {
    // This is 0 for the head, and also for a row without a target.
    int cluster = 0;
    // Its place in that cluster, or -1.
    int entry = -1;
    bool is_bad = false;

    DEVICE Target(const TargetsArgs& args, int row) {
        if (row >= args.token_count) return;
        const int64_t word = args.targets[row];
        if (word == args.ignored) return;
        is_bad = word < 0 || word >= args.first_words[gridDim.x];
        while (!is_bad && word >= args.first_words[cluster + 1]) cluster++;
        entry = is_bad ? 0 : int(word) - args.first_words[cluster];
    }
};

DEVICE void describe_head(const TargetsArgs& args) {
    for (int row = threadIdx.x; row < args.rows; row += SORTING_THREADS) {
        const Target target(args, row);
        // The head predicts a tail's class in place of its words.
        args.head_targets[row] = target.cluster == 0 ? target.entry : args.first_words[1] + target.cluster - 1;
        if (target.cluster == 0 && args.slots) args.slots[row] = -1;
        if (target.is_bad) args.tokens[row] = BAD_TOKEN;
    }
}

// Gives the rows of this block's tail their slots, in order, and returns how many there are.
DEVICE int describe_tail(const TargetsArgs& args) {
    __shared__ int warp_counts[SORTING_WARPS];
    const int first_slot = (blockIdx.x - 1) * args.rows;
    int count = 0;
    for (int first_row = 0; first_row < args.rows; first_row += SORTING_THREADS) {
        const int row = first_row + threadIdx.x;
        const Target target(args, row);
        const bool is_own = target.cluster == blockIdx.x;
        const unsigned own_lanes = __ballot_sync(ALL_LANES, is_own);
        if (lane_index() == 0) warp_counts[threadIdx.x / WARP] = __popc(own_lanes);
        __syncthreads();
        int slot = first_slot + count + __popc(own_lanes & ((1u << lane_index()) - 1));
        for (int warp = 0; warp < SORTING_WARPS; warp++) {
            slot += warp < threadIdx.x / WARP ? warp_counts[warp] : 0;
            count += warp_counts[warp];
        }
        __syncthreads();
        if (!is_own) continue;
        args.slots[row] = slot;
        args.slot_rows[slot] = row;
        args.slot_targets[slot] = target.entry;
    }
    for (int unused = count + threadIdx.x; unused < args.rows; unused += SORTING_THREADS) {
        args.slot_rows[first_slot + unused] = -1;
        args.slot_targets[first_slot + unused] = -1;
    }
    return count;
}

// There is one block for each cluster.
KERNEL(describe_targets, SORTING_THREADS, 1, 0)(const __grid_constant__ TargetsArgs args) {
    wait_for_previous_kernel();
    const int cluster = blockIdx.x;
    if (cluster == 0) describe_head(args);
    const int count = cluster == 0 ? args.token_count : describe_tail(args);
    if (threadIdx.x > 0) return;
    // Fewer rows get more parts, so that as many blocks have work.
    const int jobs = args.fewest_parts[cluster] * ceil_div(args.rows, TILE_ROWS);
    const int parts = min(jobs / max(ceil_div(count, TILE_ROWS), 1), args.most_parts[cluster]);
    args.clusters[cluster] = {{0, ceil_div(count, args.row_multiple) * args.row_multiple}, parts};
}
