//! A kernel at one size, and the smallest network that launches it.

use std::f32::consts::FRAC_1_SQRT_2;
use std::fmt;
use std::ops::Range;

use serde::Serialize;
use serde_json::{Value, json};

use crate::backend::optimizer::muon_flops;
use crate::backend::profile::{KernelTime, Pass};
use crate::backend::{MAX_BATCH_ROWS, Optimizer, Options};
use crate::bench::Size;
use crate::bench::contest::merged;
use crate::error::{Result, ensure, ensure_setting};
use crate::tape::{Gate, MAX_VOCAB_SIZE, MAX_WIDTH, Network, Tape};
use crate::tensor::Tensor;

/// Every size that some kernel has, as its flag and its records name it.
pub const SIZE_NAMES: [&str; 8] = ["rows", "steps", "inputs", "width", "inner", "taps", "words", "parameters"];
/// The name that the weights of the kernel under test start with.
const NAME: &str = "the kernel";
/// Where it is not what is measured, a vocabulary or a width is this small.
const SMALL: usize = 32;
const MAX_PARAMETERS: usize = 1 << 30;
const MIN_UPDATED_PARAMETERS: usize = 1 << 14;
/// Reading the gradient for its norm; then reading it, and reading and writing the value and its momentum.
const UPDATE_BYTES_PER_PARAMETER: usize = 6 * size_of::<f32>();

/// A kernel at one size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "kernel", rename_all = "lowercase")]
#[expect(missing_docs, reason = "the sizes are named as in `gcnn bench kernel`, which describes them")]
pub enum Kernel {
    /// A causal convolution with its bias and gate.
    Conv { rows: usize, inputs: usize, width: usize, taps: usize, gate: Gate },
    /// The scan of a GLU that remembers, with that gate.
    Scan { rows: usize, width: usize },
    /// A residual bottleneck block.
    Bottleneck { rows: usize, width: usize, inner: usize, taps: usize },
    /// One cluster of the softmax, with its loss.
    Softmax { rows: usize, width: usize, words: usize, cluster: Cluster },
    /// An LSTM layer on `rows` sequences. Its input is narrow, so that nearly all of its work is its steps'.
    Lstm { rows: usize, steps: usize, width: usize },
    /// Muon's orthogonalisation of one matrix.
    Muon { inputs: usize, width: usize },
    /// The gradient's norm, the step and repacking.
    Update { parameters: usize },
}

/// A part of the softmax.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Cluster {
    /// The head, or a full softmax
    Head,
    /// A tail that every row falls in; a narrow one keeps no logits
    Tail,
}

impl Kernel {
    /// The kernel's name, without its sizes.
    pub fn name(self) -> &'static str {
        match self {
            Kernel::Conv { .. } => "conv",
            Kernel::Scan { .. } => "scan",
            Kernel::Bottleneck { .. } => "bottleneck",
            Kernel::Softmax { .. } => "softmax",
            Kernel::Lstm { .. } => "lstm",
            Kernel::Muon { .. } => "muon",
            Kernel::Update { .. } => "update",
        }
    }

    /// Its sizes, by their [`SIZE_NAMES`].
    pub fn sizes(&mut self) -> Vec<(&'static str, &mut usize)> {
        macro_rules! named {
            ($($size:ident),+) => { vec![$((stringify!($size), $size)),+] };
        }
        match self {
            Kernel::Conv { rows, inputs, width, taps, .. } => named!(rows, inputs, width, taps),
            Kernel::Scan { rows, width } => named!(rows, width),
            Kernel::Bottleneck { rows, width, inner, taps } => named!(rows, width, inner, taps),
            Kernel::Softmax { rows, width, words, .. } => named!(rows, width, words),
            Kernel::Lstm { rows, steps, width } => named!(rows, steps, width),
            Kernel::Muon { inputs, width } => named!(inputs, width),
            Kernel::Update { parameters } => named!(parameters),
        }
    }

    /// The passes that it has.
    pub fn passes(self) -> &'static [Pass] {
        match self {
            Kernel::Muon { .. } | Kernel::Update { .. } => &[Pass::Update],
            Kernel::Scan { .. } => &[Pass::Forward, Pass::Dgrad],
            Kernel::Conv { .. } | Kernel::Bottleneck { .. } | Kernel::Softmax { .. } | Kernel::Lstm { .. } => {
                &[Pass::Forward, Pass::Dgrad, Pass::Wgrad]
            }
        }
    }

    /// The batch that its network gets.
    pub fn size(self) -> Size {
        let (batch, length) = match self {
            Kernel::Conv { rows, .. }
            | Kernel::Scan { rows, .. }
            | Kernel::Bottleneck { rows, .. }
            | Kernel::Softmax { rows, .. } => (1, rows),
            Kernel::Lstm { rows, steps, .. } => (rows, steps),
            Kernel::Muon { .. } | Kernel::Update { .. } => (1, SMALL),
        };
        Size { batch, length }
    }

    pub(super) fn optimizer(self) -> Optimizer {
        if let Kernel::Muon { .. } = self { Optimizer::Muon } else { Optimizer::Nesterov }
    }

    /// The size of its matrices. This and the next two are only for sizes that [`Kernel::network`] accepts.
    pub(super) fn weights(self) -> usize {
        match self {
            Kernel::Conv { inputs, width, taps, gate, .. } => taps * inputs * gate.parts() * width,
            Kernel::Bottleneck { width, inner, taps, .. } => 2 * inner * (2 * width + taps * inner),
            Kernel::Softmax { width, words, .. } => width * words,
            Kernel::Lstm { width, .. } => 4 * width * (SMALL + width),
            Kernel::Muon { inputs, width } => inputs * width,
            Kernel::Scan { .. } => 0,
            Kernel::Update { parameters } => parameters,
        }
    }

    /// The operations of one pass's products, at true widths and by the direct algorithm.
    pub fn flops(self) -> u64 {
        match self {
            Kernel::Muon { inputs, width } => muon_flops(width, inputs),
            Kernel::Update { .. } => 0,
            _ => 2 * (self.size().tokens() * self.weights()) as u64,
        }
    }

    /// The bytes that it must move, where they do not depend on the number format.
    pub fn bytes(self) -> Option<u64> {
        matches!(self, Kernel::Update { .. }).then(|| (self.weights() * UPDATE_BYTES_PER_PARAMETER) as u64)
    }

    /// The keys of a record that say what is measured.
    pub(super) fn case(self, pass: Pass, options: &Options) -> Value {
        let is_fused = options.fuse_blocks == Some(true);
        let case = json!({
            "pass": (pass != Pass::Update).then_some(pass),
            "variant": if is_fused { "fused" } else { options.variant.as_deref().unwrap_or("auto") },
            "fused": matches!(self, Kernel::Bottleneck { .. }).then_some(is_fused),
            "flops": self.flops(),
        });
        [json!(self), case].into_iter().fold(json!({"bench": "kernel"}), merged)
    }

    /// Whether the weights of this name are the kernel's.
    pub(super) fn owns(self, weights: &str) -> bool {
        match self {
            Kernel::Softmax { cluster: Cluster::Head, .. } => weights == "output",
            Kernel::Softmax { cluster: Cluster::Tail, .. } => weights == "output.tail.0.2",
            _ => weights.starts_with(NAME),
        }
    }

    /// Whether `launch` is part of what is measured.
    pub(super) fn includes(self, pass: Pass, launch: &KernelTime) -> bool {
        let is_own = self.owns(&launch.layer);
        // A tail without logits does the data gradient's product in its forward launch, which then has twice the work.
        let does_both = launch.pass == Pass::Forward && launch.work.flops / 2 == self.flops();
        match (self, pass) {
            (Kernel::Softmax { .. }, Pass::Dgrad) if is_own && does_both => true,
            _ if launch.pass != pass => false,
            (Kernel::Softmax { .. }, Pass::Forward) => is_own || launch.kernel == "softmax_merge",
            (Kernel::Scan { .. }, _) => launch.kernel.starts_with("scan"),
            (Kernel::Muon { .. }, _) => launch.kernel.contains("muon"),
            (Kernel::Update { .. }, _) => true,
            _ => is_own,
        }
    }

    /// The ids that targets are drawn from.
    pub(super) fn targets(self, network: &Network) -> Range<usize> {
        let first = if matches!(self, Kernel::Softmax { cluster: Cluster::Tail, .. }) { SMALL } else { 0 };
        first..network.vocab_size
    }

    /// Also checks the sizes.
    pub fn network(self) -> Result<Network> {
        let rows = self.size().tokens();
        ensure_setting!((1..=MAX_BATCH_ROWS).contains(&rows), "measuring", "rows" = rows, "1 to {MAX_BATCH_ROWS}");
        let network = match self {
            Kernel::Conv { inputs, width, taps, gate, .. } => around_convolution(inputs, width, taps, gate),
            Kernel::Scan { width, .. } => around(SMALL, |tape, x| tape.scanned_conv(NAME, x, width, 1, Gate::Glu)),
            Kernel::Bottleneck { width, inner, taps, .. } => around_bottleneck(width, inner, taps),
            Kernel::Softmax { width, words, cluster, .. } => around_softmax(width, words, cluster),
            Kernel::Lstm { width, .. } => around(SMALL, |tape, x| tape.lstm(NAME, x, width)),
            Kernel::Muon { inputs, width } => around(inputs, |tape, x| tape.linear(NAME, x, width)),
            Kernel::Update { parameters } => with_parameters(parameters),
        }?;
        let count = network.parameter_count();
        ensure!(count <= MAX_PARAMETERS, "these sizes need {count} parameters, and the limit is {MAX_PARAMETERS}");
        Ok(network)
    }
}

/// The sizes, as their flags name them.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = json!(self);
        let sizes = fields.as_object().into_iter().flatten().filter(|(name, _)| *name != "kernel");
        let shown = sizes.map(|(name, value)| value.as_str().map_or_else(|| format!("{name} {value}"), str::to_owned));
        f.write_str(&shown.collect::<Vec<_>>().join(", "))
    }
}

fn around_convolution(inputs: usize, width: usize, taps: usize, gate: Gate) -> Result<Network> {
    let mut tape = Tape::new(SMALL)?;
    let x = if gate == Gate::Relu {
        // Its gradients can be checked only if its operands are exact.
        tape.set_weight_norm(false);
        tape.embed("embedding", inputs)?
    } else {
        // As in a model, the data gradient applies the derivative of the gate before it.
        let words = tape.embed("embedding", SMALL)?;
        tape.conv("input", words, inputs, 1, gate)?
    };
    let y = tape.conv(NAME, x, width, taps, gate)?;
    tape.set_weight_norm(false);
    tape.softmax("output", y)
}

/// One `layer`, between an embedding of this width and a small softmax.
fn around(inputs: usize, layer: impl FnOnce(&mut Tape, Tensor) -> Result<Tensor>) -> Result<Network> {
    let mut tape = Tape::new(SMALL)?;
    tape.set_weight_norm(false);
    let x = tape.embed("embedding", inputs)?;
    let y = layer(&mut tape, x)?;
    tape.softmax("output", y)
}

fn around_bottleneck(width: usize, inner: usize, taps: usize) -> Result<Network> {
    let mut tape = Tape::new(SMALL)?;
    let x = tape.embed("embedding", width)?;
    let narrowed = tape.conv(&format!("{NAME}.0"), x, inner, 1, Gate::Glu)?;
    let mixed = tape.conv(&format!("{NAME}.1"), narrowed, inner, taps, Gate::Glu)?;
    let widened = tape.conv(&format!("{NAME}.2"), mixed, width, 1, Gate::Glu)?;
    let y = tape.residual(widened, x, FRAC_1_SQRT_2)?;
    tape.softmax("output", y)
}

fn around_softmax(width: usize, words: usize, cluster: Cluster) -> Result<Network> {
    let is_tail = cluster == Cluster::Tail;
    let most_words = MAX_VOCAB_SIZE - SMALL;
    let widest_tail = MAX_WIDTH / 4;
    ensure_setting!((1..=most_words).contains(&words), "measuring", "words" = words, "1 to {most_words}");
    ensure_setting!(!is_tail || width <= widest_tail, "measuring", "width" = width, "at most {widest_tail} in a tail");
    let mut tape = Tape::new(if is_tail { SMALL + words } else { words })?;
    tape.set_weight_norm(false);
    let x = tape.embed("embedding", 8)?;
    // A first tail is a quarter as wide as the last layer.
    let x = tape.conv("input", x, if is_tail { 4 * width } else { width }, 2, Gate::Glu)?;
    if is_tail { tape.adaptive_softmax("output", x, &[SMALL]) } else { tape.softmax("output", x) }
}

/// As in the paper's models, about half of the parameters are in normalised convolutions and the rest belong to words.
/// Their table is tied, since the update leaves out the rows of any other that the batch did not look up.
fn with_parameters(parameters: usize) -> Result<Network> {
    const TAPS: usize = 4;
    const WIDEST: usize = 850;
    let is_in_range = (MIN_UPDATED_PARAMETERS..=MAX_PARAMETERS).contains(&parameters);
    ensure_setting!(
        is_in_range,
        "measuring",
        "parameters" = parameters,
        "{MIN_UPDATED_PARAMETERS} to {MAX_PARAMETERS}"
    );
    let width = (parameters / 2 / (2 * TAPS)).isqrt().min(WIDEST);
    let layers = parameters / 2 / (2 * TAPS * width * width);
    let record = |vocab_size| {
        let mut tape = Tape::new(vocab_size)?;
        let words = tape.embed("embedding", width)?;
        let mut x = words;
        for layer in 0..layers {
            x = tape.conv(&format!("layer.{layer}"), x, width, TAPS, Gate::Gtu)?;
        }
        tape.tied_softmax(words, x)
    };
    let missing = parameters - record(SMALL + 1)?.parameter_count();
    record(SMALL + 1 + missing / (width + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_updated_network_has_the_parameters_asked_for() {
        for parameters in [MIN_UPDATED_PARAMETERS, 100_000, 11_560_000, 229_000_000, MAX_PARAMETERS] {
            let count = Kernel::Update { parameters }.network().unwrap().parameter_count();
            assert!(count <= parameters && (parameters - count) * 400 < parameters, "{count} for {parameters}");
        }
    }
}
