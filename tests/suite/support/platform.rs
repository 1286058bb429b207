//! The device under test, and the ways in which it can be set up.

use std::fmt;

use gcnn::{Device, Engine, Kernels, Options, Precision};

use super::Design;
use super::compare::Tolerance;

/// A device with one family of kernels.
pub struct Platform {
    /// This setup leaves the choice of kernels to the backend.
    pub automatic: Setup,
    /// Each forces one variant, at one of the precisions that the device has.
    pub variants: Vec<Setup>,
    /// The same at a precision that does not learn.
    pub for_scoring: Vec<Setup>,
    usual: Vec<Setup>,
}

/// Options whose precision is explicit.
#[derive(Clone)]
pub struct Setup(pub Options);

impl Platform {
    pub fn open(device: Device, kernels: Kernels) -> gcnn::Result<Platform> {
        let mut options = Options::default();
        options.device = device;
        options.kernels = kernels;
        options.precision = if device == Device::Cpu { Precision::F32 } else { Precision::Bf16 };
        let names = Engine::new(Design::typical().network()?, &options)?.variants();
        assert!(!names.is_empty(), "{device} lists no variants");
        let automatic = Setup(options);
        let force = |name: &str| automatic.with(|options| options.variant = Some(name.into()));
        let mut variants: Vec<Setup> = names.iter().copied().map(force).collect();
        let mut for_scoring = Vec::new();
        let mut usual = vec![automatic.clone()];
        if device == Device::Cpu {
            let all_in =
                |precision| names.iter().map(move |name| force(name).with(|options| options.precision = precision));
            // A variant that only adds products of integers shares the floats' kernels of another.
            let has_own_floats = |setup: &Setup| {
                !setup.0.variant.as_ref().is_some_and(|name| name.ends_with("vnni") || name.ends_with("dot"))
            };
            variants.extend(all_in(Precision::Bf16));
            variants.retain(has_own_floats);
            variants.extend(all_in(Precision::Int16));
            for_scoring.extend(all_in(Precision::Int8));
            for setup in all_in(Precision::Auto) {
                let chosen = Engine::new(Design::typical().network()?, &setup.0)?.precision();
                usual.push(setup.with(|options| options.precision = chosen));
            }
        }
        Ok(Platform { variants, for_scoring, usual, automatic })
    }

    /// Whether these are Hopper's own kernels.
    pub fn is_hopper(&self) -> bool {
        self.variants.iter().any(|setup| setup.0.variant.as_ref().is_some_and(|name| name.starts_with("sm90")))
    }

    /// What most cases run on. A GPU's variants differ only in their tiles, and are too slow on a simulator for that. A
    /// CPU's have kernels of their own, so each gets every case in the format that it would choose, and the fastest does
    /// in f32 too.
    pub fn usual(&self) -> &[Setup] {
        &self.usual
    }
}

impl Setup {
    pub fn tolerance(&self) -> Tolerance {
        match self.0.precision {
            Precision::F32 => Tolerance::F32,
            Precision::Int16 => Tolerance::INT16,
            Precision::Bf16 => Tolerance::BF16,
            Precision::Int8 => Tolerance::INT8,
            other => panic!("{other:?} has no tolerance"),
        }
    }

    pub fn with(&self, change: impl FnOnce(&mut Options)) -> Setup {
        let mut changed = self.clone();
        change(&mut changed.0);
        changed
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Options { variant, precision, fuse_blocks, branches, threads, .. } = &self.0;
        write!(f, "{} in {precision:?}", variant.as_deref().unwrap_or("automatic kernels"))?;
        if let Some(fused) = fuse_blocks {
            write!(f, ", fuse_blocks = {fused}")?;
        }
        if let Some(forks) = branches {
            write!(f, ", branches = {forks}")?;
        }
        if let Some(threads) = threads {
            write!(f, ", {threads} threads")?;
        }
        Ok(())
    }
}
