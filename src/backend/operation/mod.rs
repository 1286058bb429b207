//! Single layers that run on a caller's own memory, for frameworks such as PyTorch.
//!
//! An [`Operation`] has the engine's kernels and plans, and no parameters: each [`Call`] brings them along, and they
//! are packed anew, so no copy is ever out of date. The forward and the backward pass are separate calls.

mod call;
mod wiring;

use std::sync::OnceLock;

pub(crate) use call::Port;
pub use call::{Borrowed, Call, Element};
pub(crate) use wiring::Wiring;

use super::{MAX_BATCH_ROWS, Precision, cpu, cuda};
use crate::error::{Result, ensure};
use crate::tape::{Gate, MAX_TAILS, MAX_VOCAB_SIZE, MAX_WIDTH, Network, Softmax, Tail, Tape, WeightsId};
use crate::tensor::{Field, Init, Weights};

/// One layer at one size. [`Call`] says which tensors each kind reads and writes.
#[derive(Debug)]
pub struct Operation {
    pub(crate) kind: Kind,
    /// Backends plan for networks. In this one, an embedding of one word stands for the caller's input.
    pub(crate) network: Network,
    pub(crate) placement: OnceLock<cuda::OperationPlacement>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Convolution(Gate),
    Scan(Gate),
    Softmax,
}

/// The head or a tail of a softmax.
#[derive(Clone, Copy, Debug)]
pub struct Cluster {
    /// Its words. The head's matrix also has a row for each tail, after these.
    pub words: usize,
    /// The width that a tail first maps its input to, if it does.
    pub projected: Option<usize>,
    /// Whether each row of its matrix has a bias.
    pub biased: bool,
}

/// The weights that follow those of the embedding.
pub(crate) const LAYER: WeightsId = 1;

impl Operation {
    /// [`Tape::conv`]. Its parameters are a matrix `[output][tap][input]`, and a bias if it is `biased`.
    pub fn convolution(inputs: usize, width: usize, taps: usize, gate: Gate, biased: bool) -> Result<Operation> {
        let mut tape = plain_tape()?;
        let x = tape.embed("the input", inputs)?;
        let y = tape.conv("the convolution", x, width, taps, gate)?;
        let mut network = tape.softmax("unused", y)?;
        network.weights[LAYER].biased = biased;
        Ok(Operation::new(Kind::Convolution(gate), network))
    }

    /// The scan and the gate of [`Tape::scanned_conv`]. Its input is `[a, f]` or `[a, f, g]`, each of `width` channels.
    pub fn scan(width: usize, gate: Gate) -> Result<Operation> {
        let mut tape = plain_tape()?;
        let x = tape.embed("unused input", 1)?;
        let y = tape.scanned_conv("the scan", x, width, 1, gate)?;
        Ok(Operation::new(Kind::Scan(gate), tape.softmax("unused", y)?))
    }

    /// A softmax over the words of a head and any tails. Each cluster's parameters are its projection, its matrix and
    /// its bias, as far as it has them.
    pub fn softmax(inputs: usize, head: Cluster, tails: &[Cluster]) -> Result<Operation> {
        ensure!(tails.len() <= MAX_TAILS, "an adaptive softmax has at most {MAX_TAILS} tails, not {}", tails.len());
        ensure!(head.projected.is_none(), "the head of a softmax has no projection");
        let mut tape = plain_tape()?;
        let x = tape.embed("the input", inputs)?;
        let mut network = tape.softmax("head", x)?;
        network.weights.truncate(LAYER);
        let mut add = |outputs: usize, inputs: usize, biased: bool| {
            let plain = Weights::matrix("softmax", outputs, inputs, Init::Uniform { bound: 0.0 });
            network.weights.push(Weights { biased, is_table: true, ..plain });
            network.weights.len() - 1
        };
        let mut vocab_size = 0;
        for cluster in [&head].into_iter().chain(tails) {
            ensure!(cluster.words > 0, "each part of a softmax needs at least one word");
            vocab_size = cluster.words.saturating_add(vocab_size);
            ensure!(vocab_size <= MAX_VOCAB_SIZE, "a softmax has at most {MAX_VOCAB_SIZE} words");
            let width = cluster.projected.unwrap_or(inputs);
            ensure!((1..=MAX_WIDTH).contains(&width), "a tail is 1 to {MAX_WIDTH} channels wide, not {width}");
        }
        let head_id = add(head.words + tails.len(), inputs, head.biased);
        let mut softmax = Softmax { input: 0, head: head_id, head_words: head.words, tails: Vec::new() };
        for tail in tails {
            let first = softmax.tails.last().map_or(head.words, |before| before.ids.end);
            let projection = tail.projected.map(|width| add(width, inputs, false));
            let words = add(tail.words, tail.projected.unwrap_or(inputs), tail.biased);
            softmax.tails.push(Tail { ids: first..first + tail.words, projection, words });
        }
        Ok(Operation::new(Kind::Softmax, Network { softmax, vocab_size, ..network }))
    }

    fn new(kind: Kind, network: Network) -> Operation {
        Operation { kind, network, placement: OnceLock::new() }
    }

    /// Computes `call` on the CPU, where every tensor is in f32.
    ///
    /// # Safety
    /// Each of its addresses is of a tensor as [`Call`] describes it. Nothing else uses those that are written.
    pub unsafe fn run_on_cpu(&self, call: &Call, threads: usize, precision: Precision) -> Result<()> {
        self.check(call)?;
        precision.check_learns()?;
        let mut tensors =
            call.ports().into_iter().flatten().chain(call.parameters.iter().chain(&call.gradients).copied());
        ensure!(tensors.all(|tensor| tensor.element == Element::F32), "on the CPU, an operation's tensors are in f32");
        // SAFETY: the caller's promise.
        unsafe { cpu::run_operation(self, call, threads, precision) }
    }

    /// The memory that [`Operation::enqueue`] needs for `call` on the GPU of this index.
    pub fn workspace_bytes(&self, call: &Call, device: usize) -> Result<usize> {
        self.check(call)?;
        cuda::Guest::with(device, |guest| Ok(guest.workspace_bytes(self, call)))
    }

    /// Puts `call` on a `CUstream` of that GPU. It waits for nothing on the stream, which may be capturing a graph.
    ///
    /// # Safety
    /// As for [`Operation::run_on_cpu`], until the stream has done the work. The `workspace` is as large as
    /// [`Operation::workspace_bytes`] says, and aligned to 256 bytes.
    pub unsafe fn enqueue(&self, call: &Call, device: usize, stream: u64, workspace: u64) -> Result<()> {
        self.check(call)?;
        // SAFETY: the caller's promise.
        cuda::Guest::with(device, |guest| unsafe { guest.enqueue(self, call, stream, workspace) })
    }

    /// What each of a call's parameters is.
    pub(crate) fn parameters(&self) -> impl Iterator<Item = (WeightsId, Field)> {
        let ids = match self.kind {
            Kind::Convolution(_) => LAYER..LAYER + 1,
            Kind::Scan(_) => 0..0,
            Kind::Softmax => LAYER..self.network.weights.len(),
        };
        ids.flat_map(|id| self.network.weights[id].fields().map(move |field| (id, field)))
    }

    fn check(&self, call: &Call) -> Result<()> {
        let Call { tokens, sequences, .. } = *call;
        ensure!((1..=MAX_BATCH_ROWS).contains(&tokens), "a call takes 1 to {MAX_BATCH_ROWS} tokens, not {tokens}");
        ensure!((1..=MAX_BATCH_ROWS).contains(&sequences), "a call takes 1 to {MAX_BATCH_ROWS} sequences");
        ensure!(
            call.starts.is_some() || tokens % sequences == 0,
            "{tokens} tokens are not {sequences} equal sequences"
        );
        ensure!(call.targets.is_some() == (self.kind == Kind::Softmax), "a softmax has targets, and nothing else does");
        let count = self.parameters().count();
        let gradients = if call.learns() { count } else { 0 };
        let has_all = call.parameters.len() == count && call.gradients.len() == gradients;
        ensure!(has_all, "this call needs {count} parameters and {gradients} of their gradients");
        let Wiring { imports, exports, .. } = Wiring::new(self, call);
        for (port, _) in imports.into_iter().chain(exports) {
            ensure!(call.port(port).is_some(), "this call lacks its {port:?}");
        }
        Ok(())
    }
}

fn plain_tape() -> Result<Tape> {
    let mut tape = Tape::new(1)?;
    tape.set_weight_norm(false);
    Ok(tape)
}
