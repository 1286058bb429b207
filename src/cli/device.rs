//! The flags of every command that computes.

use std::path::{Path, PathBuf};

use clap::builder::RangedU64ValueParser;
use gcnn::{Description, Device, DeviceInfo, Kernels, Model, Options, Precision, Result, TuningInfo};

use crate::cli::output::note;

const MAX_THREADS: u64 = 1024;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Device")]
pub(super) struct DeviceArgs {
    #[command(flatten)]
    hardware: HardwareArgs,
    /// Pick a GPU's kernels by this table, which `gcnn tune` wrote
    #[arg(long, value_name = "FILE")]
    tuning: Option<PathBuf>,
}

/// The flags of the commands that have no use for a tuning table.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Device")]
pub(super) struct HardwareArgs {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value_t)]
    device: Device,
    /// The number format of matrix products
    #[arg(long, value_enum, default_value_t)]
    precision: Precision,
    /// Threads on the CPU [default: one per core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_THREADS))]
    threads: Option<usize>,
    /// The family of kernels
    #[arg(long, value_enum, default_value_t)]
    kernels: Kernels,
}

impl HardwareArgs {
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.device = self.device;
        options.precision = self.precision;
        options.threads = self.threads;
        options.kernels = self.kernels;
        options
    }
}

impl DeviceArgs {
    pub fn options(&self) -> Options {
        let mut options = self.hardware.options();
        options.tuning.clone_from(&self.tuning);
        options
    }

    /// Loads the model in `folder`, which `description` describes, and announces the device.
    pub fn load(&self, description: Description, folder: &Path) -> Result<Model> {
        let model = Model::load_described(description, folder, &self.options())?;
        announce(&model.device());
        Ok(model)
    }
}

/// As [`announce`] for a probe, which is not the model that a tuning table was made for.
pub(super) fn announce_without_table(info: &DeviceInfo) {
    let mut info = info.clone();
    info.tuning = None;
    announce(&info);
}

/// Says on stderr what an engine runs on, and why `auto` did not take a GPU.
pub(super) fn announce(info: &DeviceInfo) {
    let DeviceInfo { device, name, precision, kernels, .. } = info;
    let threads = match info.threads {
        Some(1) => ", 1 thread".to_owned(),
        Some(count) => format!(", {count} threads"),
        None => String::new(),
    };
    let fallback = info.fallback.as_ref().map(|reason| format!("; no GPU: {reason}")).unwrap_or_default();
    note(format_args!("device: {device} ({name}), {precision}, {kernels} kernels{threads}{fallback}"));
    if let Some(TuningInfo { hash, knows_model, is_current, .. }) = &info.tuning {
        let caveat = match (knows_model, is_current) {
            (false, _) => ", made for another model; run gcnn tune on this one",
            (true, false) => ", timed on another build's kernels; run gcnn tune again",
            (true, true) => "",
        };
        note(format_args!("tuning: table {hash}{caveat}"));
    }
}
