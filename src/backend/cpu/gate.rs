//! The six units and their derivatives. Pre-activations alternate: a packet of values `A`, then its packet of gates
//! `B`.

use super::row::{Row, RowMut};
use super::simd::{Packet, vectorized};
use crate::tape::Gate;

vectorized! {
    /// Replaces the start of `packets` with the unit's output.
    pub(super) fn forward<V>(gate: Gate, packets: &mut [Packet]) {
        let parts = gate.parts();
        for index in 0..packets.len() / parts {
            // For a unit without gates, both are the same packet.
            let a = V::load(&packets[parts * index]);
            let b = V::load(&packets[parts * index + parts - 1]);
            let output = match gate {
                Gate::Glu => a * b.sigmoid(),
                Gate::Gtu => a.tanh() * b.sigmoid(),
                Gate::Bilinear => a * b,
                Gate::Relu => V::splat(0.0).max(a),
                Gate::Tanh => a.tanh(),
                Gate::Linear => return,
            };
            packets[index] = output.packet();
        }
    }

    /// Turns the gradient of the unit's output into that of its pre-activations.
    pub(super) fn backward<V>(gate: Gate, preactivations: Row, gradient: &[Packet], target: RowMut) {
        let parts = gate.parts();
        let one = V::splat(1.0);
        let mut target = target;
        for (index, packet) in gradient.iter().enumerate() {
            let first = parts * index;
            let last = parts * index + parts - 1;
            let a: V = preactivations.load(first);
            let b: V = preactivations.load(last);
            let d: V = V::load(packet);
            // A unit without gates has no use for the second.
            let (d_a, d_b) = match gate {
                Gate::Glu => {
                    let open = b.sigmoid();
                    (d * open, d * open * a * (one - open))
                }
                Gate::Gtu => {
                    let value = a.tanh();
                    let open = b.sigmoid();
                    (d * open * (one - value * value), d * open * value * (one - open))
                }
                Gate::Bilinear => (d * b, d * a),
                Gate::Relu => {
                    let mut passed = *packet;
                    for (d, a) in passed.iter_mut().zip(a.packet()) {
                        *d = if a > 0.0 { *d } else { 0.0 };
                    }
                    (V::load(&passed), d)
                }
                Gate::Tanh => {
                    let value = a.tanh();
                    (d * (one - value * value), d)
                }
                Gate::Linear => (d, d),
            };
            target.store(first, d_a);
            if parts == 2 {
                target.store(last, d_b);
            }
        }
    }
}
