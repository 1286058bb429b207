//! Records a model's operations, and derives from them the fused operations of its forward and backward passes.

mod backward;
mod compile;
mod fuse;
mod gate;
mod network;
pub(crate) mod program;

use std::sync::atomic::{AtomicU64, Ordering};

pub use gate::Gate;
pub use network::Network;
use network::Tail;
pub(crate) use network::{LstmWeights, Op, Softmax, WeightsId};

use crate::error::{Error, Result, ensure};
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
        check_width(name, width)?;
        ensure!((1..=MAX_TAPS).contains(&taps), "{name}: a convolution has 1 to {MAX_TAPS} taps, not {taps}");
        let weights = self.layer_weights(name, x, width, taps, gate)?;
        let weights = self.add_weights(Weights { is_transposed: true, ..weights })?;
        self.record(Op::Conv { input: x.op, weights, gate }, width)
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

    /// Ends the tape with a linear map to the whole vocabulary and a softmax.
    pub fn softmax(mut self, name: &str, x: Tensor) -> Result<Network> {
        let vectors = self.layer_weights(name, x, self.vocab_size, 1, Gate::Linear)?;
        let head = self.add_weights(Weights { is_table: true, ..vectors })?;
        let softmax = Softmax { input: x.op, head, head_words: self.vocab_size, tails: Vec::new() };
        self.finish(softmax)
    }

    /// Ends the tape with a softmax over the whole vocabulary whose word vectors are the table that `embedded` was
    /// looked up in. The table gains a bias for each word, under its own name.
    ///
    /// ```
    /// let mut tape = gcnn::Tape::new(1000)?;
    /// let x = tape.embed("words", 64)?;
    /// let h = tape.lstm("layer", x, 64)?;
    /// let parameters = tape.tied_softmax(x, h)?.parameters();
    /// assert_eq!(parameters[..2], [("words.weight".into(), vec![1000, 64]), ("words.bias".into(), vec![1000])]);
    /// # Ok::<(), gcnn::Error>(())
    /// ```
    pub fn tied_softmax(mut self, embedded: Tensor, x: Tensor) -> Result<Network> {
        let input = self.own(x)?;
        let Op::Embed { table } = self.ops[self.own(embedded)?] else {
            return Err(Error::Invalid("a softmax can only be tied to the result of `embed`".into()));
        };
        let Weights { name, inputs, biased, is_multiplied, has_sparse_gradient, .. } = &mut self.weights[table];
        ensure!(x.width == *inputs, "{name}: a softmax tied to it reads {inputs} channels, not {}", x.width);
        *biased = true;
        *is_multiplied = true;
        *has_sparse_gradient = false;
        let softmax = Softmax { input, head: table, head_words: self.vocab_size, tails: Vec::new() };
        self.finish(softmax)
    }

    /// Ends the tape with an adaptive softmax. The head holds the words below `cutoffs[0]`; each tail holds those up to
    /// the next cutoff, and is a quarter as wide as the one before.
    pub fn adaptive_softmax(mut self, name: &str, x: Tensor, cutoffs: &[usize]) -> Result<Network> {
        let input = self.own(x)?;
        check_cutoffs(cutoffs, self.vocab_size, x.width)?;
        let xavier = |name: String, outputs: usize, inputs: usize| {
            let bound = (6.0 / (outputs + inputs) as f64).sqrt();
            Weights::matrix(&name, outputs, inputs, Init::Uniform { bound })
        };
        let table = |name, words, inputs| Weights { is_table: true, ..xavier(name, words, inputs) };
        let head = self.add_weights(table(format!("{name}.head"), cutoffs[0] + cutoffs.len(), x.width))?;
        let mut tails = Vec::new();
        for (index, &first) in cutoffs.iter().enumerate() {
            let end = cutoffs.get(index + 1).copied().unwrap_or(self.vocab_size);
            let ids = first..end;
            let width = tail_width(x.width, index);
            let projection = self.add_weights(xavier(format!("{name}.tail.{index}.0"), width, x.width))?;
            let words = self.add_weights(table(format!("{name}.tail.{index}.2"), ids.len(), width))?;
            tails.push(Tail { ids, projection, words });
        }
        self.finish(Softmax { input, head, head_words: cutoffs[0], tails })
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

    fn finish(self, softmax: Softmax) -> Result<Network> {
        let mut used = vec![false; self.ops.len()];
        for op in self.ops.iter().flat_map(Op::inputs).chain([softmax.input]) {
            used[op] = true;
        }
        if let Some(unused) = used.iter().position(|&used| !used) {
            return Err(Error::Invalid(format!("the result of the tape's operation {} is never used", unused + 1)));
        }
        Ok(Network { ops: self.ops, widths: self.widths, weights: self.weights, softmax, vocab_size: self.vocab_size })
    }
}

fn tail_width(width: usize, tail: usize) -> usize {
    width >> (2 * (tail + 1))
}

fn check_width(name: &str, width: usize) -> Result<()> {
    ensure!((1..=MAX_WIDTH).contains(&width), "{name}: a width is 1 to {MAX_WIDTH} channels, not {width}");
    Ok(())
}

fn check_cutoffs(cutoffs: &[usize], vocab_size: usize, width: usize) -> Result<()> {
    let count = cutoffs.len();
    ensure!((1..=MAX_TAILS).contains(&count), "an adaptive softmax has 1 to {MAX_TAILS} cutoffs, not {count}");
    ensure!(
        cutoffs[0] > 0 && cutoffs.is_sorted_by(|a, b| a < b),
        "the cutoffs {cutoffs:?} are out of order: each must be above 0 and above the one before"
    );
    let last = cutoffs[count - 1];
    ensure!(last < vocab_size, "the cutoff {last} is past the vocabulary: it must be below its {vocab_size} words");
    ensure!(
        tail_width(width, count - 1) > 0,
        "{count} cutoffs need a last layer of at least {} channels, not {width}: each tail is a quarter as wide",
        1 << (2 * count)
    );
    Ok(())
}
