//! Derives a program's backward pass from its forward pass.
//!
//! A fused operation's output gradient is the sum of one share from each reader. Every share is added in the epilogue
//! of the fused operation that computes it, and the last also applies the residual's scale and the gate's derivative.
//! So the backward pass of a residual, gated layer is two matrix products and nothing else.

use super::program::{Backprop, Backward, Buffer, BufferShape, Core, Forward, FusedOp, GateGradient, Program};

/// The gradient of one fused operation's output, as far as it is known.
#[derive(Clone, Copy, Default)]
struct Account {
    /// How many readers have not added their share yet.
    readers_left: usize,
    /// The sum of the shares so far. Once all are in, it has been scaled too.
    sum: Option<Buffer>,
    preactivation_gradient: Option<Buffer>,
}

struct Derivation<'a> {
    program: &'a mut Program,
    forward: &'a [Forward],
    /// For each forward buffer, the fused operation that writes it.
    writers: Vec<usize>,
    /// One for each fused operation of the forward pass.
    accounts: Vec<Account>,
}

/// Appends the softmax over `output`, and the backward pass of every fused operation before it.
pub(super) fn derive(output: Buffer, program: &mut Program) {
    let forward: Vec<Forward> = program.fused_ops.iter().filter_map(FusedOp::forward).copied().collect();
    let mut writers = vec![0; program.buffers.len()];
    let mut accounts = vec![Account::default(); forward.len()];
    for (index, fused) in forward.iter().enumerate() {
        for buffer in fused.writes() {
            writers[buffer] = index;
        }
    }
    for buffer in forward.iter().flat_map(Forward::reads).chain([output]) {
        accounts[writers[buffer]].readers_left += 1;
    }

    let mut pass = Derivation { program, forward: &forward, writers, accounts };
    let backprop = Some(pass.add_share(output));
    pass.program.fused_ops.push(FusedOp::Softmax { input: output, backprop });
    for (index, fused) in forward.iter().enumerate().rev() {
        pass.reverse(fused, pass.accounts[index]);
    }
}

impl Derivation<'_> {
    /// Appends the backward counterpart of `fused`, whose output's gradient is complete.
    fn reverse(&mut self, fused: &Forward, account: Account) {
        if let Some(residual) = fused.emit.residual
            && let Some(sum) = account.sum
        {
            self.add_stored_share(residual.skip, sum);
        }
        let gradient = account.preactivation_gradient.or(account.sum).expect("a tape has no unread results");
        let reversed = match fused.core {
            Core::Embed { table } => Backward::Embed { gradient, table },
            Core::Conv { input, weights, .. } => {
                Backward::Conv { gradient, input, weights, backprop: self.add_share(input) }
            }
            Core::Scan { input, weights, gate } => {
                let result = self.program.add_buffer(self.program.buffers[input]);
                self.settle(input, Some(result), None);
                Backward::Scan { gradient, input, weights, gate, result }
            }
            Core::Lstm { input, weights } => {
                Backward::Lstm { gradient, input, weights, backprop: self.add_share(input) }
            }
            Core::Pointwise { input } => return self.add_stored_share(input, gradient),
        };
        self.program.fused_ops.push(FusedOp::Backward(reversed));
    }

    /// The epilogue for a fused operation that computes a share of `buffer`'s gradient.
    fn add_share(&mut self, buffer: Buffer) -> Backprop {
        let mut backprop = self.epilogue_inputs(buffer);
        let writer = self.forward[self.writers[buffer]];
        let width = self.program.buffers[buffer].width;
        let skip_needs_sum = writer.emit.residual.is_some();
        if let Some(gate) = &mut backprop.gate {
            gate.gradient = self.program.add_buffer(self.program.buffers[gate.preactivations]);
        }
        if backprop.gate.is_none() || skip_needs_sum {
            backprop.sum = Some(self.program.add_buffer(BufferShape { width, parts: 1 }));
        }
        self.settle(buffer, backprop.sum, backprop.gate.map(|gate| gate.gradient));
        backprop
    }

    /// Adds a share that is already in memory. It costs a fused operation only if something must be done to it.
    fn add_stored_share(&mut self, buffer: Buffer, share: Buffer) {
        if self.epilogue_inputs(buffer) == Backprop::NOTHING {
            return self.settle(buffer, Some(share), None);
        }
        let backprop = self.add_share(buffer);
        self.program.fused_ops.push(FusedOp::Backward(Backward::Pointwise { gradient: share, backprop }));
    }

    /// What the next share of `buffer`'s gradient has to go through, with no place chosen for the results.
    fn epilogue_inputs(&self, buffer: Buffer) -> Backprop {
        let Forward { core, emit } = self.forward[self.writers[buffer]];
        let account = self.accounts[self.writers[buffer]];
        let mut backprop = Backprop { addend: account.sum, ..Backprop::NOTHING };
        if let Some(dropped) = emit.dropped
            && dropped.buffer == buffer
        {
            backprop.dropout = Some(dropped.site);
        }
        // The scale and the gate's derivative apply to the whole sum, so they wait for the last share.
        if account.readers_left == 1 {
            if let Some(residual) = emit.residual {
                backprop.scale = residual.scale;
            }
            if let Some((gate, preactivations)) = core.kept_gate() {
                backprop.gate = Some(GateGradient { gate, preactivations, gradient: Buffer::MAX });
            }
        }
        backprop
    }

    /// Records that one more reader of `buffer` has added its share, and where the results lie.
    fn settle(&mut self, buffer: Buffer, sum: Option<Buffer>, preactivation_gradient: Option<Buffer>) {
        let account = &mut self.accounts[self.writers[buffer]];
        *account = Account { readers_left: account.readers_left - 1, sum, preactivation_gradient };
    }
}
