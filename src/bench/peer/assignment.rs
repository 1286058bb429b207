//! Work as a peer gets it: the tape, the weights, and the results that it must reproduce. `work.py` reads it.

use serde_json::{Value, json};

use crate::backend::optimizer::{ADAMW_EPSILON, NEWTON_SCHULZ, NEWTON_SCHULZ_ITERATIONS};
use crate::backend::{Engine, Step};
use crate::bench::agreement::tolerance_of;
use crate::bench::job::Workload;
use crate::bench::{Size, Tokens};
use crate::data::Batch;
use crate::error::{Result, ensure};
use crate::tape::{Network, Op};
use crate::tensor::Weights;

/// Scoring is checked on a whole batch, and all else on this one. It is long enough for a scan of several chunks.
const SMALL_CHECK: Size = Size { batch: 2, length: 40 };

/// One piece of work, for any number of peers.
pub struct Assignment {
    pub(super) case: Value,
    pub(super) work: Value,
    pub(super) size: Size,
    pub(super) vocab_size: usize,
    /// Each field of each of the network's weights, in row order.
    pub(super) weights: Vec<Vec<f32>>,
    pub(super) check: Value,
    /// The log-probabilities of `check` or, for each of two steps on it, the loss and the log of the gradient's norm.
    expected: Vec<f64>,
}

impl Assignment {
    /// `engine` must not have taken a step. If only a `kernel` is timed, the whole network is still checked.
    pub(in crate::bench) fn new(
        engine: &mut Engine,
        workload: Workload,
        size: Size,
        kernel: Option<Value>,
        case: Value,
    ) -> Result<Assignment> {
        let network = engine.shared_network();
        let weights = engine.values_in_row_order()?;
        let checked = match workload {
            Workload::Scoring if kernel.is_none() => size,
            Workload::Generating => Size { batch: 1, ..SMALL_CHECK },
            Workload::Scoring | Workload::Training(_) => SMALL_CHECK,
        };
        let batch = Tokens::new(network.vocab_size).batch(checked);
        let mut expected = Vec::new();
        if let Workload::Training(step) = workload {
            for _ in 0..2 {
                let report = engine.step(&batch, &Step { dropout: 0.0, ..step })?;
                expected.extend([report.loss, report.grad_norm.ln()]);
            }
        } else {
            expected.extend(engine.score(&batch)?.into_iter().map(f64::from));
        }
        let work = describe(&network, workload, size, kernel);
        let check = as_rows(&batch, checked);
        Ok(Assignment { case, work, size, vocab_size: network.vocab_size, weights, check, expected })
    }

    /// The root mean square of the differences from our results. It is refused unless the `precisions` explain it.
    pub(super) fn error(&self, results: &[f64], precisions: [&str; 2]) -> Result<f64> {
        let count = self.expected.len();
        ensure!(results.len() == count, "it gave {} results, and gcnn {count}", results.len());
        let squares = results.iter().zip(&self.expected).map(|(theirs, ours)| (theirs - ours).powi(2));
        let error = (squares.sum::<f64>() / count as f64).sqrt();
        let limit = precisions.into_iter().map(tolerance_of).fold(0.0, f64::max);
        let agrees = error <= limit;
        ensure!(agrees, "its results differ from gcnn's by {error:.2e}, where rounding explains {limit}");
        Ok(error)
    }
}

pub(super) fn as_rows(batch: &Batch, size: Size) -> Value {
    let [inputs, targets] = [&batch.inputs, &batch.targets].map(|ids| ids.chunks(size.length).collect::<Vec<_>>());
    json!({"inputs": inputs, "targets": targets})
}

fn describe(network: &Network, workload: Workload, size: Size, kernel: Option<Value>) -> Value {
    let ops = network.ops.iter().map(|op| match *op {
        Op::Embed { table } => json!({"kind": "embed", "weights": [table]}),
        Op::Dropout { input, .. } => json!({"kind": "dropout", "input": input}),
        Op::Conv { input, weights, gate } => {
            json!({"kind": "conv", "input": input, "weights": [weights], "gate": gate})
        }
        Op::Scan { input, weights, gate } => {
            json!({"kind": "scan", "input": input, "weights": [weights], "gate": gate})
        }
        Op::Residual { input, skip, scale } => {
            json!({"kind": "residual", "input": input, "skip": skip, "scale": scale})
        }
        Op::Lstm { input, .. } => json!({"kind": "lstm", "input": input, "weights": op.products()}),
    });
    let matrices = network.weights.iter().map(|weights| {
        let Weights { parts, width, taps, inputs, normalized, biased, is_multiplied, is_table, .. } = weights;
        json!({
            "parts": parts, "width": width, "taps": taps, "inputs": inputs, "normalized": normalized, "biased": biased,
            "is_multiplied": is_multiplied, "is_table": is_table,
        })
    });
    let softmax = &network.softmax;
    let tails = softmax.tails.iter().map(|tail| {
        json!({"start": tail.ids.start, "end": tail.ids.end, "projection": tail.projection, "words": tail.words})
    });
    let step = workload.step().map(|step| {
        let Step { optimizer, lr, momentum, betas, table_lr_scale, clip, weight_decay, dropout, seed: _ } = step;
        json!({
            "optimizer": optimizer, "lr": lr, "momentum": momentum, "betas": betas, "table_lr_scale": table_lr_scale,
            "clip": clip, "weight_decay": weight_decay, "dropout": dropout,
            "epsilon": ADAMW_EPSILON, "newton_schulz": NEWTON_SCHULZ, "iterations": NEWTON_SCHULZ_ITERATIONS,
        })
    });
    json!({
        "ops": Value::from_iter(ops), "matrices": Value::from_iter(matrices), "tails": Value::from_iter(tails),
        "head": softmax.head, "head_words": softmax.head_words, "vocab_size": network.vocab_size,
        "size": [size.batch, size.length], "generates": workload == Workload::Generating, "step": step, "kernel": kernel,
    })
}
