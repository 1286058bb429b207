//! Runs a program on one batch, and lends each buffer its memory for as long as it is live.

use std::collections::HashMap;
use std::sync::Arc;

use super::lstm::Recurrence;
use super::memory::Matrix;
use super::pass::{Context, Execution};
use crate::backend::{Carried, Learn};
use crate::data::Batch;
use crate::error::Result;
use crate::tape::WeightsId;
use crate::tape::program::{Backward, Buffer, Core, Forward, FusedOp, Goal, Program};

/// A program, and when each of its buffers is live.
pub(super) struct Plan {
    pub program: Program,
    /// For each fused operation, the buffers that it writes.
    births: Vec<Vec<Buffer>>,
    /// For each fused operation, the buffers that nothing reads after it.
    deaths: Vec<Vec<Buffer>>,
}

impl Plan {
    pub fn new(program: Program) -> Plan {
        let births = program.fused_ops.iter().map(FusedOp::writes).collect();
        let mut deaths = vec![Vec::new(); program.fused_ops.len() + 1];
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

    pub fn execute<'a>(&self, run: &mut Execution<'a>) -> Result<Vec<f32>> {
        let mut logprobs = Vec::new();
        let mut kept = Kept::default();
        for (index, fused) in self.program.fused_ops.iter().enumerate() {
            for &buffer in &self.births[index] {
                run.allocate(buffer)?;
            }
            match *fused {
                FusedOp::Forward(forward) => run.forward(forward, &mut kept)?,
                FusedOp::Softmax { input, backprop } => logprobs = run.softmax(input, backprop.as_ref())?,
                FusedOp::Backward(backward) => run.backward(backward, &mut kept)?,
            }
            for &buffer in &self.deaths[index] {
                run.release(buffer);
            }
        }
        Ok(logprobs)
    }
}

/// What forward passes have left for their backward passes, beside the program's buffers.
#[derive(Default)]
struct Kept<'a> {
    scans: HashMap<WeightsId, Matrix<'a>>,
    lstms: HashMap<WeightsId, Recurrence<'a>>,
}

impl<'a> Execution<'a> {
    fn forward(&self, Forward { core, emit }: Forward, kept: &mut Kept<'a>) -> Result<()> {
        match core {
            Core::Embed { table } => self.embed(table, &emit),
            Core::Conv { input, weights, gate, preactivations } => {
                self.conv(input, weights, gate, preactivations, &emit)?
            }
            Core::Scan { input, weights, gate } => {
                kept.scans.extend(self.scan(input, weights, gate, &emit)?.map(|units| (weights, units)));
            }
            Core::Lstm { input, weights } => {
                let recurrence = self.lstm(input, weights, &emit)?;
                kept.lstms.extend(self.learn.map(|_| (weights.recurrent, recurrence)));
            }
            Core::Pointwise { input } => self.pointwise(input, &emit),
        }
        Ok(())
    }

    fn backward(&self, backward: Backward, kept: &mut Kept<'a>) -> Result<()> {
        match backward {
            Backward::Embed { gradient, table } => self.embed_backward(gradient, table),
            Backward::Conv { gradient, input, weights, backprop } => {
                self.conv_backward(gradient, input, weights, &backprop)?
            }
            Backward::Scan { gradient, input, weights, gate, result } => {
                let units = kept.scans.remove(&weights).expect("the forward pass has run");
                self.scan_backward(&units, gradient, input, weights, gate, result);
            }
            Backward::Lstm { gradient, input, weights, backprop } => {
                let recurrence = kept.lstms.remove(&weights.recurrent).expect("the forward pass has run");
                self.lstm_backward(&recurrence, gradient, input, weights, &backprop)?;
            }
            Backward::Pointwise { gradient, backprop } => {
                self.pointwise_backward(self.buffer(gradient), self.width(gradient), &backprop);
            }
        }
        Ok(())
    }
}

/// The program that a pass needs.
pub(super) fn goal_of(learn: Option<&Learn>) -> Goal {
    match learn {
        Some(learn) => Goal::Learn { dropout: learn.dropout.is_on() },
        None => Goal::Score,
    }
}
