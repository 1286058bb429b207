//! Vectors in plain Rust, for any processor.

use std::ops::{Add, Div, Mul, Sub};

use super::packet::{LANES, Packet};
use super::tile_shape::TileShape;
use super::vector::Vector;

#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Plain(Packet);

impl Plain {
    #[inline(always)]
    fn combine(mut self, other: Plain, operation: impl Fn(f32, f32) -> f32) -> Plain {
        for lane in 0..LANES {
            self.0[lane] = operation(self.0[lane], other.0[lane]);
        }
        self
    }

    #[inline(always)]
    fn zip_from(self, other: Plain, first: usize) -> Plain {
        Plain(std::array::from_fn(|lane| {
            let source = if lane % 2 == 0 { &self } else { &other };
            let quad_start = lane / 4 * 4;
            source.0[quad_start + first + lane % 4 / 2]
        }))
    }
}

macro_rules! operators {
    ($($operator:ident::$method:ident),*) => {$(
        impl $operator for Plain {
            type Output = Plain;

            #[inline(always)]
            fn $method(self, other: Plain) -> Plain {
                self.combine(other, f32::$method)
            }
        }
    )*};
}
operators!(Add::add, Sub::sub, Mul::mul, Div::div);

impl Vector for Plain {
    const TILE: TileShape = TileShape::PLAIN;

    #[inline(always)]
    fn splat(value: f32) -> Plain {
        Plain([value; LANES])
    }

    #[inline(always)]
    fn load(packet: &Packet) -> Plain {
        Plain(*packet)
    }

    #[inline(always)]
    fn packet(self) -> Packet {
        self.0
    }

    /// This is not fused, since without the instruction, that would be a library call.
    #[inline(always)]
    fn mul_add(self, factor: Plain, addend: Plain) -> Plain {
        self * factor + addend
    }

    #[inline(always)]
    fn max(self, other: Plain) -> Plain {
        self.combine(other, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn min(self, other: Plain) -> Plain {
        self.combine(other, |a, b| if a < b { a } else { b })
    }

    #[inline(always)]
    fn zip_low(self, other: Plain) -> Plain {
        self.zip_from(other, 0)
    }

    #[inline(always)]
    fn zip_high(self, other: Plain) -> Plain {
        self.zip_from(other, 2)
    }

    #[inline(always)]
    fn shift_to_exponent(self) -> Plain {
        self.combine(self, |a, _| f32::from_bits(a.to_bits() << 23))
    }

    #[inline(always)]
    fn low_halves(self) -> Plain {
        self.combine(self, |a, _| f32::from_bits(a.to_bits() << 16))
    }

    #[inline(always)]
    fn high_halves(self) -> Plain {
        self.combine(self, |a, _| f32::from_bits(a.to_bits() & !0xffff))
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub(in crate::backend::cpu) fn prefetch(_packet: *const Packet) {}

#[cfg(not(target_arch = "x86_64"))]
pub(in crate::backend::cpu) fn processor_name() -> String {
    std::env::consts::ARCH.to_owned()
}
