//! The scan of a gate that remembers; `kernels/scan_chain.cuh` says how its blocks work together.

use super::planner::{Planner, row_bytes, traffic};
use crate::backend::cuda::abi::{ActivateArgs, Matrix, ScanArgs, ScanChain, padded};
use crate::backend::cuda::kernels::Kernel;
use crate::backend::cuda::layout::{SCAN_CHUNK_ROWS, scan_blocks};
use crate::backend::profile::Pass;
use crate::tape::program::{Buffer, Emit};
use crate::tape::{Gate, WeightsId};

/// Training keeps the memory in front of every so many rows.
const STRIP_ROWS: usize = 8;
/// A block publishes four floats for each lane.
const RUN_BYTES: usize = 32 * 4 * size_of::<f32>();

impl Planner<'_> {
    pub(super) fn scan(&mut self, input: Buffer, weights: WeightsId, gate: Gate, emit: &Emit) {
        let mut args = self.scan_args(input, weights, ActivateArgs { gate: gate.into(), ..self.activate(emit) });
        if self.shape.task.learns() {
            args.memories = self.arena.take(self.shape.rows / STRIP_ROWS * args.channels as usize * size_of::<f32>());
            self.scan_memories.insert(weights, args.memories);
        }
        self.launch_scan("forward", args, weights, Pass::Forward);
    }

    pub(super) fn scan_backward(
        &mut self,
        gradient: Buffer,
        input: Buffer,
        weights: WeightsId,
        gate: Gate,
        result: Buffer,
    ) {
        let memories = self.scan_memories.remove(&weights).expect("the forward pass comes first");
        self.scratch.push(memories);
        let args = ScanArgs {
            memories,
            output_gradient: self.buffers[gradient],
            preactivation_gradient: self.buffers[result],
            ..self.scan_args(input, weights, ActivateArgs { gate: gate.into(), ..ActivateArgs::default() })
        };
        self.launch_scan("backward", args, weights, Pass::Dgrad);
    }

    fn scan_args(&mut self, input: Buffer, id: WeightsId, output: ActivateArgs) -> ScanArgs {
        let weights = &self.context.network.weights[id];
        let mut chain = ScanChain::default();
        if self.shape.rows > SCAN_CHUNK_ROWS {
            chain = ScanChain {
                tickets: self.uploaded(|upload| upload.scan_tickets, 0),
                flags: self.uploaded(|upload| upload.scan_flags, 0),
                runs: self.scratch_bytes(scan_blocks(self.shape.rows, weights.width) * RUN_BYTES),
            };
        }
        // In a state, the memory follows the convolution's history.
        let history_bytes = (weights.taps - 1) * padded(weights.inputs) * Matrix::ELEMENT_BYTES;
        ScanArgs {
            tokens: self.batch_rows().span,
            segments: self.uploaded(|upload| upload.row_segments, 0),
            states: if self.has_states() { self.uploaded(|upload| upload.states, 0) } else { 0 },
            offset: (self.context.states.offsets[id] + history_bytes) as i32,
            preactivations: self.buffers[input],
            channels: padded(weights.width) as i32,
            chain,
            output,
            ..ScanArgs::default()
        }
    }

    fn launch_scan(&mut self, direction: &'static str, args: ScanArgs, weights: WeightsId, pass: Pass) {
        let rows = self.batch_rows();
        let channels = args.channels as usize;
        let matrices = [args.preactivations, args.output_gradient, args.preactivation_gradient];
        let bytes = row_bytes(&matrices) + args.output.row_bytes();
        let kept_bytes = if args.memories == 0 { 0 } else { channels * size_of::<f32>() / STRIP_ROWS };
        let work = traffic(rows.tokens * bytes, rows.live * (bytes + kept_bytes));
        let blocks = scan_blocks(rows.capacity, channels);
        self.push(Kernel::Scan(direction, args), blocks, Some(weights), pass, work);
    }
}
