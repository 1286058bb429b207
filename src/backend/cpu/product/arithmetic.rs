//! The number formats in which products multiply, and how each lays out the operands of a sum.
//!
//! A *step* of a sum is one 32-bit word of each operand, and holds one, two or four of its terms. Steps come in
//! *stretches*. In the integer formats each operand has a scale for each stretch:
//!
//! ```text
//! a row     [ words of all stretches, to a whole packet ][ scale, offset ][ scale, offset ] …
//! a panel   [ a packet for each step of a stretch ][ a packet of scales ][ the next stretch ] …
//! ```

use std::ops::Range;

use super::grid::Cut;
use crate::backend::Precision;
use crate::backend::cpu::memory::span;
use crate::backend::cpu::row::Format;
use crate::backend::cpu::simd::{Isa, LANES, packets_for};

/// The steps in a stretch of integers, where vectors multiply them. It decides their rounding, so no tile changes it.
const SCALED_STRETCH: usize = 128;
/// The steps in a stretch that AMX multiplies, which is also the most that any has.
pub const LONGEST_STRETCH: usize = 256;

/// The number format of a product's operands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arithmetic {
    F32,
    Bf16,
    Int16,
    Int8,
}

impl Arithmetic {
    /// Resolves `auto` to the fastest format that is at least as exact as bf16.
    pub fn of(precision: Precision, isa: &Isa) -> Arithmetic {
        match precision {
            Precision::Auto if isa.has_amx() => Arithmetic::Bf16,
            Precision::Auto if isa.has_fast_int16() => Arithmetic::Int16,
            Precision::Auto | Precision::F32 => Arithmetic::F32,
            Precision::Bf16 => Arithmetic::Bf16,
            Precision::Int16 => Arithmetic::Int16,
            Precision::Int8 => Arithmetic::Int8,
        }
    }

    pub fn precision(self) -> Precision {
        match self {
            Arithmetic::F32 => Precision::F32,
            Arithmetic::Bf16 => Precision::Bf16,
            Arithmetic::Int16 => Precision::Int16,
            Arithmetic::Int8 => Precision::Int8,
        }
    }

    /// The format of activations between products. It adds next to nothing to the products' own rounding.
    pub fn storage(self) -> Format {
        match self {
            Arithmetic::F32 | Arithmetic::Int16 => Format::F32,
            Arithmetic::Bf16 | Arithmetic::Int8 => Format::Bf16,
        }
    }

    /// How many terms a word holds.
    #[inline(always)]
    pub fn per_word(self) -> usize {
        match self {
            Arithmetic::F32 => 1,
            Arithmetic::Bf16 | Arithmetic::Int16 => 2,
            Arithmetic::Int8 => 4,
        }
    }

    /// Whether operands are integers with scales.
    #[inline(always)]
    pub fn is_scaled(self) -> bool {
        match self {
            Arithmetic::F32 | Arithmetic::Bf16 => false,
            Arithmetic::Int16 | Arithmetic::Int8 => true,
        }
    }

    pub fn runs_on_amx(self, isa: &Isa) -> bool {
        match self {
            Arithmetic::F32 | Arithmetic::Int16 => false,
            Arithmetic::Bf16 | Arithmetic::Int8 => isa.has_amx(),
        }
    }
}

/// The layout of the operands of one tap's sum.
#[derive(Clone, Copy)]
pub struct SumLayout {
    pub arithmetic: Arithmetic,
    pub terms: usize,
    /// The steps of a panel. For AMX, those past the terms are zeros that fill its last register.
    pub steps: usize,
    stretches: Cut,
}

/// Where one stretch lies in the operands.
pub struct Stretch {
    pub terms: Range<usize>,
    pub steps: Range<usize>,
    /// Its packets in a panel, with their scales.
    pub in_panel: Range<usize>,
    /// The word of a row that holds its scale.
    pub scale_at: usize,
}

impl SumLayout {
    pub fn new(isa: &Isa, arithmetic: Arithmetic, terms: usize) -> SumLayout {
        let mut steps = terms.div_ceil(arithmetic.per_word());
        let mut longest = if arithmetic.is_scaled() { SCALED_STRETCH } else { isa.tile.depth };
        if arithmetic.runs_on_amx(isa) {
            longest = LONGEST_STRETCH;
            if steps > LANES {
                steps = steps.next_multiple_of(LANES);
            }
        }
        SumLayout { arithmetic, terms, steps, stretches: Cut::new(steps, LANES, longest) }
    }

    /// The same sum in one stretch, unless it has scales.
    pub fn unbroken(self) -> SumLayout {
        if self.arithmetic.is_scaled() { self } else { SumLayout { stretches: Cut::whole(self.steps), ..self } }
    }

    /// The same sum of floats, in stretches of one packet of steps.
    pub fn in_squares(self) -> SumLayout {
        assert!(!self.arithmetic.is_scaled());
        SumLayout { stretches: Cut::new(self.steps, LANES, LANES), ..self }
    }

    fn scales(&self) -> usize {
        if self.arithmetic.is_scaled() { self.stretches.count() } else { 0 }
    }

    pub fn panel_packets(&self) -> usize {
        self.steps + self.scales()
    }

    pub fn row_packets(&self) -> usize {
        packets_for(self.steps) + packets_for(2 * self.scales())
    }

    pub fn stretches(&self) -> impl ExactSizeIterator<Item = Stretch> {
        (0..self.stretches.count()).map(|index| self.stretch(index))
    }

    pub fn stretch(&self, index: usize) -> Stretch {
        let steps = self.stretches.piece(index);
        let per_word = self.arithmetic.per_word();
        let scale_packets = usize::from(self.arithmetic.is_scaled());
        Stretch {
            terms: steps.start * per_word..self.terms.min(steps.end * per_word),
            in_panel: span(steps.start + index * scale_packets, steps.len() + scale_packets),
            scale_at: self.steps.next_multiple_of(LANES) + 2 * index,
            steps,
        }
    }
}

impl Stretch {
    /// The packets of a row of values that hold its terms.
    pub fn term_packets(&self) -> Range<usize> {
        self.terms.start / LANES..packets_for(self.terms.end)
    }

    /// The packets of a row of words that hold its steps.
    pub fn step_packets(&self) -> Range<usize> {
        self.steps.start / LANES..packets_for(self.steps.end)
    }
}
