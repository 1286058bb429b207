//! Small networks that between them launch every kernel.

use std::f32::consts::FRAC_1_SQRT_2;

use crate::backend::profile::fuses_blocks;
use crate::backend::{Engine, Optimizer, Options};
use crate::bench::agreement::{Outcome, lively_engine, unrounded};
use crate::data::Batch;
use crate::error::Result;
use crate::random::Rng;
use crate::tape::{Gate, Network, Tape};
use crate::tensor::Tensor;

const VOCAB_SIZE: usize = 400;
const HEAD_WORDS: usize = 130;
const DROPOUT: f32 = 0.2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Probe {
    /// Embedding, gates, residuals, dropout and a full softmax, in all passes.
    Convolution,
    /// A reduction that is split between blocks.
    FewTokens,
    Tail {
        width: usize,
    },
    /// A scan of several chunks, under a tied softmax with a tail.
    Scan,
    Lstm,
    Update(Optimizer),
    States,
    FusedBlock {
        inner: usize,
        /// A few tokens and many have a kernel each.
        tokens: usize,
    },
}

impl Probe {
    /// Those that differ from one tile variant to the next.
    pub const TILED: [Probe; 5] =
        [Probe::Convolution, Probe::FewTokens, Probe::Tail { width: 130 }, Probe::Lstm, Probe::Update(Optimizer::Muon)];
    pub const UNTILED: [Probe; 11] = [
        Probe::Scan,
        Probe::Tail { width: 30 },
        Probe::Tail { width: 64 },
        Probe::Tail { width: 128 },
        Probe::Update(Optimizer::Nesterov),
        Probe::Update(Optimizer::AdamW),
        Probe::States,
        Probe::FusedBlock { inner: 128, tokens: 20 },
        Probe::FusedBlock { inner: 256, tokens: 20 },
        Probe::FusedBlock { inner: 128, tokens: 2500 },
        Probe::FusedBlock { inner: 256, tokens: 1200 },
    ];

    pub fn name(self) -> String {
        match self {
            Probe::Convolution => "convolution".into(),
            Probe::FewTokens => "few tokens".into(),
            Probe::Tail { width } => format!("tail of width {width}"),
            Probe::Scan => "scan".into(),
            Probe::Lstm => "lstm".into(),
            Probe::Update(optimizer) => format!("{optimizer} update"),
            Probe::States => "carried states".into(),
            Probe::FusedBlock { inner, tokens } => format!("fused block {tokens} × {inner}"),
        }
    }

    pub fn engine(self, options: &Options) -> Result<Engine> {
        lively_engine(
            self.network()?,
            &Options { fuse_blocks: Some(true), branches: Some(true), ..options.clone() },
            unrounded,
        )
    }

    /// Whether the engine's device has the kernel that this is a probe for.
    pub fn applies(self, engine: &mut Engine) -> Result<bool> {
        Ok(!matches!(self, Probe::FusedBlock { .. }) || fuses_blocks(&engine.launches(&self.batch(), None)?))
    }

    pub fn run(self, engine: &mut Engine) -> Result<Outcome> {
        let batch = self.batch();
        match self {
            // The second batch leaves out most words, whose rows must catch up.
            Probe::Update(optimizer) => Outcome::updates(engine, [&batch, &self::batch(&[2])], optimizer),
            Probe::States => continued(engine),
            Probe::FusedBlock { .. } => Outcome::scores(engine, &batch),
            Probe::Convolution | Probe::FewTokens | Probe::Tail { .. } | Probe::Scan | Probe::Lstm => {
                Ok(Outcome { logprobs: engine.score(&batch)?, ..Outcome::gradients(engine, &batch, DROPOUT)? })
            }
        }
    }

    fn batch(self) -> Batch {
        match self {
            Probe::FewTokens => batch(&[19]),
            Probe::Scan => batch(&[1, 400, 20]),
            Probe::Lstm => batch(&[5, 1, 6, 3, 6, 2]),
            Probe::FusedBlock { tokens, .. } => batch(&[tokens - 8, 1, 7]),
            Probe::Convolution | Probe::Tail { .. } | Probe::Update(_) | Probe::States => batch(&[131, 1, 20]),
        }
    }

    fn network(self) -> Result<Network> {
        let mut tape = Tape::new(VOCAB_SIZE)?;
        let words = tape.embed("embedding", 40)?;
        let x = match self {
            Probe::Convolution => {
                let x = block(&mut tape, "first", words, &[(140, 3), (40, 2)], Gate::Glu)?;
                let x = block(&mut tape, "second", x, &[(40, 1)], Gate::Tanh)?;
                // Neither a convolution's nor another step's epilogue can take this sum on.
                let x = tape.residual(words, x, FRAC_1_SQRT_2)?;
                return tape.softmax("output", x);
            }
            Probe::Update(_) => {
                let x = block(&mut tape, "block", words, &[(40, 2)], Gate::Glu)?;
                return tape.softmax("output", x);
            }
            Probe::FewTokens => block(&mut tape, "block", words, &[(200, 1), (40, 10)], Gate::Gtu)?,
            Probe::Tail { width } => tape.conv("layer", words, 4 * width, 1, Gate::Bilinear)?,
            Probe::Scan => {
                let x = tape.scanned_conv("scan", words, 70, 2, Gate::Glu)?;
                let x = tape.linear("map", x, words.width())?;
                return tape.tied_adaptive_softmax(words, x, &[HEAD_WORDS]);
            }
            Probe::Lstm => tape.lstm("lstm", words, 70)?,
            Probe::States => {
                let x = block(&mut tape, "block", words, &[(40, 4)], Gate::Glu)?;
                let x = tape.scanned_conv("scan", x, 40, 2, Gate::Glu)?;
                tape.lstm("lstm", x, 36)?
            }
            Probe::FusedBlock { inner, .. } => {
                block(&mut tape, "block", words, &[(inner, 1), (inner, 3), (40, 1)], Gate::Glu)?
            }
        };
        tape.adaptive_softmax("output", x, &[HEAD_WORDS])
    }
}

/// Convolutions of `(width, taps)` inside a residual.
fn block(tape: &mut Tape, name: &str, input: Tensor, layers: &[(usize, usize)], gate: Gate) -> Result<Tensor> {
    let mut x = input;
    for (index, &(width, taps)) in layers.iter().enumerate() {
        x = tape.dropout(x)?;
        x = tape.conv(&format!("{name}.{index}"), x, width, taps, gate)?;
    }
    tape.residual(x, input, FRAC_1_SQRT_2)
}

fn batch(lengths: &[usize]) -> Batch {
    let mut batch = Batch::new();
    let mut rng = Rng::new(1);
    for &length in lengths {
        let tokens: Vec<u32> = (0..=length).map(|_| rng.below(VOCAB_SIZE as u64) as u32).collect();
        batch.push_at(batch.rows() as u64, &tokens[..length], &tokens[1..]);
    }
    batch
}

/// Three sequences in pieces, one of them of single tokens, and then the distribution of their next words.
fn continued(engine: &mut Engine) -> Result<Outcome> {
    let mut states = vec![None; 3];
    let mut logprobs = Vec::new();
    for lengths in [[5, 1, 2], [1, 1, 1], [2, 6, 1]] {
        engine.score_from(&batch(&lengths), &mut states, &mut logprobs)?;
    }
    let states: Vec<_> = states.into_iter().flatten().collect();
    for cluster in [None, Some(0)] {
        logprobs.extend(engine.cluster_logprobs(&states, cluster)?);
    }
    Ok(Outcome { logprobs, tensors: Vec::new() })
}
