//! The operations of a sixteen-lane vector, and the functions that are built on them.

use std::f32::consts::LOG2_E;
use std::ops::{Add, Div, Mul, Sub};

use super::packet::{HalfPacket, LANES, Packet};
use super::tile_shape::TileShape;

/// Past this, exponentials saturate, which keeps them and their reciprocals far from infinite and subnormal numbers.
const EXP_LIMIT: f32 = 60.0;

/// Adding and then subtracting this rounds to a multiple of about 1e-19. It keeps values that decay without end from
/// becoming subnormal, which many processors handle a hundred times slower.
pub(in crate::backend::cpu) const SUBNORMAL_GUARD: f32 = 1e-12;

/// At 1.5·2²³ floats are one apart, so adding this to a small number leaves it, rounded, in the sum's low bits.
pub(in crate::backend::cpu) const ROUNDER: f32 = 12_582_912.0;
/// This also adds the bias of a float's exponent.
const EXPONENT_ROUNDER: f32 = ROUNDER + 127.0;

/// Polynomials for 2ˣ from −½ to ½, highest power first. They are exact at 0, and elsewhere have the least relative
/// error that their degree allows: 1e-7 for this one.
#[expect(clippy::approx_constant, reason = "a fitted coefficient, which is only near ln 2")]
pub(in crate::backend::cpu) const FINE_SERIES: [f32; 6] =
    [0.001_326_473_5, 0.009_671_518, 0.055_507_34, 0.240_222_42, 0.693_147, 1.0];
/// Its error is 1e-4, which is less than that of a product in int16.
pub(in crate::backend::cpu) const COARSE_SERIES: [f32; 4] = [0.055_008_743, 0.242_211_13, 0.693_282_96, 1.0];

/// A [`Packet`] in registers. Only `vectorized!` names an implementation, and only after detecting its instructions.
///
/// Code over a `Vector` uses no closures: they would be compiled without those instructions.
pub(in crate::backend::cpu) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const TILE: TileShape;
    /// Whether another vector's register tiles stand in for this one's; see `Isa::without_bf16`.
    const BORROWS_TILES: bool = false;

    fn splat(value: f32) -> Self;
    fn load(packet: &Packet) -> Self;
    fn packet(self) -> Packet;
    /// `self · factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// A NaN in `other` is kept.
    fn max(self, other: Self) -> Self;
    /// A NaN in `other` is kept.
    fn min(self, other: Self) -> Self;
    /// In each group of four lanes, takes the first two of `self` and of `other` in turn.
    fn zip_low(self, other: Self) -> Self;
    /// Does the same with the last two.
    fn zip_high(self, other: Self) -> Self;
    /// Shifts the low bits of each lane into its exponent.
    fn shift_to_exponent(self) -> Self;
    /// Where each lane holds a pair of bf16, widens the one in its low bits.
    fn low_halves(self) -> Self;
    /// Widens the other.
    fn high_halves(self) -> Self;

    #[inline(always)]
    fn from_quads(quads: [[f32; 4]; 4]) -> Self {
        Self::load(&bytemuck::must_cast(quads))
    }

    /// Writes column `c` of `square` to `target[c · stride]`. Loads move the groups of four, which halves the shuffles.
    #[inline(always)]
    fn transpose(square: &[Packet; LANES], target: &mut [Packet], stride: usize) {
        let square: &[[[f32; 4]; 4]; LANES] = bytemuck::must_cast_ref(square);
        let target = &mut target[..=(LANES - 1) * stride];
        for quad in 0..4 {
            let mut rows = [Self::splat(0.0); 4];
            for row in 0..4 {
                rows[row] = Self::from_quads([
                    square[row][quad],
                    square[row + 4][quad],
                    square[row + 8][quad],
                    square[row + 12][quad],
                ]);
            }
            let [a, b, c, d] = rows;
            for (column, even, odd) in [(0, a.zip_low(c), b.zip_low(d)), (2, a.zip_high(c), b.zip_high(d))] {
                target[(4 * quad + column) * stride] = even.zip_low(odd).packet();
                target[(4 * quad + column + 1) * stride] = even.zip_high(odd).packet();
            }
        }
    }

    /// Packs each lane of `low` and of `high` into one word.
    #[inline(always)]
    fn pairs(low: HalfPacket, high: HalfPacket) -> Self {
        let mut words = [[0; 2]; LANES];
        for lane in 0..LANES {
            words[lane] = [low[lane], high[lane]];
        }
        Self::load(&bytemuck::must_cast(words))
    }

    /// Loads the start of `values`. Zeros make up for what it lacks.
    #[inline(always)]
    fn load_start(values: &[f32]) -> Self {
        match values.first_chunk() {
            Some(whole) => Self::load(whole),
            None => Self::load(&padded(values)),
        }
    }

    /// Each lane's bits.
    #[inline(always)]
    fn bits(self) -> [u32; LANES] {
        bytemuck::must_cast(self.packet())
    }

    #[inline(always)]
    fn from_bits(bits: [u32; LANES]) -> Self {
        Self::load(&bytemuck::must_cast(bits))
    }

    /// Where each lane holds two 16-bit integers, adds their products with those of `weights` to the 32-bit `sums`.
    /// `FUSED` needs `Isa::has_dot_products`.
    #[inline(always)]
    fn dot_int16<const FUSED: bool>(self, weights: Self, sums: Self) -> Self {
        Self::load(&dot::<i16, 2>(self.packet(), weights.packet(), sums.packet()))
    }

    /// Does the same with four bytes, of which the weights' are in `Isa::weight_bytes`.
    #[inline(always)]
    fn dot_int8<const FUSED: bool>(self, weights: Self, sums: Self) -> Self {
        Self::load(&dot::<i8, 4>(self.packet(), weights.packet(), sums.packet()))
    }

    /// Converts lanes that hold 32-bit integers to floats.
    #[inline(always)]
    fn integers_to_floats(self) -> Self {
        let bits = self.bits();
        let mut packet = [0.0; LANES];
        for lane in 0..LANES {
            packet[lane] = bits[lane].cast_signed() as f32;
        }
        Self::load(&packet)
    }

    /// The larger of `self`, which is a magnitude, and the magnitude of `other`. A NaN is larger than any number.
    #[inline(always)]
    fn max_magnitude(self, other: Self) -> Self {
        let mut largest = self.bits();
        let other = other.bits();
        for lane in 0..LANES {
            largest[lane] = largest[lane].max(other[lane] & (u32::MAX >> 1));
        }
        Self::from_bits(largest)
    }

    /// Packs the low 16 bits of each lane of `self` and of `high` into one word.
    #[inline(always)]
    fn join_low_bits(self, high: Self) -> Self {
        let mut words = self.bits();
        let high = high.bits();
        for lane in 0..LANES {
            words[lane] = (words[lane] & 0xffff) | (high[lane] << 16);
        }
        Self::from_bits(words)
    }

    /// The low 16 bits of each lane.
    #[inline(always)]
    fn low_16_bits(self) -> HalfPacket {
        let bits = self.bits();
        let mut halves = [0; LANES];
        for lane in 0..LANES {
            halves[lane] = bits[lane] as u16;
        }
        halves
    }

    /// The low byte of each lane.
    #[inline(always)]
    fn low_8_bits(self) -> [u8; LANES] {
        let bits = self.bits();
        let mut bytes = [0; LANES];
        for lane in 0..LANES {
            bytes[lane] = bits[lane] as u8;
        }
        bytes
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        let mut packet = self.packet();
        for value in &mut packet {
            *value = value.sqrt();
        }
        Self::load(&packet)
    }

    #[inline(always)]
    fn widen(halves: HalfPacket) -> Self {
        let mut packet = [0.0; LANES];
        for lane in 0..LANES {
            packet[lane] = f32::from_bits(u32::from(halves[lane]) << 16);
        }
        Self::load(&packet)
    }

    /// Rounds to the nearest bf16, and a tie to the even one.
    #[inline(always)]
    fn narrow(self) -> HalfPacket {
        // Rounding could carry a NaN's bits over into a zero, and cutting them off could leave an infinity.
        const QUIET: u32 = 1 << 22;
        let packet = self.packet();
        let mut halves = [0; LANES];
        for lane in 0..LANES {
            let bits = packet[lane].to_bits();
            let is_odd = (bits >> 16) & 1;
            let rounded = bits.wrapping_add(0x7fff + is_odd);
            let kept = if packet[lane].is_nan() { bits | QUIET } else { rounded };
            halves[lane] = (kept >> 16) as u16;
        }
        halves
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let mut packet = self.packet();
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                packet[lane] += packet[lane + half];
            }
        }
        packet[0]
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        let mut packet = self.packet();
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                packet[lane] = if packet[lane] > packet[lane + half] { packet[lane] } else { packet[lane + half] };
            }
        }
        packet[0]
    }

    /// The largest of lanes that are magnitudes, or a NaN if any is one.
    #[inline(always)]
    fn largest_magnitude(self) -> f32 {
        let mut largest = 0;
        for bits in self.bits() {
            largest = largest.max(bits);
        }
        f32::from_bits(largest)
    }

    /// For lanes that are at most zero, returns two factors of `exp(self)`, so that the caller can fuse their product
    /// with a sum. `series` is [`FINE_SERIES`] or [`COARSE_SERIES`].
    #[inline(always)]
    fn exp_factors<const TERMS: usize>(self, series: [f32; TERMS]) -> (Self, Self) {
        let x = Self::splat(-EXP_LIMIT).max(self);
        let rounded = x.mul_add(Self::splat(LOG2_E), Self::splat(EXPONENT_ROUNDER));
        let fraction = x.mul_add(Self::splat(LOG2_E), Self::splat(EXPONENT_ROUNDER) - rounded);
        let mut power = Self::splat(series[0]);
        for &coefficient in &series[1..] {
            power = power.mul_add(fraction, Self::splat(coefficient));
        }
        (rounded.shift_to_exponent(), power)
    }

    /// Returns `(2ⁿ, q)` such that `exp(self) = 2ⁿ · (1 + q)`.
    #[inline(always)]
    fn exp_parts(self) -> (Self, Self) {
        // Here ln 2 is split so that n times the first part is exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        let x = Self::splat(EXP_LIMIT).min(Self::splat(-EXP_LIMIT).max(self));
        let rounded = x.mul_add(Self::splat(LOG2_E), Self::splat(EXPONENT_ROUNDER));
        let n = rounded - Self::splat(EXPONENT_ROUNDER);
        let r = n.mul_add(Self::splat(-LN_2[0]), x);
        let r = n.mul_add(Self::splat(-LN_2[1]), r);
        // Horner's rule sums the Taylor series of (exp(r) − 1) / r.
        let series = r.mul_add(Self::splat(1.0 / 720.0), Self::splat(1.0 / 120.0));
        let series = series.mul_add(r, Self::splat(1.0 / 24.0)).mul_add(r, Self::splat(1.0 / 6.0));
        let series = series.mul_add(r, Self::splat(0.5)).mul_add(r, Self::splat(1.0));
        (rounded.shift_to_exponent(), series * r)
    }

    #[inline(always)]
    fn exp(self) -> Self {
        let (power, fraction) = self.exp_parts();
        power.mul_add(fraction, power)
    }

    #[inline(always)]
    fn sigmoid(self) -> Self {
        Self::splat(1.0) / (Self::splat(1.0) + (Self::splat(0.0) - self).exp())
    }

    /// This works from `exp(2x) − 1`, which keeps its precision near zero.
    #[inline(always)]
    fn tanh(self) -> Self {
        let (power, fraction) = (self + self).exp_parts();
        let grown = power.mul_add(fraction, power - Self::splat(1.0));
        grown / (grown + Self::splat(2.0))
    }
}

#[cold]
fn padded(values: &[f32]) -> Packet {
    let mut packet = [0.0; LANES];
    packet[..values.len()].copy_from_slice(values);
    packet
}

/// Adds the products of the `N` integers in each word of `a` and of `b` to the integer in that word of `sums`.
#[inline(always)]
fn dot<T: bytemuck::Pod + Into<i32>, const N: usize>(a: Packet, b: Packet, sums: Packet) -> Packet {
    let a: &[T] = bytemuck::must_cast_slice(&a);
    let b: &[T] = bytemuck::must_cast_slice(&b);
    let mut sums: [i32; LANES] = bytemuck::must_cast(sums);
    for (lane, sum) in sums.iter_mut().enumerate() {
        for index in N * lane..N * (lane + 1) {
            // Only a stretch that is not finite can wrap, and its scale overrules the sum.
            *sum = sum.wrapping_add(a[index].into() * b[index].into());
        }
    }
    bytemuck::must_cast(sums)
}

/// Defines a [`Vector`] as an array of registers, from one intrinsic per operation. Items after those replace the
/// trait's own.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! vector {
    ($name:ident([$register:ty; $count:literal]) {
        tile: $tile:expr, splat: $splat:expr, add: $add:expr, sub: $sub:expr, mul: $mul:expr, div: $div:expr,
        max: $max:expr, min: $min:expr, zip_low: $zip_low:expr, zip_high: $zip_high:expr,
        mul_add: |$a:ident, $b:ident, $c:ident| $mul_add:expr,
        $($unary:ident: |$x:ident| $result:expr,)*
    } $($item:item)*) => {
        #[derive(Clone, Copy)]
        pub(in crate::backend::cpu) struct $name([$register; $count]);

        impl std::ops::Add for $name {
            type Output = $name;
            vector!(@binary add, $count, $add);
        }

        impl std::ops::Sub for $name {
            type Output = $name;
            vector!(@binary sub, $count, $sub);
        }

        impl std::ops::Mul for $name {
            type Output = $name;
            vector!(@binary mul, $count, $mul);
        }

        impl std::ops::Div for $name {
            type Output = $name;
            vector!(@binary div, $count, $div);
        }

        impl super::vector::Vector for $name {
            const TILE: super::tile_shape::TileShape = $tile;

            vector!(@binary max, $count, $max);
            vector!(@binary min, $count, $min);
            vector!(@binary zip_low, $count, $zip_low);
            vector!(@binary zip_high, $count, $zip_high);

            #[inline(always)]
            fn splat(value: f32) -> Self {
                // SAFETY: this type is only used where its instructions were detected.
                Self([unsafe { $splat(value) }; $count])
            }

            #[inline(always)]
            fn load(packet: &super::packet::Packet) -> Self {
                // SAFETY: both are sixteen floats.
                Self(unsafe { std::mem::transmute::<super::packet::Packet, [$register; $count]>(*packet) })
            }

            #[inline(always)]
            fn packet(self) -> super::packet::Packet {
                // SAFETY: both are sixteen floats.
                unsafe { std::mem::transmute::<[$register; $count], super::packet::Packet>(self.0) }
            }

            #[inline(always)]
            fn mul_add(mut self, factor: Self, addend: Self) -> Self {
                for index in 0..$count {
                    let $a = self.0[index];
                    let $b = factor.0[index];
                    let $c = addend.0[index];
                    // SAFETY: this type is only used where its instructions were detected.
                    self.0[index] = unsafe { $mul_add };
                }
                self
            }

            $(
                #[inline(always)]
                fn $unary(mut self) -> Self {
                    for index in 0..$count {
                        let $x = self.0[index];
                        // SAFETY: this type is only used where its instructions were detected.
                        self.0[index] = unsafe { $result };
                    }
                    self
                }
            )*

            $($item)*
        }
    };
    (@dot $method:ident, $count:literal, $separate:expr, $fused:expr) => {
        #[inline(always)]
        fn $method<const FUSED: bool>(self, weights: Self, mut sums: Self) -> Self {
            for index in 0..$count {
                let values = self.0[index];
                let weights = weights.0[index];
                let sum = sums.0[index];
                // SAFETY: this type, and the fused form, are only used where their instructions were detected.
                sums.0[index] = unsafe { if FUSED { $fused(values, weights, sum) } else { $separate(values, weights, sum) } };
            }
            sums
        }
    };
    (@binary $method:ident, $count:literal, $intrinsic:expr) => {
        #[inline(always)]
        fn $method(mut self, other: Self) -> Self {
            for index in 0..$count {
                // SAFETY: this type is only used where its instructions were detected.
                self.0[index] = unsafe { $intrinsic(self.0[index], other.0[index]) };
            }
            self
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use vector;
