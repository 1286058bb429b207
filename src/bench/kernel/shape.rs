//! A kernel at one size, and the smallest network that launches it.

use std::f32::consts::FRAC_1_SQRT_2;
use std::fmt;
use std::ops::Range;

use serde::Serialize;

use crate::backend::MAX_BATCH_ROWS;
use crate::backend::profile::{KernelTime, Pass};
use crate::error::{Result, ensure, ensure_setting};
use crate::tape::{Gate, MAX_VOCAB_SIZE, MAX_WIDTH, Network, Tape};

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

/// The work that true widths need, in one pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    /// Of matrix products.
    Flops(u64),
    /// Read and written.
    Bytes(u64),
}

impl Kernel {
    /// The kernel's name, without its sizes.
    pub fn name(self) -> &'static str {
        match self {
            Kernel::Conv { .. } => "conv",
            Kernel::Scan { .. } => "scan",
            Kernel::Bottleneck { .. } => "bottleneck",
            Kernel::Softmax { .. } => "softmax",
            Kernel::Update { .. } => "update",
        }
    }

    pub(super) fn rows(self) -> usize {
        match self {
            Kernel::Conv { rows, .. }
            | Kernel::Scan { rows, .. }
            | Kernel::Bottleneck { rows, .. }
            | Kernel::Softmax { rows, .. } => rows,
            Kernel::Update { .. } => SMALL,
        }
    }

    /// Only for sizes that [`Kernel::network`] accepts. A scan has none, since its bytes depend on the number format.
    pub fn amount(self) -> Option<Amount> {
        let weights = match self {
            Kernel::Conv { inputs, width, taps, gate, .. } => taps * inputs * gate.parts() * width,
            Kernel::Bottleneck { width, inner, taps, .. } => 2 * inner * (2 * width + taps * inner),
            Kernel::Softmax { width, words, .. } => width * words,
            Kernel::Scan { .. } => return None,
            Kernel::Update { parameters } => {
                return Some(Amount::Bytes((parameters * UPDATE_BYTES_PER_PARAMETER) as u64));
            }
        };
        Some(Amount::Flops(2 * (self.rows() * weights) as u64))
    }

    /// Whether `launch` is part of what is measured.
    pub(super) fn includes(self, pass: Pass, launch: &KernelTime) -> bool {
        if let Kernel::Scan { .. } = self {
            return launch.pass == pass && launch.kernel.starts_with("scan");
        }
        let Kernel::Softmax { cluster, .. } = self else {
            return launch.pass == pass && (pass == Pass::Update || launch.layer.starts_with("the kernel"));
        };
        let is_own = launch.layer == if cluster == Cluster::Head { "output" } else { "output.tail.0.2" };
        // A tail without logits does the data gradient's product in its forward launch, which then has twice the work.
        let does_both = launch.pass == Pass::Forward && Some(Amount::Flops(launch.work.flops / 2)) == self.amount();
        match pass {
            Pass::Forward => launch.pass == pass && (is_own || launch.kernel == "softmax_merge"),
            Pass::Dgrad => is_own && (launch.pass == pass || does_both),
            Pass::Wgrad | Pass::Update => is_own && launch.pass == pass,
        }
    }

    /// The ids that targets are drawn from.
    pub(super) fn targets(self, network: &Network) -> Range<usize> {
        let first = if matches!(self, Kernel::Softmax { cluster: Cluster::Tail, .. }) { SMALL } else { 0 };
        first..network.vocab_size
    }

    /// Also checks the sizes.
    pub fn network(self) -> Result<Network> {
        let rows = self.rows();
        ensure_setting!((1..=MAX_BATCH_ROWS).contains(&rows), "measuring", "rows" = rows, "1 to {MAX_BATCH_ROWS}");
        let network = match self {
            Kernel::Conv { inputs, width, taps, gate, .. } => around_convolution(inputs, width, taps, gate),
            Kernel::Scan { width, .. } => around_scan(width),
            Kernel::Bottleneck { width, inner, taps, .. } => around_bottleneck(width, inner, taps),
            Kernel::Softmax { width, words, cluster, .. } => around_softmax(width, words, cluster),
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
        let lowercase = |value: &dyn fmt::Debug| format!("{value:?}").to_lowercase();
        match self {
            Kernel::Conv { rows, inputs, width, taps, gate } => {
                write!(f, "rows {rows}, inputs {inputs}, width {width}, taps {taps}, {}", lowercase(gate))
            }
            Kernel::Scan { rows, width } => write!(f, "rows {rows}, width {width}"),
            Kernel::Bottleneck { rows, width, inner, taps } => {
                write!(f, "rows {rows}, width {width}, inner {inner}, taps {taps}")
            }
            Kernel::Softmax { rows, width, words, cluster } => {
                write!(f, "rows {rows}, width {width}, words {words}, {}", lowercase(cluster))
            }
            Kernel::Update { parameters } => write!(f, "parameters {parameters}"),
        }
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
    let y = tape.conv("the kernel", x, width, taps, gate)?;
    tape.set_weight_norm(false);
    tape.softmax("output", y)
}

fn around_scan(width: usize) -> Result<Network> {
    let mut tape = Tape::new(SMALL)?;
    tape.set_weight_norm(false);
    let x = tape.embed("embedding", SMALL)?;
    let y = tape.scanned_conv("the kernel", x, width, 1, Gate::Glu)?;
    tape.softmax("output", y)
}

fn around_bottleneck(width: usize, inner: usize, taps: usize) -> Result<Network> {
    let mut tape = Tape::new(SMALL)?;
    let x = tape.embed("embedding", width)?;
    let narrowed = tape.conv("the kernel.0", x, inner, 1, Gate::Glu)?;
    let mixed = tape.conv("the kernel.1", narrowed, inner, taps, Gate::Glu)?;
    let widened = tape.conv("the kernel.2", mixed, width, 1, Gate::Glu)?;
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
