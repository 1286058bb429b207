//! The flags of every command that computes.

use std::path::{Path, PathBuf};

use gcnn::{Description, DeviceInfo, Model, Options, Result, TuningInfo};

use crate::cli::output::note;

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct DeviceArgs {
    #[command(flatten)]
    options: Options,
    /// Pick a GPU's kernels by this table, which `gcnn tune` wrote
    #[arg(long, value_name = "FILE", help_heading = "Device")]
    tuning: Option<PathBuf>,
}

impl DeviceArgs {
    pub fn options(&self) -> Options {
        let mut options = self.options.clone();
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
