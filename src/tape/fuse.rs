//! The forward fusion rules. There are two, and an operation that matches neither runs alone, as a pointwise one:
//!
//! 1. A residual joins the convolution whose result only it reads.
//! 2. A dropout joins whatever produces its input, if that has no dropout yet.

use super::network::{Network, Op, OpId};
use super::program::{Buffer, BufferShape, Core, Dropped, Emit, Forward, FusedOp, Goal, Program, Residual};

/// Operations of the tape that become one [`FusedOp`].
struct Group {
    /// Its input is still an operation of the tape, and not a buffer.
    core: Core,
    /// The skip and the scale.
    residual: Option<(OpId, f32)>,
    /// The operation whose result is the plain output.
    result: OpId,
    /// The dropout and its site.
    dropout: Option<(OpId, u32)>,
}

/// Appends the fused operations that lead up to the softmax, and returns its input.
pub(super) fn forward(network: &Network, goal: Goal, program: &mut Program) -> Buffer {
    let (learns, keep_dropout) = match goal {
        Goal::Score => (false, false),
        Goal::Learn { dropout } => (true, dropout),
    };
    let (groups, output) = group(network, keep_dropout);
    let mut read = vec![output];
    for group in &groups {
        read.extend(group.core.input());
        read.extend(group.residual.map(|(skip, _)| skip));
    }

    let mut buffer_of = vec![Buffer::MAX; network.ops.len()];
    for group in groups {
        let shape = BufferShape { width: network.widths[group.result], parts: network.parts(group.result) };
        let mut emit = Emit::default();
        if let Some((skip, scale)) = group.residual {
            emit.residual = Some(Residual { skip: buffer_of[skip], scale });
        }
        if group.is_own_result() && read.contains(&group.result) {
            buffer_of[group.result] = program.add_buffer(shape);
            emit.plain = Some(buffer_of[group.result]);
        }
        if let Some((op, site)) = group.dropout {
            buffer_of[op] = program.add_buffer(shape);
            emit.dropped = Some(Dropped { buffer: buffer_of[op], site });
        }
        let mut core = group.core;
        if let Some(input) = core.input_mut() {
            *input = buffer_of[*input];
        }
        if let Core::Conv { gate, preactivations, .. } = &mut core
            && learns
            && gate.needs_preactivations()
        {
            *preactivations = Some(program.add_buffer(BufferShape { parts: gate.parts(), ..shape }));
        }
        program.fused_ops.push(FusedOp::Forward(Forward { core, emit }));
    }
    buffer_of[output]
}

impl Group {
    fn new(core: Core, result: OpId) -> Group {
        Group { core, residual: None, result, dropout: None }
    }

    /// This is false for a lone dropout, whose plain output would be a copy of its input.
    fn is_own_result(&self) -> bool {
        self.core.input() != Some(self.result)
    }

    fn takes_residual(&self) -> bool {
        matches!(self.core, Core::Conv { .. }) && self.residual.is_none()
    }
}

/// Returns the groups in an order in which they can run, and the softmax's input.
fn group(network: &Network, keep_dropout: bool) -> (Vec<Group>, OpId) {
    // A dropout that is left out stands for its input.
    let resolve = |mut op: OpId| {
        while !keep_dropout && let Some(input) = network.ops[op].dropout_input() {
            op = input;
        }
        op
    };
    let kept: Vec<OpId> = (0..network.ops.len()).filter(|&id| resolve(id) == id).collect();
    let output = resolve(network.softmax.input);
    let mut readers = vec![0; network.ops.len()];
    readers[output] += 1;
    for &id in &kept {
        for input in network.ops[id].inputs() {
            readers[resolve(input)] += 1;
        }
    }

    let mut groups: Vec<Group> = Vec::new();
    for id in kept {
        match network.ops[id] {
            Op::Embed { table } => groups.push(Group::new(Core::Embed { table }, id)),
            Op::Conv { input, weights, gate } => {
                let core = Core::Conv { input: resolve(input), weights, gate, preactivations: None };
                groups.push(Group::new(core, id));
            }
            Op::Scan { input, weights, gate } => groups.push(Group::new(Core::Scan { input, weights, gate }, id)),
            Op::Lstm { input, weights } => {
                let core = Core::Lstm { input: resolve(input), weights };
                groups.push(Group::new(core, id));
            }
            Op::Residual { input, skip, scale } => {
                let input = resolve(input);
                let core = match open_producer(&groups, input) {
                    // The convolution moves here, since the skip may have been recorded after it.
                    Some(index) if groups[index].takes_residual() && readers[input] == 1 => groups.remove(index).core,
                    _ => Core::Pointwise { input },
                };
                groups.push(Group { residual: Some((resolve(skip), scale)), ..Group::new(core, id) });
            }
            Op::Dropout { input, site } => {
                let dropout = Some((id, site));
                match open_producer(&groups, input) {
                    Some(index) => groups[index].dropout = dropout,
                    None => groups.push(Group { dropout, ..Group::new(Core::Pointwise { input }, input) }),
                }
            }
        }
    }
    (groups, output)
}

/// The index of the group that produces `op`, unless a dropout has already ended its epilogue.
fn open_producer(groups: &[Group], op: OpId) -> Option<usize> {
    groups.iter().position(|group| group.result == op && group.dropout.is_none())
}
