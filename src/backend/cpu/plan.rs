//! Runs a program on one batch, and lends each buffer its memory for as long as it is live.

use std::collections::HashMap;
use std::sync::Arc;

use super::lstm::Recurrence;
use super::pass::{Context, Execution};
use crate::backend::{Carried, Learn};
use crate::data::Batch;
use crate::error::Result;
use crate::tape::program::{Buffer, FusedOp, Goal, Program};
use crate::tape::{Network, WeightsId};

/// A program, and when each of its buffers is live.
pub(super) struct Plan {
    program: Program,
    /// For each fused operation, the buffers that it writes.
    births: Vec<Vec<Buffer>>,
    /// For each fused operation, the buffers that nothing reads after it.
    deaths: Vec<Vec<Buffer>>,
}

impl Plan {
    pub fn new(network: &Network, goal: Goal) -> Plan {
        let program = Program::new(network, goal);
        let births = program.fused_ops.iter().map(FusedOp::writes).collect();
        let mut deaths = vec![Vec::new(); program.fused_ops.len()];
        for (buffer, last_use) in program.last_uses().into_iter().enumerate() {
            deaths[last_use].push(buffer);
        }
        Plan { program, births, deaths }
    }

    /// Returns the log-probability of each target, and replaces `states` only if all went well.
    pub fn run(
        &self,
        context: Context,
        batch: &Batch,
        states: &mut [Option<Carried>],
        learn: Option<&Learn>,
    ) -> Result<Vec<f32>> {
        let mut run = Execution::new(context, &self.program, batch, states, learn)?;
        let logprobs = self.execute(&mut run)?;
        let new_states = run.into_new_states();
        for (state, memory) in states.iter_mut().zip(new_states) {
            *state = Some(Arc::new(memory));
        }
        Ok(logprobs)
    }

    fn execute<'a>(&self, run: &mut Execution<'a>) -> Result<Vec<f32>> {
        let mut logprobs = Vec::new();
        let mut recurrences: HashMap<WeightsId, Recurrence<'a>> = HashMap::new();
        for (index, fused) in self.program.fused_ops.iter().enumerate() {
            for &buffer in &self.births[index] {
                run.allocate(buffer)?;
            }
            match *fused {
                FusedOp::Embed { table, emit } => run.embed(table, &emit),
                FusedOp::Conv { input, weights, gate, preactivations, emit } => {
                    run.conv(input, weights, gate, preactivations, &emit)?;
                }
                FusedOp::Lstm { input, weights, emit } => {
                    let recurrence = run.lstm(input, weights, &emit)?;
                    if run.learn.is_some() {
                        recurrences.insert(weights.recurrent, recurrence);
                    }
                }
                FusedOp::Pointwise { input, emit } => run.pointwise(input, &emit),
                FusedOp::Softmax { input, backprop } => logprobs = run.softmax(input, backprop.as_ref())?,
                FusedOp::ConvBackward { gradient, input, weights, backprop } => {
                    run.conv_backward(gradient, input, weights, &backprop)?;
                }
                FusedOp::LstmBackward { gradient, input, weights, backprop } => {
                    let recurrence = recurrences.remove(&weights.recurrent).expect("the forward pass has run");
                    run.lstm_backward(&recurrence, gradient, input, weights, &backprop)?;
                }
                FusedOp::PointwiseBackward { gradient, backprop } => {
                    run.pointwise_backward(run.buffer(gradient), run.width(gradient), &backprop);
                }
                FusedOp::EmbedBackward { gradient, table } => run.embed_backward(gradient, table),
            }
            for &buffer in &self.deaths[index] {
                run.release(buffer);
            }
        }
        Ok(logprobs)
    }
}

/// The program that a pass needs.
pub(super) fn goal_of(learn: Option<&Learn>) -> Goal {
    match learn {
        Some(learn) => Goal::Learn { dropout: learn.dropout.is_on() },
        None => Goal::Score,
    }
}
