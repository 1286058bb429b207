//! Compiles a network to a program: the forward pass, then the softmax, and for learning the backward pass.

use super::network::Network;
use super::program::{FusedOp, Goal, Program};
use super::{backward, fuse};

impl Program {
    pub fn new(network: &Network, goal: Goal) -> Program {
        let mut program = Program::default();
        let output = fuse::forward(network, goal, &mut program);
        match goal {
            Goal::Score => program.fused_ops.push(FusedOp::Softmax { input: output, backprop: None }),
            Goal::Learn { .. } => backward::derive(output, &mut program),
        }
        program
    }
}
