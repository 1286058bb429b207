//! Finds out what this build and this machine can run, and checks every kernel: what `gcnn doctor` reports.

mod operations;
mod probes;

use probes::Probe;
use serde::Serialize;

use crate::backend::cuda::{self, ARCHITECTURES, Gpu, Guest};
use crate::backend::{self, Device, DeviceInfo, Engine, Kernels, Options};
use crate::bench::agreement::{reference_options, tolerance};
use crate::error::{Error, Result};

/// One kernel variant beside the CPU backend.
#[derive(Debug, Serialize)]
pub struct Check {
    /// The variant or family, and what it computed.
    pub name: String,
    /// The device, as `cpu` or `cuda:N`.
    pub device: String,
    /// Infinite if the kernel did not run, or gave something that is not a number.
    pub error: f64,
    /// The largest error that rounding explains.
    pub tolerance: f64,
    /// Whether the error is within that.
    pub ok: bool,
    /// Why it did not run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// The GPU kernels that it launched.
    #[serde(skip)]
    pub launched: Vec<String>,
    /// Whether it faulted, after which this process can use no GPU.
    #[serde(skip)]
    pub is_fatal: bool,
    /// Whether it is among a GPU's portable kernels.
    #[serde(skip)]
    pub is_portable: bool,
}

/// What a machine has.
#[derive(Debug, Serialize)]
pub struct Survey {
    /// The crate's version.
    pub version: &'static str,
    /// Those of the CUDA kernels in this build.
    pub architectures: &'static str,
    /// Whether this is a release build.
    pub optimized: bool,
    /// The CPU, then each GPU.
    pub devices: Vec<DeviceInfo>,
    /// Why no GPU can be used, if none can.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_gpu: Option<String>,
}

impl Survey {
    /// Looks at the build and the devices.
    pub fn take(threads: Option<usize>) -> Result<Survey> {
        let cpu = Options { device: Device::Cpu, threads, ..Options::default() };
        let mut devices = vec![backend::probe(&cpu)?.device().clone()];
        let no_gpu = cuda::survey().map(|gpus| devices.extend(gpus)).err().map(|error| error.to_string());
        let version = env!("CARGO_PKG_VERSION");
        let optimized = !cfg!(debug_assertions);
        Ok(Survey { version, architectures: ARCHITECTURES, optimized, devices, no_gpu })
    }

    /// The devices that `device` stands for: for `auto`, the CPU and every GPU.
    pub fn chosen(&self, device: Device) -> Vec<Device> {
        let found = self.devices.iter().filter_map(|info| info.device.parse().ok());
        if device == Device::Auto { found.collect() } else { vec![device] }
    }
}

/// Checks each variant on `options.device`, the portable ones first, and hands over each result as it comes. It stops
/// at one that is fatal.
pub fn examine(options: &Options, mut report: impl FnMut(Check) -> Result<()>) -> Result<()> {
    let is_cpu = options.device == Device::Cpu;
    let mut seen = Vec::new();
    // The portable kernels of a CPU are the reference.
    for kernels in (!is_cpu).then_some(Kernels::Portable).into_iter().chain([options.kernels]) {
        let family = Options { kernels, ..options.clone() };
        let engine = backend::probe(&family)?;
        if is_cpu {
            seen.push(backend::probe(&reference_options(engine.device(), options.threads))?.device().kernels);
        }
        let variants: Vec<_> = engine.variants().into_iter().filter(|variant| !seen.contains(variant)).collect();
        seen.extend(&variants);

        let mut runs: Vec<_> = variants.iter().map(|&variant| (Some(variant), &Probe::TILED[..])).collect();
        if is_cpu {
            // Here a variant is an instruction set, for which every kernel is compiled.
            runs.extend(variants.iter().map(|&variant| (Some(variant), &Probe::UNTILED[..])));
        } else if !variants.is_empty() {
            runs.push((None, &Probe::UNTILED));
        }
        for (variant, probes) in runs {
            let options = Options { variant: variant.map(str::to_owned), ..family.clone() };
            for check in probes.iter().filter_map(|&probe| check(probe, &options, engine.device())) {
                let is_fatal = check.is_fatal;
                report(check)?;
                if is_fatal {
                    return Ok(());
                }
            }
        }
    }
    match options.device {
        Device::Cuda(index) => {
            [check_operations, check_peak].iter().try_for_each(|check| report(check(index, options)?))
        }
        Device::Auto | Device::Cpu => Ok(()),
    }
}

fn check_operations(index: usize, options: &Options) -> Result<Check> {
    let info = backend::probe(options)?.device().clone();
    let mut guest = Guest::open(index, options)?;
    let worst = operations::cases()?.iter().try_fold(0.0, |worst, case| Ok(case.error(&mut guest)?.max(worst)));
    Ok(Check::new("operations on borrowed memory", worst, tolerance(&info), guest.launched_kernels(), options, &info))
}

fn check_peak(index: usize, options: &Options) -> Result<Check> {
    let info = backend::probe(options)?.device().clone();
    let outcome = Gpu::open(index, options)?.check_peak();
    let launched = outcome.as_ref().map(|(_, kernels)| kernels.clone()).unwrap_or_default();
    Ok(Check::new(
        "peak of the tensor cores",
        outcome.map(|(error, _)| error),
        tolerance(&info),
        launched,
        options,
        &info,
    ))
}

/// `None` if the device has no such kernel.
fn check(probe: Probe, options: &Options, info: &DeviceInfo) -> Option<Check> {
    let engine = probe.engine(options);
    // On a CPU, the variant decides what precision `auto` is.
    let tolerance = tolerance(engine.as_ref().map_or(info, Engine::device));
    let mut launched = Vec::new();
    let compare = || {
        let mut engine = engine?;
        if !probe.applies(&mut engine)? {
            return Ok(None);
        }
        let expected = probe.run(&mut probe.engine(&reference_options(info, options.threads))?)?;
        let error = probe.run(&mut engine)?.error(&expected);
        launched = engine.launched_kernels();
        Ok::<_, Error>(Some(error))
    };
    let result = compare().transpose()?;
    Some(Check::new(&probe.name(), result, tolerance, launched, options, info))
}

impl Check {
    fn new(
        name: &str,
        result: Result<f64>,
        tolerance: f64,
        launched: Vec<String>,
        options: &Options,
        info: &DeviceInfo,
    ) -> Check {
        let error = *result.as_ref().unwrap_or(&f64::INFINITY);
        Check {
            name: format!("{} {name}", options.variant.as_deref().unwrap_or(info.kernels)),
            device: info.device.clone(),
            error,
            tolerance,
            ok: error <= tolerance,
            launched,
            is_fatal: result.is_err() && backend::probe(options).is_err(),
            failure: result.err().map(|error| error.to_string()),
            is_portable: options.kernels == Kernels::Portable && options.device != Device::Cpu,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variant_is_judged_by_its_own_precision() {
        let options = Options { device: Device::Cpu, variant: Some("plain".into()), ..Options::default() };
        let fastest = DeviceInfo { precision: "bf16", ..backend::probe(&options).unwrap().device().clone() };
        assert_eq!(check(Probe::FewTokens, &options, &fastest).unwrap().tolerance, 1e-3);
    }
}
