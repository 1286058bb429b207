//! Records a model's operations, and derives from them the fused operations of its forward and backward passes.

mod backward;
mod compile;
mod fuse;
mod gate;
mod network;
mod output;
pub(crate) mod program;

use std::sync::atomic::{AtomicU64, Ordering};

pub use gate::Gate;
pub use network::Network;
pub(crate) use network::{LstmWeights, Op, Softmax, Tail, WeightsId};

use crate::error::{Result, ensure};
use crate::tensor::{Init, Tensor, Weights};

pub(crate) const MAX_WIDTH: usize = 16_384;
pub(crate) const MAX_TAPS: usize = 16;
pub(crate) const MAX_VOCAB_SIZE: usize = 1 << 24;
pub(crate) const MAX_TAILS: usize = 7;
const MAX_OPS: usize = 4096;

/// Records a model once, from token ids to the softmax. Operations that have parameters create them, under the given
/// name.
///
/// ```
/// use gcnn::{Gate, Tape};
///
/// let mut tape = Tape::new(1000)?;
/// let x = tape.embed("embedding", 64)?;
/// let dropped = tape.dropout(x)?;
/// let h = tape.conv("layer", dropped, 64, 4, Gate::Glu)?;
/// let y = tape.residual(h, x, 0.5f32.sqrt())?;
/// let network = tape.adaptive_softmax("output", y, &[100])?;
/// assert_eq!(network.context(), Some(4));
/// # Ok::<(), gcnn::Error>(())
/// ```
#[derive(Debug)]
pub struct Tape {
    /// It tells this tape's tensors from another's.
    id: u64,
    vocab_size: usize,
    weight_norm: bool,
    ops: Vec<Op>,
    /// The width of each operation's result.
    widths: Vec<usize>,
    weights: Vec<Weights>,
}

impl Tape {
    /// An empty tape for a model of `vocab_size` words.
    pub fn new(vocab_size: usize) -> Result<Tape> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        ensure!(
            (1..=MAX_VOCAB_SIZE).contains(&vocab_size),
            "a vocabulary holds 1 to {MAX_VOCAB_SIZE} words, not {vocab_size}"
        );
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Tape { id, vocab_size, weight_norm: true, ops: Vec::new(), widths: Vec::new(), weights: Vec::new() })
    }

    /// Whether the convolutions, linear maps and full softmax recorded from now on are weight-normalised. They are by
    /// default.
    pub fn set_weight_norm(&mut self, enabled: bool) {
        self.weight_norm = enabled;
    }

    /// Looks up each input token in a table of `width` channels.
    pub fn embed(&mut self, name: &str, width: usize) -> Result<Tensor> {
        check_width(name, width)?;
        let init = Init::Normal { variance: 0.01, after_dropout: false };
        let vectors = Weights::matrix(name, self.vocab_size, width, init);
        let table =
            self.add_weights(Weights { is_multiplied: false, is_table: true, has_sparse_gradient: true, ..vectors })?;
        self.record(Op::Embed { table }, width)
    }

    /// Drops channels while training, at the rate of the [`Step`](crate::Step).
    pub fn dropout(&mut self, x: Tensor) -> Result<Tensor> {
        let site = self.ops.iter().filter(|op| op.dropout_input().is_some()).count() as u32;
        self.record(Op::Dropout { input: self.own(x)?, site }, x.width)
    }

    /// A causal convolution with a bias over `taps` positions, then `gate`, which leaves `width` channels.
    pub fn conv(&mut self, name: &str, x: Tensor, width: usize, taps: usize, gate: Gate) -> Result<Tensor> {
        let weights = self.add_weights(self.conv_weights(name, x, width, taps, gate)?)?;
        self.record(Op::Conv { input: x.op, weights, gate }, width)
    }

    /// A convolution whose `gate` remembers. It has one more output, `f`, and the gate reads a running mean `m` in place
    /// of the value `a`:
    ///
    /// ```text
    /// [a, f, g] = conv(x)
    /// m[t] = m[t−1] + σ(f[t]) ⊗ (a[t] − m[t−1])
    /// y = m ⊗ σ(g)                                 for Gate::Glu
    /// ```
    pub fn scanned_conv(&mut self, name: &str, x: Tensor, width: usize, taps: usize, gate: Gate) -> Result<Tensor> {
        let plain = self.conv_weights(name, x, width, taps, gate)?;
        let weights = self.add_weights(Weights { parts: plain.parts + 1, feeds_scan: true, ..plain })?;
        let preactivations = self.record(Op::Conv { input: x.op, weights, gate: Gate::Linear }, width)?;
        self.record(Op::Scan { input: preactivations.op, weights, gate }, width)
    }

    /// A linear map with a bias, to `width` channels.
    pub fn linear(&mut self, name: &str, x: Tensor, width: usize) -> Result<Tensor> {
        check_width(name, width)?;
        let weights = self.add_weights(self.layer_weights(name, x, width, 1, Gate::Linear)?)?;
        self.record(Op::Conv { input: x.op, weights, gate: Gate::Linear }, width)
    }

    /// A linear map that starts at zero, so that a residual block which ends with it starts as the identity. It is never
    /// weight-normalised, since a row of zeros has no direction.
    pub fn linear_from_zero(&mut self, name: &str, x: Tensor, width: usize) -> Result<Tensor> {
        check_width(name, width)?;
        let input = self.own(x)?;
        let zeros = Weights::matrix(name, width, x.width, Init::Uniform { bound: 0.0 });
        let weights = self.add_weights(Weights { biased: true, ..zeros })?;
        self.record(Op::Conv { input, weights, gate: Gate::Linear }, width)
    }

    /// `(x + skip) · scale`.
    pub fn residual(&mut self, x: Tensor, skip: Tensor, scale: f32) -> Result<Tensor> {
        ensure!(x.width == skip.width, "residual: cannot add {} channels to {}", skip.width, x.width);
        ensure!(scale.is_finite(), "residual: the scale is {scale}");
        self.record(Op::Residual { input: self.own(x)?, skip: self.own(skip)?, scale }, x.width)
    }

    /// One LSTM layer of `width` units, with the function and the four tensors of `torch.nn.LSTM`.
    pub fn lstm(&mut self, name: &str, x: Tensor, width: usize) -> Result<Tensor> {
        check_width(name, width)?;
        let input = self.own(x)?;
        let init = Init::Uniform { bound: (width as f64).powf(-0.5) };
        let gates =
            |suffix, inputs| Weights { suffix, parts: 4, biased: true, ..Weights::matrix(name, width, inputs, init) };
        let weights = LstmWeights {
            input: self.add_weights(gates("_ih", x.width))?,
            recurrent: self.add_weights(gates("_hh", width))?,
        };
        self.record(Op::Lstm { input, weights }, width)
    }

    /// The operation that produces `x`, which must be of this tape.
    fn own(&self, x: Tensor) -> Result<usize> {
        ensure!(x.tape == self.id, "the tensor belongs to another tape");
        Ok(x.op)
    }

    fn record(&mut self, op: Op, width: usize) -> Result<Tensor> {
        ensure!(self.ops.len() < MAX_OPS, "a tape holds at most {MAX_OPS} operations");
        self.ops.push(op);
        self.widths.push(width);
        Ok(Tensor { tape: self.id, op: self.ops.len() - 1, width })
    }

    fn conv_weights(&self, name: &str, x: Tensor, width: usize, taps: usize, gate: Gate) -> Result<Weights> {
        check_width(name, width)?;
        ensure!((1..=MAX_TAPS).contains(&taps), "{name}: a convolution has 1 to {MAX_TAPS} taps, not {taps}");
        Ok(Weights { is_transposed: true, ..self.layer_weights(name, x, width, taps, gate)? })
    }

    fn layer_weights(&self, name: &str, x: Tensor, width: usize, taps: usize, gate: Gate) -> Result<Weights> {
        let after_dropout = self.ops[self.own(x)?].dropout_input().is_some();
        let init = Init::Normal { variance: gate.init_gain() / (taps * x.width) as f64, after_dropout };
        let plain = Weights::matrix(name, width, x.width, init);
        Ok(Weights { parts: gate.parts(), taps, normalized: self.weight_norm, biased: true, ..plain })
    }

    fn add_weights(&mut self, weights: Weights) -> Result<WeightsId> {
        // One operation's matrices share a name, and differ in their suffixes.
        let is_sibling =
            |other: &Weights| !other.suffix.is_empty() && !weights.suffix.is_empty() && other.suffix != weights.suffix;
        let taken = self.weights.iter().any(|other| other.name == weights.name && !is_sibling(other));
        ensure!(!taken, "two operations are named {:?}", weights.name);
        self.weights.push(weights);
        Ok(self.weights.len() - 1)
    }
}

fn check_width(name: &str, width: usize) -> Result<()> {
    ensure!((1..=MAX_WIDTH).contains(&width), "{name}: a width is 1 to {MAX_WIDTH} channels, not {width}");
    Ok(())
}
