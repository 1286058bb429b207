//! Intel's matrix unit: eight registers of 16 rows by 64 bytes, and the instructions that multiply them.
//!
//! Rust has no stable intrinsics for it, and the compiler never touches these registers itself.

use std::arch::asm;
use std::arch::x86_64::*;
use std::marker::PhantomData;
use std::sync::LazyLock;

use super::packet::{LANES, Packet};

/// The registers come in three groups: 0 to 3 are sums, 4 and 5 the left operand, and 6 and 7 the right one.
const FIRST_LEFT: usize = 4;
const FIRST_RIGHT: usize = 6;

/// Whether the processor has the unit, and the system lets this process use it.
pub(super) fn is_usable() -> bool {
    static IS_USABLE: LazyLock<bool> = LazyLock::new(|| {
        const BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        __cpuid_count(7, 0).edx & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8 && is_granted()
    });
    *IS_USABLE
}

/// Linux saves the registers only for a process that has asked. See its `Documentation/arch/x86/xstate.rst`.
#[cfg(target_os = "linux")]
fn is_granted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes no pointer, and changes only what this process may execute.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_granted() -> bool {
    false
}

/// The operand of `ldtilecfg`.
#[derive(Default)]
#[repr(C, align(64))]
struct Shapes {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

/// This thread's registers, shaped for products of `steps` steps at a time. Dropping it frees them.
pub(in crate::backend::cpu) struct Amx {
    steps: usize,
    _on_this_thread: PhantomData<*const ()>,
}

impl Amx {
    pub fn new(steps: usize) -> Amx {
        assert!(is_usable() && (1..=LANES).contains(&steps));
        let mut shapes = Shapes { palette: 1, ..Shapes::default() };
        shapes.rows[..8].fill(LANES as u8);
        shapes.row_bytes[..8].fill(size_of::<Packet>() as u16);
        shapes.row_bytes[FIRST_LEFT..FIRST_RIGHT].fill((steps * size_of::<f32>()) as u16);
        shapes.rows[FIRST_RIGHT..8].fill(steps as u8);
        // SAFETY: the unit was detected, and these shapes are within its first palette.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &shapes, options(nostack, readonly, preserves_flags)) };
        Amx { steps, _on_this_thread: PhantomData }
    }

    #[inline(always)]
    pub fn clear<const REGISTER: usize>(&self) {
        // SAFETY: the registers are configured while `self` lives.
        unsafe { asm!("tilezero tmm{}", const REGISTER, options(nostack, nomem, preserves_flags)) };
    }

    /// Loads sums or a left operand, from 16 packets that are `stride` apart.
    #[inline(always)]
    pub fn load<const REGISTER: usize>(&self, packets: &[Packet], stride: usize) {
        let start = packets[..=(LANES - 1) * stride].as_ptr();
        // SAFETY: as above, and the slice holds every row.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {}]",
                const REGISTER, in(reg) start, in(reg) stride * size_of::<Packet>(),
                options(nostack, readonly, preserves_flags),
            );
        }
    }

    /// Loads a right operand, with the hint that it should not push the left one out of the first-level cache.
    #[inline(always)]
    pub fn stream<const REGISTER: usize>(&self, panel: &[Packet]) {
        const { assert!(REGISTER >= FIRST_RIGHT) };
        let start = panel[..self.steps].as_ptr();
        // SAFETY: as above.
        unsafe {
            asm!(
                "tileloaddt1 tmm{}, [{} + {}]",
                const REGISTER, in(reg) start, in(reg) size_of::<Packet>(),
                options(nostack, readonly, preserves_flags),
            );
        }
    }

    #[inline(always)]
    pub fn store<const REGISTER: usize>(&self, packets: &mut [Packet], stride: usize) {
        let start = packets[..=(LANES - 1) * stride].as_mut_ptr();
        // SAFETY: as above.
        unsafe {
            asm!(
                "tilestored [{} + {}], tmm{}",
                in(reg) start, in(reg) stride * size_of::<Packet>(), const REGISTER,
                options(nostack, preserves_flags),
            );
        }
    }

    /// Adds `LEFT · RIGHT` to `SUMS`: signed times unsigned bytes into integers, or else bf16 into floats.
    #[inline(always)]
    pub fn multiply_add<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&self, in_bytes: bool) {
        macro_rules! issue {
            ($name:literal) => {
                // SAFETY: the registers are configured while `self` lives, with shapes that agree.
                unsafe {
                    asm!(
                        concat!($name, " tmm{}, tmm{}, tmm{}"),
                        const SUMS, const LEFT, const RIGHT,
                        options(nostack, nomem, preserves_flags),
                    )
                }
            };
        }
        if in_bytes { issue!("tdpbsud") } else { issue!("tdpbf16ps") }
    }

    /// Copies `words` to the start of `target`, and fills the rest of the last packet with zeros.
    #[inline(always)]
    pub fn stage(&self, words: &[f32], target: &mut [Packet]) {
        for (words, target) in words.chunks(LANES).zip(target) {
            let mask = u16::MAX >> (LANES - words.len());
            // SAFETY: AMX comes with AVX-512, and the mask covers only `words`.
            *target = bytemuck::must_cast(unsafe { _mm512_maskz_loadu_ps(mask, words.as_ptr()) });
        }
    }
}

impl Drop for Amx {
    fn drop(&mut self) {
        // SAFETY: the unit was detected.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}
