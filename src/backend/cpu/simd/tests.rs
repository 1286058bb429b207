//! Checks the vector functions of every instruction set that this processor has.

use half::bf16;

use super::*;

vectorized! {
    fn functions<V>(x: f32) -> [f32; 3] {
        let x = V::splat(x);
        [x.exp().packet()[0], x.sigmoid().packet()[7], x.tanh().packet()[15]]
    }

    fn there_and_back<V>(packet: &Packet) -> (HalfPacket, Packet) {
        let halves = V::load(packet).narrow();
        (halves, V::widen(halves).packet())
    }

    fn exponentials<V>(x: f32) -> [f32; 2] {
        let (power, fine) = V::splat(x).exp_factors(FINE_SERIES);
        let (_, coarse) = V::splat(x).exp_factors(COARSE_SERIES);
        [(power * fine).packet()[3], (power * coarse).packet()[12]]
    }
}

#[test]
fn functions_are_accurate_and_keep_nan() {
    for isa in Isa::available() {
        for x in (-2900..2900).map(|step| step as f32 / 100.0).chain([1e-6, -1e-12]) {
            let exact = f64::from(x);
            let expected = [exact.exp(), 1.0 / (1.0 + (-exact).exp()), exact.tanh()];
            for (actual, expected) in functions(&isa, x).into_iter().zip(expected) {
                assert!((f64::from(actual) - expected).abs() <= 1e-6 * expected.abs(), "{} at {x}", isa.name);
            }
        }
        assert!(functions(&isa, f32::NAN).iter().all(|value| value.is_nan()));
        assert_eq!(functions(&isa, f32::INFINITY)[1..], [1.0, 1.0]);
        assert_eq!(functions(&isa, f32::NEG_INFINITY)[2], -1.0);
    }
}

#[test]
fn every_normal_bf16_is_rounded_to_from_both_sides_and_a_tie_goes_to_the_even_one() {
    for isa in Isa::available() {
        for upper in 0..=u32::from(u16::MAX) {
            let lowers = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
            let packet: Packet = std::array::from_fn(|lane| f32::from_bits(upper << 16 | lowers[lane % 6]));
            let (halves, widened) = there_and_back(&isa, &packet);
            for lane in (0..LANES).filter(|&lane| !packet[lane].is_subnormal()) {
                let expected = bf16::from_f32(packet[lane]);
                let is_right = halves[lane] == expected.to_bits() && widened[lane] == expected.to_f32();
                assert!(is_right || expected.is_nan() && widened[lane].is_nan(), "{} at {upper:#x}", isa.name);
            }
        }
    }
}

#[test]
fn the_softmaxs_exponentials_have_their_stated_errors() {
    for isa in Isa::available() {
        for x in (0..2000).map(|step| step as f32 / -100.0) {
            for (actual, limit) in exponentials(&isa, x).into_iter().zip([1.5e-6, 1.1e-4]) {
                assert!((f64::from(actual) / f64::from(x).exp() - 1.0).abs() <= limit, "{} at {x}", isa.name);
            }
        }
        assert_eq!(exponentials(&isa, 0.0), [1.0, 1.0]);
        assert!(exponentials(&isa, f32::NAN).iter().all(|value| value.is_nan()));
    }
}
