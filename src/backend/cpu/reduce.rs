//! Sums over long rows of floats.

use super::simd::{Isa, LANES, vectorized};

/// Returns `1 / ‖row‖`, or zero for a row of zeros, which has no direction.
pub(super) fn inverse_norm(isa: &Isa, row: &[f32]) -> f32 {
    let square = dot(isa, row, row);
    if square == 0.0 { 0.0 } else { square.sqrt().recip() as f32 }
}

vectorized! {
    pub(super) fn dot<V>(a: &[f32], b: &[f32]) -> f64 {
        // Short runs in f32, summed in f64, keep the error independent of the length.
        const RUN: usize = 64 * LANES;
        let mut total = 0.0;
        for (a, b) in a.chunks(RUN).zip(b.chunks(RUN)) {
            // Four sums hide the multiply-add's latency.
            let mut sums = [V::splat(0.0); 4];
            let (a, a_rest) = a.as_chunks::<{ 4 * LANES }>();
            let (b, b_rest) = b.as_chunks::<{ 4 * LANES }>();
            for (a, b) in a.iter().zip(b) {
                for (index, sum) in sums.iter_mut().enumerate() {
                    *sum = V::load_start(&a[index * LANES..]).mul_add(V::load_start(&b[index * LANES..]), *sum);
                }
            }
            for (a, b) in a_rest.chunks(LANES).zip(b_rest.chunks(LANES)) {
                sums[0] = V::load_start(a).mul_add(V::load_start(b), sums[0]);
            }
            total += f64::from(((sums[0] + sums[1]) + (sums[2] + sums[3])).sum());
        }
        total
    }
}
