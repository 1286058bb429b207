// Everything that the host passes to a kernel. src/backend/cuda/abi.rs has the same structs, and a test compares every
// offset. A null pointer leaves out the work that it stands for.
#pragma once

#include <cuda_bf16.h>
#include <stdint.h>

using bf16 = __nv_bfloat16;

// How a kernel must be launched. Each exports its own, so the host never derives a shared-memory size.
struct Geometry {
    int threads;
    int shared_bytes;
};

// A row-major matrix. `columns` is the true width rounded up to 32, and the padding holds zeros. Whatever lies outside
// rows × columns reads as zero.
struct Matrix {
    bf16* data;
    int rows;
    int columns;
    // The distance between rows, in elements.
    int pitch;
};

// ---- Uploaded with each batch, so that one graph serves many ----

// The rows, segments or words in use. Outside an LSTM step, rows come in multiples of 32, and of 64 in training.
struct Span {
    int first;
    int count;
};

struct Settings {
    uint32_t dropout_threshold;
    float dropout_scale;
    float loss_scale;
    // The power of two that brings gradients into f16's range, on a card that multiplies in f16.
    float gradient_scale;
    float lr;
    float momentum;
    float clip;
    float weight_decay;
    // These are AdamW's. The first is its rate for a matrix that has a row for each word.
    float table_lr;
    float betas[2];
    float log_betas[2];
    float epsilon;
    int uses_adamw;
};

// The head or one tail of the softmax.
struct Cluster {
    Span rows;
    // Each row's log-sum-exp is computed in this many parts.
    int parts;
};

// Where a segment's state comes from and goes to.
struct StatePair {
    const char* from;
    char* to;
};

// One time step of an LSTM. Rows are packed by time, longest sequence first, so the live ones lead every step.
struct LstmStep {
    // The rows of the forward product: {0, live sequences}.
    Span forward;
    // The rows of the backward product: {the next step's first row, live sequences}.
    Span backward;
    int first_row;
    // How many sequences have a next step.
    int continuing;
};

// ---- The matrix product ----

struct Gemm {
    Matrix a;
    Matrix b;
    const Span* tokens;
    const Settings* settings;
    // One bias per column of the result. The accumulators start from it, and a whole tile of it can always be read.
    const float* bias;
    // The result's width or, in a weight gradient, that of one tap.
    int columns;
    int taps;
    // The distance between taps in a row of packed weights.
    int tap_pitch;
    // The reduction is divided between this many blocks. They meet in `partials` or, as a cluster, in shared memory.
    int splits;
    float4* partials;
    uint32_t* tickets;
    // [part][row]: where `a` holds a softmax's exponentials, the factor of each `part_columns` of them.
    const float* part_scales;
    int part_columns;
};

// An opaque CUtensorMap.
struct alignas(128) TensorMap {
    uint64_t words[16];
};

// What Hopper's main loop needs besides a Gemm. Each epilogue numbers its outputs.
struct GemmMaps {
    TensorMap a;
    TensorMap b;
    TensorMap outputs[2];
};

// ---- Epilogues ----

// All six gates are f(A) or f(A) ⊗ g(B).
struct Gate {
    int paired;
    int tanh_value;
    int relu_value;
    int sigmoid_gate;
};

struct RowKeys {
    // Per row, its dropout key or, without dropout, its position in its segment from 1. It is 0 if the row holds no
    // token, and such rows are written as zeros.
    const uint32_t* keys;
    const Settings* settings;
    // The dropout site, or -1.
    int site;
};

struct ActivateArgs {
    RowKeys rows;
    Gate gate;
    Matrix skip;
    float scale;
    Matrix plain;
    Matrix dropped;
    // These are in lane order; see core/fragment.cuh.
    Matrix preactivations;
};

struct BackpropArgs {
    RowKeys rows;
    Gate gate;
    Matrix addend;
    // If set, the addend is the tails' share of the same product: row r's is in row addend_rows[r] (or nowhere, if that
    // is -1), and it goes through the dropout mask too.
    const int* addend_rows;
    float scale;
    // These are in lane order; see core/fragment.cuh.
    Matrix preactivations;
    Matrix sum;
    Matrix preactivation_gradient;
};

struct WgradArgs {
    // [output][tap][input]
    float* weights;
    int pitch;
    float* bias;
    int accumulate;
};

struct LogitsArgs {
    // Per row, its entry in the cluster, or -1.
    const int* targets;
    int entries;
    // [row][part]: the largest logit, and the sum of exp(logit - largest).
    float2* parts;
    int part_count;
    float* target_logits;
    // Training keeps exp(logit - its part's largest) here.
    Matrix exponentials;
    // A whole distribution goes here, with the Gemm's `columns` as pitch.
    float* logits;
};

// result = scale · product + addend_scale · addend, over a stack of matrices with `side` rows each.
struct IterateArgs {
    int side;
    float scale;
    float addend_scale;
    Matrix addend;
    Matrix result;
};

struct LstmForwardArgs {
    const LstmStep* step;
    // It holds the input's share. Training completes it in place.
    Matrix preactivations;
    // [sequence][channel], updated in place.
    float* cells;
    // [packed row][channel], in training only.
    float* previous_cells;
    // h by sequence for the next step, and by packed row for the next layer.
    Matrix next_state;
    Matrix output;
};

struct LstmBackwardArgs {
    const LstmStep* step;
    // The kernel replaces them by their gradient.
    Matrix preactivations;
    const float* previous_cells;
    // [sequence][channel], updated in place.
    float* cell_gradients;
    Matrix output_gradient;
    // Each packed row's row in `output_gradient`.
    const int* batch_rows;
};

// ---- Kernels with a loop of their own ----

// An embedding's f32 rows, or their gradients. One that is tied to an adaptive softmax has a matrix for each cluster.
struct Table {
    float* matrices[8];
    // The word in each matrix's first row. Those that are not in use have INT_MAX.
    int first_words[8];
};

// What an epilogue reads when no matrix product feeds it.
struct Source {
    const Span* tokens;
    Matrix matrix;
    // If it has a matrix, its rows of matrix.columns are read in place of matrix.data.
    Table table;
    // Row r is read from row rows[r], and is zero if that is -1.
    const int* rows;
};

// What the blocks of a scan tell each other; see scan.cu.
struct ScanChain {
    // The high half counts the plan's scans, and the low half this one's blocks. It is null if there is one chunk.
    unsigned long long* tickets;
    // [chunk][band]: the count of the scan that last published there.
    uint32_t* flags;
    // [chunk][band][lane]
    float4* runs;
};

struct ScanArgs {
    const Span* tokens;
    // Each row's segment, or -1.
    const int* segments;
    const StatePair* states;
    // Where in a state the memory is, in bytes.
    int offset;
    // 32 channels each of a, f and, for a paired gate, g; and then the next 32.
    Matrix preactivations;
    int channels;
    // [strip][channel]: the memory in front of each strip, which training keeps.
    float* memories;
    ScanChain chain;
    // The backward pass uses only its gate.
    ActivateArgs output;
    Matrix output_gradient;
    Matrix preactivation_gradient;
};

struct BottleneckArgs {
    const Span* tokens;
    int input_columns;
    int output_columns;
    int taps;
    Gate narrow_gate;
    Gate middle_gate;
    const float* narrow_bias;
    const float* middle_bias;
    const float* widen_bias;
    ActivateArgs widen;
};

struct BottleneckMaps {
    TensorMap input;
    TensorMap narrow;
    TensorMap middle;
    TensorMap widen;
};

// One cluster's buffers, indexed by its own rows.
struct ClusterScores {
    const Cluster* cluster;
    const int* targets;
    float2* parts;
    // It is null for a narrow tail, whose target logits are taken from `hidden` and `words`.
    float* target_logits;
    float* log_sums;
    Matrix hidden;
    Matrix words;
    // Where its rows start among all tails' rows.
    int first_slot;
};

struct MergeArgs {
    // The head, then the tails in use.
    ClusterScores clusters[8];
    int cluster_count;
    // Each row's place among all tails' rows, or -1.
    const int* slots;
    float* logprobs;
};

struct LogitGradientArgs {
    ClusterScores scores;
    const Settings* settings;
    int part_columns;
    // softmax_gradient replaces them by the logits' gradient.
    Matrix exponentials;
    // softmax_scales leaves most of that to the products, and writes the Gemm's field of this name.
    float* part_scales;
    // What each of the cluster's rows has its loss multiplied by.
    const float* loss_weights;
};

struct NarrowTailArgs {
    ClusterScores scores;
    const Settings* settings;
    int entries;
    // [row][part][channel]: the sum of exp(logit - the part's largest) · word vector.
    float* expectations;
    Matrix hidden_gradient;
    float* word_gradients;
    int sm_count;
    int accumulate;
};

struct NarrowTailMaps {
    TensorMap hidden;
    TensorMap words;
};

struct Report {
    double loss;
    float grad_norm;
    float clip_scale;
    int applied;
    int unused;
};

struct LossArgs {
    const Span* tokens;
    const Settings* settings;
    const float* logprobs;
    Report* report;
};

// The distinct words of a batch, in order.
struct BatchWords {
    const Span* distinct;
    // Rows sorted by word, then by row; and where each word's rows start, with one more entry for the end.
    const int* sorted_rows;
    const int* word_starts;
    const int* inputs;
    // How many rows of the embedding share a slab.
    int words_per_slab;
};

struct EmbeddingGradientArgs {
    BatchWords words;
    Matrix gradient;
    Table table_gradient;
    // One flag per slab of a table whose gradient is sparse.
    uint32_t* touched;
};

struct RangeArgs {
    const uint4* source;
    uint4* target;
    int count;
};

struct CarryArgs {
    const Span* segments;
    const StatePair* states;
    // Where in a state these rows are, in bytes.
    int offset;
    int history;
    Matrix matrix;
    // Per segment, the row after those to load from its old state, and the row after those to save in its new one.
    const int* load_ends;
    const int* save_ends;
    // For one-token segments: each one's history and new row, side by side.
    Matrix window;
};

// The parameters that one block updates: a weight-normalised row, or some rows of another tensor.
struct Slab {
    int64_t first;
    // Where its bf16 copy starts, or -1.
    int64_t packed;
    // Where its gain is, or -1.
    int64_t gain;
    int length;
    // Every `columns` values start a new `pitch` in the copy.
    int columns;
    int pitch;
    // Its gradient is all zero unless its `touched` flag is set.
    int sparse;
    // Whether it is part of a matrix that has a row for each word.
    int is_table;
    // In any other matrix, the factor of Muon's step. It is 0 for what Muon leaves to AdamW.
    float muon_scale;
};

struct UpdateArgs {
    const Slab* slabs;
    int slab_count;
    float* values;
    float* gradients;
    float* momentum;
    // AdamW's running means of the squared gradient.
    float* squares;
    bf16* packed;
    uint32_t* touched;
    // Per slab: its share of the squared gradient norm, and a normalised row's 1 / ‖row‖.
    float2* statistics;
    // How many updates have been applied. update_clip counts the present one.
    uint64_t* updates;
    // Per sparse slab, how many of those it has yet to make up for. If this is null, none is ever left out.
    uint32_t* missed;
    // The settings of the latest updates, each at its count modulo `history_length`.
    Settings* history;
    int history_length;
    const Settings* settings;
    Report* report;
};

// One of the matrices that Muon orthogonalises.
struct MuonMatrix {
    // Where it starts in the gradient's array, which holds its direction, and among the iterates.
    int64_t direction;
    int64_t iterate;
    int rows;
    int row_length;
    int iterate_rows;
    int iterate_columns;
    int first_slab;
    int slab_count;
};

struct MuonArgs {
    // Each takes an equal share of the grid.
    const MuonMatrix* matrices;
    int matrix_count;
    float* directions;
    bf16* iterates;
    // The first of each pair is a slab's share of its direction's squared norm.
    const float2* statistics;
    float smallest_norm;
};

// ---- Operations on a caller's tensors ----

enum Element : int { F32, BF16, F16 };

struct Elements {
    void* data;
    Element element;
};

// A caller has `parts` groups of `width` values one after another. Ours take turns by 32, and are padded with zeros.
struct Interleaving {
    int parts;
    int width;
};

// Ours is [row][tap][column], with these pitches. Theirs is in the same order, and dense.
struct ExchangeArgs {
    Elements theirs;
    Elements ours;
    int rows;
    int taps;
    int columns;
    int tap_pitch;
    int row_pitch;
    Interleaving row_parts;
    Interleaving column_parts;
    // If set, it stands for `row_parts`: each of our rows' token, NO_TOKEN or BAD_TOKEN.
    const int* tokens;
    // If set, what comes in is a gradient, to which the `gradient_scale` is fitted.
    Settings* settings;
};

constexpr int NO_TOKEN = -1;
// Its row is filled with NaN.
constexpr int BAD_TOKEN = -2;

// The parts of an upload that say where the sequences are, which the device makes itself from a caller's bounds.
struct SequencesArgs {
    // Each sequence's first token. If it is null, all are equally long.
    const int* starts;
    int sequences;
    int token_count;
    int gap;
    int rows;
    int live_rows;
    int slot_count;
    float gradient_scale;
    Settings* settings;
    Span* row_span;
    Span* slot_span;
    int* tokens;
    uint32_t* keys;
    int* segments;
};

// The same for the softmax's clusters. Each tail has as many slots as there are rows.
struct TargetsArgs {
    const int64_t* targets;
    int64_t ignored;
    int token_count;
    int rows;
    // A cluster's live rows are a multiple of this.
    int row_multiple;
    // Each cluster's first word, and then the size of the vocabulary.
    int first_words[9];
    // Each cluster's parts when it has all rows, and the most that it can have.
    int fewest_parts[8];
    int most_parts[8];
    Cluster* clusters;
    int* tokens;
    int* head_targets;
    int* slots;
    int* slot_rows;
    int* slot_targets;
};
