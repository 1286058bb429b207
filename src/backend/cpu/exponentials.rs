//! The softmax's arithmetic on one row of logits, a group at a time.

use super::product::arithmetic::Arithmetic;
use super::product::scratch::Limits;
use super::row::RowMut;
use super::simd::{COARSE_SERIES, FINE_SERIES, LANES, Packet, SUBNORMAL_GUARD, Vector, vectorized};

/// Groups are fixed, so that the sums do not depend on how blocks are cut.
pub(super) const GROUP_PACKETS: usize = Limits::DIRECT.packets;
pub(super) const GROUP: usize = GROUP_PACKETS * LANES;

#[inline(always)]
fn exponentiate_by<V: Vector, const TERMS: usize>(series: [f32; TERMS], logits: &mut [Packet]) -> [f32; 2] {
    // Two of each chain hide half of its latency.
    let mut maxima = [V::splat(f32::NEG_INFINITY); 2];
    for pair in logits.chunks(2) {
        maxima[0] = maxima[0].max(V::load(&pair[0]));
        maxima[1] = maxima[1].max(V::load(&pair[pair.len() - 1]));
    }
    let max = maxima[0].max(maxima[1]).largest();
    let mut sum = V::splat(0.0);
    for packet in logits {
        let (power, fraction) = (V::load(packet) - V::splat(max)).exp_factors(series);
        let exponential = power * fraction;
        sum = sum + exponential;
        *packet = exponential.packet();
    }
    [max, sum.sum()]
}

vectorized! {
    /// Replaces logits with `exp(logit − max)`, and returns the maximum and the sum. Those past `valid` are padding.
    /// The results are only as exact as the logits of this `arithmetic` are.
    pub(super) fn exponentiate<V>(arithmetic: Arithmetic, logits: &mut [Packet], valid: usize) -> [f32; 2] {
        if let Some(padding) = logits.as_flattened_mut().get_mut(valid..) {
            padding.fill(f32::NEG_INFINITY);
        }
        // Nearly every group is whole, and at a known length its loops unroll.
        match (arithmetic, logits.len()) {
            (Arithmetic::F32, GROUP_PACKETS) => exponentiate_by::<V, _>(FINE_SERIES, &mut logits[..GROUP_PACKETS]),
            (_, GROUP_PACKETS) => exponentiate_by::<V, _>(COARSE_SERIES, &mut logits[..GROUP_PACKETS]),
            _ => exponentiate_by::<V, _>(FINE_SERIES, logits),
        }
    }

    /// A row's log-sum-exp, from the maximum and the sum of each group.
    pub(super) fn log_sum<V>(groups: &[[f32; 2]]) -> f64 {
        let mut largest = f32::NEG_INFINITY;
        for &[max, _] in groups {
            largest = largest.max(max);
        }
        let mut total = 0.0;
        for groups in groups.chunks(LANES) {
            let mut maxima = [largest; LANES];
            let mut sums = [0.0; LANES];
            for (lane, &[max, sum]) in groups.iter().enumerate() {
                maxima[lane] = max;
                sums[lane] = sum;
            }
            let (power, fraction) = (V::load(&maxima) - V::splat(largest)).exp_factors(FINE_SERIES);
            total += f64::from((power * fraction * V::load(&sums)).sum());
        }
        f64::from(largest) + f64::ln(total)
    }

    /// Turns the exponentials of each group into probabilities times `scale`, and sets the `picked` entry's value.
    pub(super) fn to_gradient<V>(row: RowMut, groups: &[[f32; 2]], log_sum: f64, scale: f32, picked: (usize, f32)) {
        let mut row = row;
        let packets = row.shared().packets();
        let guard = V::splat(SUBNORMAL_GUARD);
        for (group, &[max, _]) in groups.iter().enumerate() {
            let max_probability = ((f64::from(max) - log_sum) as f32).exp();
            let factor = V::splat(scale * max_probability) + guard - guard;
            for packet in group * GROUP_PACKETS..packets.min((group + 1) * GROUP_PACKETS) {
                row.store(packet, row.load::<V>(packet).mul_add(factor, guard) - guard);
            }
        }
        let (entry, value) = picked;
        let mut packet = row.load::<V>(entry / LANES).packet();
        packet[entry % LANES] = value;
        row.store(entry / LANES, V::load(&packet));
    }
}
