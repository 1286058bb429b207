//! `gcnn bench peak`.

use gcnn::bench::contest::{merged, setting};
use gcnn::bench::{Peak, peak, probe};
use gcnn::{Options, Result};
use serde_json::json;

use super::{describe_setting, seconds};
use crate::cli::device::announce;
use crate::cli::output::Output;
use crate::cli::table::rounded;

/// Measure the device's limits: multiply-adds that wait for nothing, and moving memory
#[derive(clap::Args)]
pub(super) struct Args {
    /// Take the best of this long for each
    #[arg(long, value_name = "S", default_value_t = 1.0, value_parser = seconds)]
    seconds: f64,
    #[command(flatten)]
    device: Options,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let device = probe(&args.device)?.device().clone();
    announce(&device);
    let Peak { flops_per_second, bytes_per_second } = peak(&args.device, args.seconds)?;
    let tflops = flops_per_second / 1e12;
    let record =
        merged(json!({"bench": "peak", "tflops": tflops, "bytes_per_second": bytes_per_second}), setting(&device));
    let rates =
        format!("{} TFLOP/s of arithmetic, {} GB/s of memory", rounded(tflops), rounded(bytes_per_second / 1e9));
    output.result(&record, format!("{}\n{rates}", describe_setting(&record)))
}
