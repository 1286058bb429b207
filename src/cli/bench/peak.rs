//! `gcnn bench peak`.

use gcnn::bench::cpu_peak;
use gcnn::{Device, Result};
use serde_json::json;

use super::{seconds, setting, with_setting};
use crate::cli::device::announce;
use crate::cli::errors::ensure;
use crate::cli::output::Output;
use crate::cli::table::rounded;

/// Measure the CPU's limits: multiply-adds in registers, and reading memory
#[derive(clap::Args)]
pub(super) struct Args {
    /// Take the best of this long for each
    #[arg(long, value_name = "S", default_value_t = 1.0, value_parser = seconds)]
    seconds: f64,
    #[command(flatten)]
    device: gcnn::Options,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let options = args.device.clone();
    ensure!(
        matches!(options.device, Device::Auto | Device::Cpu),
        "`bench peak` measures the CPU, not {}",
        options.device
    );
    let peak = cpu_peak(&options, args.seconds)?;
    announce(&peak.info);
    let tflops = peak.flops_per_second / 1e12;
    let bandwidth = peak.bytes_per_second;
    let record = with_setting(json!({ "bench": "peak", "tflops": tflops, "bytes_per_second": bandwidth }), &peak.info);
    let rates = format!("{} TFLOP/s in registers, {} GB/s from memory", rounded(tflops), rounded(bandwidth / 1e9));
    output.result(&record, format!("{}\n{rates}", setting(&peak.info)))
}
