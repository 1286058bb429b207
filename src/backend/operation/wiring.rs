//! The program of one call. It is written out, since one layer has nothing to fuse and its passes are apart.

use super::{Call, Kind, LAYER, Operation, Port};
use crate::tape::Gate;
use crate::tape::program::{
    Backprop, Backward, Buffer, BufferShape, Core, Emit, Forward, FusedOp, GateGradient, Program,
};

/// A program, with the buffers that are copied from the caller's tensors before it, and to them after it.
#[derive(Default)]
pub(crate) struct Wiring {
    pub program: Program,
    pub imports: Vec<(Port, Buffer)>,
    pub exports: Vec<(Port, Buffer)>,
}

fn plain(width: usize) -> BufferShape {
    BufferShape { width, parts: 1 }
}

fn stored_in(sum: Buffer) -> Backprop {
    Backprop { sum: Some(sum), ..Backprop::NOTHING }
}

impl Wiring {
    pub fn new(operation: &Operation, call: &Call) -> Wiring {
        let layer = &operation.network.weights[LAYER];
        let inputs = plain(layer.inputs);
        let mut wiring = Wiring::default();
        match operation.kind {
            Kind::Convolution(gate) if call.learns() => wiring.convolution_backward(inputs, layer.width, gate),
            Kind::Convolution(gate) => wiring.convolution(inputs, layer.width, gate, call.kept.is_some()),
            Kind::Scan(gate) => {
                wiring.scan(BufferShape { width: layer.width, parts: layer.parts }, gate, call.learns())
            }
            Kind::Softmax => {
                let input = wiring.import(Port::Input, inputs);
                let backprop = call.learns().then(|| stored_in(wiring.export(Port::InputGradient, inputs)));
                wiring.program.fused_ops.push(FusedOp::Softmax { input, backprop });
            }
        }
        wiring
    }

    fn convolution(&mut self, inputs: BufferShape, width: usize, gate: Gate, keeps: bool) {
        let input = self.import(Port::Input, inputs);
        let preactivations = keeps.then(|| self.export(Port::Kept, BufferShape { width, parts: gate.parts() }));
        let output = self.export(Port::Output, plain(width));
        self.forward(Core::Conv { input, weights: LAYER, gate, preactivations }, Some(output));
    }

    fn convolution_backward(&mut self, inputs: BufferShape, width: usize, gate: Gate) {
        let input = self.import(Port::Input, inputs);
        let mut gradient = self.import(Port::OutputGradient, plain(width));
        if gate.needs_preactivations() {
            let shape = BufferShape { width, parts: gate.parts() };
            let preactivations = self.import(Port::Kept, shape);
            let unit = GateGradient { gate, preactivations, gradient: self.program.add_buffer(shape) };
            self.backward(Backward::Pointwise {
                gradient,
                backprop: Backprop { gate: Some(unit), ..Backprop::NOTHING },
            });
            gradient = unit.gradient;
        }
        let backprop = stored_in(self.export(Port::InputGradient, inputs));
        self.backward(Backward::Conv { gradient, input, weights: LAYER, backprop });
    }

    /// The backward pass scans again, which costs no more than it would to keep the memory and read it back.
    fn scan(&mut self, inputs: BufferShape, gate: Gate, learns: bool) {
        let input = self.import(Port::Input, inputs);
        let output = (!learns).then(|| self.export(Port::Output, plain(inputs.width)));
        self.forward(Core::Scan { input, weights: LAYER, gate }, output);
        if learns {
            let gradient = self.import(Port::OutputGradient, plain(inputs.width));
            let result = self.export(Port::InputGradient, inputs);
            self.backward(Backward::Scan { gradient, input, weights: LAYER, gate, result });
        }
    }

    fn import(&mut self, port: Port, shape: BufferShape) -> Buffer {
        let buffer = self.program.add_buffer(shape);
        self.imports.push((port, buffer));
        buffer
    }

    fn export(&mut self, port: Port, shape: BufferShape) -> Buffer {
        let buffer = self.program.add_buffer(shape);
        self.program.results.push(buffer);
        self.exports.push((port, buffer));
        buffer
    }

    fn forward(&mut self, core: Core, plain: Option<Buffer>) {
        self.program.fused_ops.push(FusedOp::Forward(Forward { core, emit: Emit { plain, ..Emit::default() } }));
    }

    fn backward(&mut self, backward: Backward) {
        self.program.fused_ops.push(FusedOp::Backward(backward));
    }
}
