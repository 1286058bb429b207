//! The structs that kernels receive. `kernels/abi.cuh` declares the same ones and explains their fields.

use bytemuck::{Pod, Zeroable};

use crate::tape;

/// A device pointer; 0 is null.
pub type Address = u64;

/// Declares structs with C's layout, and lists their offsets for the test below.
macro_rules! shared_structs {
    ($($(#[$attribute:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy, Debug, Default)]
            $(#[$attribute])*
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }
        )*

        #[cfg(test)]
        fn layout_assertions() -> String {
            let mut text = String::new();
            $(
                text += &format!("static_assert(sizeof({}) == {});\n", stringify!($name), size_of::<$name>());
                $(
                    let name = stringify!($name);
                    let field = stringify!($field);
                    let offset = std::mem::offset_of!($name, $field);
                    let size = size_of::<$type>();
                    text += &format!("static_assert(offsetof({name}, {field}) == {offset});\n");
                    text += &format!("static_assert(sizeof({name}::{field}) == {size});\n");
                )*
            )*
            text
        }
    };
}

shared_structs! {
    #[derive(Pod, Zeroable)]
    Geometry { threads: i32, shared_bytes: i32 }
    Matrix { data: Address, rows: i32, columns: i32, pitch: i32 }
    #[derive(Pod, Zeroable)]
    Span { first: i32, count: i32 }
    #[derive(Pod, Zeroable)]
    Settings {
        dropout_threshold: u32,
        dropout_scale: f32,
        loss_scale: f32,
        gradient_scale: f32,
        lr: f32,
        momentum: f32,
        clip: f32,
        weight_decay: f32,
        table_lr: f32,
        betas: [f32; 2],
        log_betas: [f32; 2],
        epsilon: f32,
        uses_adamw: i32,
    }
    #[derive(Pod, Zeroable)]
    Cluster { rows: Span, parts: i32 }
    #[derive(Pod, Zeroable)]
    StatePair { from: Address, to: Address }
    #[derive(Pod, Zeroable)]
    LstmStep { forward: Span, backward: Span, first_row: i32, continuing: i32 }
    Gemm {
        a: Matrix,
        b: Matrix,
        tokens: Address,
        settings: Address,
        bias: Address,
        columns: i32,
        taps: i32,
        tap_pitch: i32,
        splits: i32,
        partials: Address,
        tickets: Address,
        part_scales: Address,
        part_columns: i32,
    }
    Gate { paired: i32, tanh_value: i32, relu_value: i32, sigmoid_gate: i32 }
    RowKeys { keys: Address, settings: Address, site: i32 }
    ActivateArgs {
        rows: RowKeys,
        gate: Gate,
        skip: Matrix,
        scale: f32,
        plain: Matrix,
        dropped: Matrix,
        preactivations: Matrix,
    }
    BackpropArgs {
        rows: RowKeys,
        gate: Gate,
        addend: Matrix,
        addend_rows: Address,
        scale: f32,
        preactivations: Matrix,
        sum: Matrix,
        preactivation_gradient: Matrix,
    }
    WgradArgs { weights: Address, pitch: i32, bias: Address, accumulate: i32 }
    LogitsArgs {
        targets: Address,
        entries: i32,
        parts: Address,
        part_count: i32,
        target_logits: Address,
        exponentials: Matrix,
        logits: Address,
    }
    IterateArgs { side: i32, scale: f32, addend_scale: f32, addend: Matrix, result: Matrix }
    LstmForwardArgs {
        step: Address,
        preactivations: Matrix,
        cells: Address,
        previous_cells: Address,
        next_state: Matrix,
        output: Matrix,
    }
    LstmBackwardArgs {
        step: Address,
        preactivations: Matrix,
        previous_cells: Address,
        cell_gradients: Address,
        output_gradient: Matrix,
        batch_rows: Address,
    }
    Table { matrices: [Address; 8], first_words: [i32; 8] }
    Source { tokens: Address, matrix: Matrix, table: Table, rows: Address }
    ScanChain { tickets: Address, flags: Address, runs: Address }
    ScanArgs {
        tokens: Address,
        segments: Address,
        states: Address,
        offset: i32,
        preactivations: Matrix,
        channels: i32,
        memories: Address,
        chain: ScanChain,
        output: ActivateArgs,
        output_gradient: Matrix,
        preactivation_gradient: Matrix,
    }
    BottleneckArgs {
        tokens: Address,
        input_columns: i32,
        output_columns: i32,
        taps: i32,
        narrow_gate: Gate,
        middle_gate: Gate,
        narrow_bias: Address,
        middle_bias: Address,
        widen_bias: Address,
        widen: ActivateArgs,
    }
    ClusterScores {
        cluster: Address,
        targets: Address,
        parts: Address,
        target_logits: Address,
        log_sums: Address,
        hidden: Matrix,
        words: Matrix,
        first_slot: i32,
    }
    MergeArgs { clusters: [ClusterScores; 1 + tape::MAX_TAILS], cluster_count: i32, slots: Address, logprobs: Address }
    LogitGradientArgs {
        scores: ClusterScores,
        settings: Address,
        part_columns: i32,
        exponentials: Matrix,
        part_scales: Address,
        loss_weights: Address,
    }
    NarrowTailArgs {
        scores: ClusterScores,
        settings: Address,
        entries: i32,
        expectations: Address,
        hidden_gradient: Matrix,
        word_gradients: Address,
        sm_count: i32,
        accumulate: i32,
    }
    #[derive(Pod, Zeroable)]
    Report { loss: f64, grad_norm: f32, clip_scale: f32, applied: i32, unused: i32 }
    LossArgs { tokens: Address, settings: Address, logprobs: Address, report: Address }
    BatchWords { distinct: Address, sorted_rows: Address, word_starts: Address, inputs: Address, words_per_slab: i32 }
    EmbeddingGradientArgs { words: BatchWords, gradient: Matrix, table_gradient: Table, touched: Address }
    RangeArgs { source: Address, target: Address, count: i32 }
    CarryArgs {
        segments: Address,
        states: Address,
        offset: i32,
        history: i32,
        matrix: Matrix,
        load_ends: Address,
        save_ends: Address,
        window: Matrix,
    }
    #[derive(Pod, Zeroable)]
    Slab { first: i64, packed: i64, gain: i64, length: i32, columns: i32, pitch: i32, sparse: i32, is_table: i32, muon_scale: f32 }
    UpdateArgs {
        slabs: Address,
        slab_count: i32,
        values: Address,
        gradients: Address,
        momentum: Address,
        squares: Address,
        packed: Address,
        touched: Address,
        statistics: Address,
        updates: Address,
        missed: Address,
        history: Address,
        history_length: i32,
        settings: Address,
        report: Address,
    }
    #[derive(Pod, Zeroable)]
    MuonMatrix {
        direction: i64,
        iterate: i64,
        rows: i32,
        row_length: i32,
        iterate_rows: i32,
        iterate_columns: i32,
        first_slab: i32,
        slab_count: i32,
    }
    MuonArgs {
        matrices: Address,
        matrix_count: i32,
        directions: Address,
        iterates: Address,
        statistics: Address,
        smallest_norm: f32,
    }
    Elements { data: Address, element: i32 }
    Interleaving { parts: i32, width: i32 }
    ExchangeArgs {
        theirs: Elements,
        ours: Elements,
        rows: i32,
        taps: i32,
        columns: i32,
        tap_pitch: i32,
        row_pitch: i32,
        row_parts: Interleaving,
        column_parts: Interleaving,
        tokens: Address,
        settings: Address,
    }
    SequencesArgs {
        starts: Address,
        sequences: i32,
        token_count: i32,
        gap: i32,
        rows: i32,
        live_rows: i32,
        slot_count: i32,
        gradient_scale: f32,
        settings: Address,
        row_span: Address,
        slot_span: Address,
        tokens: Address,
        keys: Address,
        segments: Address,
    }
    TargetsArgs {
        targets: Address,
        ignored: i64,
        token_count: i32,
        rows: i32,
        row_multiple: i32,
        first_words: [i32; 9],
        fewest_parts: [i32; 8],
        most_parts: [i32; 8],
        clusters: Address,
        tokens: Address,
        head_targets: Address,
        slots: Address,
        slot_rows: Address,
        slot_targets: Address,
    }
}

impl Matrix {
    pub const ELEMENT_BYTES: usize = 2;

    /// A matrix of `width` true columns, padded.
    pub fn new(data: Address, rows: usize, width: usize) -> Matrix {
        Matrix { data, rows: rows as i32, columns: padded(width) as i32, pitch: pitch(width) as i32 }
    }

    pub fn bytes(&self) -> usize {
        self.rows as usize * self.pitch as usize * Matrix::ELEMENT_BYTES
    }

    pub fn slice_rows(&self, first: usize, rows: usize) -> Matrix {
        let skipped = Matrix { rows: first as i32, ..*self };
        Matrix { data: self.data + skipped.bytes() as u64, rows: rows as i32, ..*self }
    }
}

/// Rounds a width up to the 32 columns that epilogues work on at a time.
pub fn padded(width: usize) -> usize {
    width.next_multiple_of(32)
}

/// The elements from one row to the next. Rows start on a cache line, unless that would double the narrowest, which are
/// the largest tails'.
pub fn pitch(width: usize) -> usize {
    if width <= 32 { 32 } else { width.next_multiple_of(64) }
}

impl From<tape::Gate> for Gate {
    fn from(gate: tape::Gate) -> Gate {
        // Without flags, `f` and `g` are the identity.
        let identity = Gate { paired: (gate.parts() == 2).into(), ..Gate::default() };
        match gate {
            tape::Gate::Glu => Gate { sigmoid_gate: 1, ..identity },
            tape::Gate::Gtu => Gate { tanh_value: 1, sigmoid_gate: 1, ..identity },
            tape::Gate::Relu => Gate { relu_value: 1, ..identity },
            tape::Gate::Tanh => Gate { tanh_value: 1, ..identity },
            tape::Gate::Bilinear | tape::Gate::Linear => identity,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    #[cfg_attr(not(cuda), ignore = "this build found no nvcc")]
    fn the_kernels_see_the_same_layout() {
        let folder = tempfile::tempdir().unwrap();
        let source = folder.path().join("layout.cu");
        std::fs::write(&source, format!("#include <stddef.h>\n#include \"abi.cuh\"\n{}", super::layout_assertions()))
            .unwrap();
        let output = std::process::Command::new(env!("GCNN_NVCC"))
            .args(["-std=c++17", "-ptx", "-arch=sm_80", concat!("-I", env!("CARGO_MANIFEST_DIR"), "/kernels"), "-o"])
            .args([&source.with_extension("ptx"), &source])
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
