//! The instruction set, the number format and the threads that kernels run on, and how options choose them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::memory::{Memory, Meter};
use super::pool::Pool;
use super::product::arithmetic::Arithmetic;
use super::product::scratch::SCRATCH_PACKETS;
use super::row::{Format, Row};
use super::simd::{self, Isa, Packet, packets_for};
use crate::backend::{DeviceInfo, Kernels, Options};
use crate::error::{Error, Result};
use crate::tape::MAX_WIDTH;

/// The instructions and threads that run kernels.
pub(super) struct Cores {
    pub isa: Isa,
    pub arithmetic: Arithmetic,
    /// The format of activations, which goes with the arithmetic.
    pub format: Format,
    pub pool: Pool,
    zeros: Memory,
    /// The direction of the next recurrent product.
    turn: AtomicBool,
}

impl Cores {
    pub fn new(isa: Isa, arithmetic: Arithmetic, threads: usize, meter: &Arc<Meter>) -> Result<Cores> {
        // The widest row is an LSTM's four gates.
        let zeros = Memory::new(meter, 4 * packets_for(MAX_WIDTH))?;
        Ok(Cores {
            isa: if arithmetic.is_scaled() { isa.for_integers() } else { isa },
            arithmetic,
            format: arithmetic.storage(),
            pool: Pool::new(threads, SCRATCH_PACKETS, meter)?,
            zeros,
            turn: AtomicBool::new(false),
        })
    }

    /// A row of zeros that is long enough for any width.
    pub fn zeros(&self) -> Row<'_> {
        Row { words: self.zero_packets().as_flattened(), format: self.format }
    }

    pub fn zero_packets(&self) -> &[Packet] {
        self.zeros.packets(0..self.zeros.len())
    }

    /// Returns false and true in turn. An LSTM's steps sweep their weights back and forth by it, so that each begins
    /// with those that are still cached.
    pub fn next_turn(&self) -> bool {
        self.turn.fetch_not(Relaxed)
    }

    pub fn describe(&self) -> DeviceInfo {
        DeviceInfo {
            device: "cpu".into(),
            name: simd::processor_name(),
            precision: self.arithmetic.precision().name(),
            kernels: self.isa.name,
            threads: Some(self.pool.threads()),
            driver: None,
            fallback: None,
            tuning: None,
        }
    }
}

pub(super) fn choose(options: &Options) -> Result<(Isa, Arithmetic)> {
    let available = Isa::available();
    let isa = match (&options.variant, options.kernels) {
        (Some(name), _) => {
            let Some(&isa) = available.iter().find(|isa| isa.name == name) else {
                let known = variants().join(", ");
                return Err(Error::Invalid(format!("this CPU has no kernel variant {name:?}: it has {known}")));
            };
            isa
        }
        (None, Kernels::Portable) => Isa::PLAIN,
        (None, Kernels::Auto) => available[0],
    };
    Ok((isa, Arithmetic::of(options.precision, &isa)))
}

pub(super) fn variants() -> Vec<&'static str> {
    Isa::available().iter().map(|isa| isa.name).collect()
}
