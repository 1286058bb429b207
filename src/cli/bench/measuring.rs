//! What the benchmarks share: their flags, their peers, and where their records go.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use gcnn::bench::contest::contest;
use gcnn::bench::peer::{Assignment, Library, Peer, Trial};
use gcnn::bench::{Budget, Contender};
use gcnn::{DeviceInfo, Error, Result};
use serde_json::Value;

use super::{positive, report, seconds};
use crate::cli::output::{Output, note};
use crate::cli::table::duration;

/// A device's limits are each the best within this time, or within `--seconds` if that is less.
const PEAK_SECONDS: f64 = 0.5;

#[derive(clap::Args)]
#[command(next_help_heading = "Measuring")]
pub(super) struct MeasuringArgs {
    /// Time each contender for this long, after warming up for a fifth as long; an interval needs six runs
    #[arg(long, value_name = "S", default_value_t = 3.0, value_parser = seconds)]
    seconds: f64,
    /// Time exactly N runs instead
    #[arg(long, value_name = "N", value_parser = positive())]
    pub repeats: Option<usize>,
    /// Warm up with exactly N runs instead
    #[arg(long, value_name = "N")]
    pub warmup: Option<usize>,
    /// Take turns with these libraries, at the same work
    #[arg(long, value_name = "LIBRARY,…", value_enum, value_delimiter = ',')]
    beside: Vec<Library>,
    /// Try only these forms of the peer: modes or globs, such as eager or 'compile*-bf16' [default: all]
    #[arg(long, value_name = "FORM,…", value_delimiter = ',', requires = "beside")]
    forms: Vec<String>,
    /// Give up a form that takes longer than this to compile, or to run once
    #[arg(long, value_name = "S", default_value_t = 900.0, value_parser = seconds)]
    form_limit: f64,
    /// Write the records, the tables and the plots into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

/// One command's measurements.
pub(super) struct Measuring<'a> {
    args: &'a MeasuringArgs,
    output: &'a mut Output,
    records: Vec<Value>,
}

impl<'a> Measuring<'a> {
    pub fn new(args: &'a MeasuringArgs, output: &'a mut Output) -> Result<Measuring<'a>> {
        if let Some(folder) = &args.out {
            fs::create_dir_all(folder).map_err(Error::io(folder))?;
        }
        Ok(Measuring { args, output, records: Vec::new() })
    }

    fn budget(&self) -> Budget {
        let MeasuringArgs { warmup, repeats, seconds, .. } = *self.args;
        Budget { warmup, repeats, seconds }
    }

    pub fn peak_seconds(&self) -> f64 {
        if self.args.repeats == Some(1) { 0.0 } else { PEAK_SECONDS.min(self.args.seconds) }
    }

    /// Starts each library of `--beside`, for one model or kernel at a time.
    pub fn start_peers(&self, device: &DeviceInfo) -> Result<Vec<Peer>> {
        let limit = Duration::from_secs_f64(self.args.form_limit);
        self.args.beside.iter().map(|&library| Peer::start(library, device, self.budget(), limit)).collect()
    }

    /// Has each peer find its fastest form for the work of `ours`, which is only described if there is a peer.
    pub fn assign<C: Contender>(
        &self,
        peers: &mut [Peer],
        ours: &mut C,
        describe: fn(&mut C) -> Result<Assignment>,
    ) -> Result<()> {
        if peers.is_empty() {
            return Ok(());
        }
        let assignment = describe(ours)?;
        let tell = |Trial { form, seconds, failure, .. }: &Trial| {
            note(format_args!("peer, {form}: {}", seconds.map(duration).or(failure.clone()).unwrap_or_default()));
        };
        peers.iter_mut().try_for_each(|peer| peer.take_on(&assignment, &self.args.forms, ours, &tell))
    }

    /// Times our contenders in turns with the peers. The records come in that order.
    pub fn time<'p>(
        &self,
        ours: &mut [impl Contender],
        peers: impl IntoIterator<Item = &'p mut Peer>,
    ) -> Result<Vec<Value>> {
        let mut all: Vec<&mut dyn Contender> = ours.iter_mut().map(|own| own as _).collect();
        all.extend(peers.into_iter().map(|peer| peer as &mut dyn Contender));
        contest(&mut all, self.budget())
    }

    /// Keeps records for the report. With `--json` it prints them now, so that a later failure loses none.
    pub fn add(&mut self, records: Vec<Value>) -> Result<()> {
        if self.output.json {
            records.iter().try_for_each(|record| self.output.record(record))?;
            self.output.flush()?;
        }
        self.records.extend(records);
        Ok(())
    }

    /// Reports what has been measured, even if the `outcome` is a failure. Files are named after the benchmark.
    pub fn finish(self, name: &str, outcome: Result<()>) -> Result<()> {
        if self.records.is_empty() {
            return outcome;
        }
        let reported = report::deliver(&self.records, name, self.args.out.as_deref(), self.output);
        let saved = self.args.out.as_ref().map_or(Ok(()), |folder| {
            let path = folder.join(format!("{name}.jsonl"));
            let lines: String = self.records.iter().map(|record| format!("{record}\n")).collect();
            fs::write(&path, lines).map_err(Error::io(&path))
        });
        outcome.and(saved).and(reported)
    }
}
