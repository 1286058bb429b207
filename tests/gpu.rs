//! The numerical suite on the first GPU, once for each family of kernels that it runs. A test's name starts with its
//! family, `portable::` or `hopper::`.
//!
//! Without a usable device every test is ignored, or fails if `GCNN_REQUIRE_CUDA=1`.

#[expect(dead_code, reason = "the oracle's own tests run in the CPU binary")]
mod suite;

use std::process::ExitCode;

use gcnn::{Device, Kernels};
use libtest_mimic::Arguments;
use suite::Platform;

const DEVICE: Device = Device::Cuda(0);

fn main() -> ExitCode {
    let arguments = Arguments::from_args();
    let open = |kernels| Platform::open(DEVICE, kernels).map_err(|error| format!("no usable GPU: {error}"));
    let portable = open(Kernels::Portable);
    let mut hopper = open(Kernels::Auto);
    if let (Ok(portable), Ok(hopper)) = (&portable, &mut hopper) {
        hopper.variants.retain(|variant| portable.variants.iter().all(|other| other.0.variant != variant.0.variant));
    }
    let has_hopper = hopper.as_ref().map_or(portable.is_ok(), |hopper| !hopper.variants.is_empty());

    let mut trials = suite::trials("portable", DEVICE, portable);
    if has_hopper {
        trials.extend(suite::trials("hopper", DEVICE, hopper));
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
