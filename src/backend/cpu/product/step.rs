//! The innermost instruction of a product, for each arithmetic.

use crate::backend::cpu::simd::Vector;

/// Adds the products of one word of a row, in every lane, with a packet of a panel.
pub trait Step {
    /// Whether the sums are integers, which are scaled at the end of a stretch.
    const IS_SCALED: bool;
    /// Whether they start from a row's offset, rather than from zero.
    const HAS_OFFSET: bool = false;
    /// Whether a word's halves are multiplied one after the other.
    const TAKES_TURNS: bool = false;

    /// `half` is 0, and then 1 if the halves take turns.
    fn add<V: Vector>(half: usize, value: V, weights: V, sums: V) -> V;
}

pub struct F32;
/// Without AMX each half is widened to f32, which is no faster, but rounds as a GPU does.
pub struct Bf16;
/// `FUSED` needs `Isa::has_dot_products`.
pub struct Int16<const FUSED: bool>;
pub struct Int8<const FUSED: bool>;

impl Step for F32 {
    const IS_SCALED: bool = false;

    #[inline(always)]
    fn add<V: Vector>(_half: usize, value: V, weights: V, sums: V) -> V {
        value.mul_add(weights, sums)
    }
}

impl Step for Bf16 {
    const IS_SCALED: bool = false;
    const TAKES_TURNS: bool = true;

    #[inline(always)]
    fn add<V: Vector>(half: usize, value: V, weights: V, sums: V) -> V {
        if half == 0 {
            value.high_halves().mul_add(weights.high_halves(), sums)
        } else {
            value.low_halves().mul_add(weights.low_halves(), sums)
        }
    }
}

impl<const FUSED: bool> Step for Int16<FUSED> {
    const IS_SCALED: bool = true;

    #[inline(always)]
    fn add<V: Vector>(_half: usize, value: V, weights: V, sums: V) -> V {
        value.dot_int16::<FUSED>(weights, sums)
    }
}

impl<const FUSED: bool> Step for Int8<FUSED> {
    const IS_SCALED: bool = true;
    const HAS_OFFSET: bool = true;

    #[inline(always)]
    fn add<V: Vector>(_half: usize, value: V, weights: V, sums: V) -> V {
        value.dot_int8::<FUSED>(weights, sums)
    }
}

/// Evaluates `$body` with `$step` as the [`Step`] that `$isa` has for `$arithmetic`.
macro_rules! with_step {
    ($isa:expr, $arithmetic:expr, $step:ident => $body:expr) => {{
        use $crate::backend::cpu::product::arithmetic::Arithmetic;
        use $crate::backend::cpu::product::step;
        match ($arithmetic, $isa.has_dot_products()) {
            (Arithmetic::F32, _) => with_step!(@as $step = step::F32, $body),
            (Arithmetic::Bf16, _) => with_step!(@as $step = step::Bf16, $body),
            (Arithmetic::Int16, false) => with_step!(@as $step = step::Int16<false>, $body),
            (Arithmetic::Int16, true) => with_step!(@as $step = step::Int16<true>, $body),
            (Arithmetic::Int8, false) => with_step!(@as $step = step::Int8<false>, $body),
            (Arithmetic::Int8, true) => with_step!(@as $step = step::Int8<true>, $body),
        }
    }};
    (@as $step:ident = $type:ty, $body:expr) => {{
        type $step = $type;
        $body
    }};
}
pub(crate) use with_step;
