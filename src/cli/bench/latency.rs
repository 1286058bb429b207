//! `gcnn bench latency`: measures each model in each case.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use gcnn::bench::latency::{Case, MARKERS, random_model};
use gcnn::bench::peer::Peer;
use gcnn::bench::{Size, probe};
use gcnn::{Error, Layers, Result};

use super::comparison::{Comparison, Row};
use super::{BudgetArgs, positive, setting, with_setting};
use crate::cli::device::{DeviceArgs, announce_without_table};
use crate::cli::errors::ensure;
use crate::cli::output::{Output, note};
use crate::cli::subject::Subject;
use crate::cli::table::duration;

const EXAMPLES: &str = "\
Examples:
  gcnn bench latency --out latency                    the paper's Table 4, a sentence, a token and a plot
  gcnn bench latency --peer pytorch.jsonl             beside PyTorch and cuDNN
  gcnn bench latency runs/gcnn runs/lstm --length 10,100,1000 --batch 1,32
  gcnn bench latency --cases sentence,token --vocab-size 10000 --seconds 0.5";

const SWEEP_LENGTHS: [usize; 5] = [5, 20, 80, 320, 1280];

/// Compare how soon GCNNs and LSTMs score a text
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// Presets or models' folders; a model is timed in its shape, with random weights
    #[arg(value_name = "PRESET|MODEL", default_values = ["gcnn-8b", "gcnn-9", "lstm-2048"])]
    models: Vec<PathBuf>,
    /// What to measure [default: all; with --length or --batch, the sweep]
    #[arg(long, value_enum, value_name = "CASE,…", value_delimiter = ',')]
    cases: Vec<Case>,
    /// The sweep's sequence lengths [default: 5,20,80,320,1280]
    #[arg(long, value_name = "N,…", value_delimiter = ',', value_parser = positive())]
    length: Vec<usize>,
    /// The sweep's batch sizes [default: 1]
    #[arg(long, value_name = "N,…", value_delimiter = ',', value_parser = positive())]
    batch: Vec<usize>,
    /// Words in every model's vocabulary; cutoffs are fitted to it [default: each model's own]
    #[arg(long, value_name = "N")]
    vocab_size: Option<usize>,
    /// Add the PyTorch peer's results, from its JSON Lines
    #[arg(long, value_name = "FILE")]
    peer: Option<PathBuf>,
    /// Write the tables as latency.md, and the plot of latency against length as latency.svg
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    budget: BudgetArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

struct Entrant {
    subject: Subject,
    is_lstm: bool,
    /// Whether it is a preset as it stands, to which the paper's figures may apply.
    is_preset: bool,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let jobs = args.jobs()?;
    let mut entrants = args.models.iter().map(|model| args.entrant(model)).collect::<Result<Vec<_>>>()?;
    // The LSTMs go first, so that each GCNN's lead is known as soon as it is measured.
    entrants.sort_by_key(|entrant| !entrant.is_lstm);
    let mut peer = args.peer.as_deref().map(Peer::open).transpose()?.unwrap_or_default();
    let options = args.device.options();
    let info = probe(&options)?.device().clone();
    if let Some(path) = args.peer.as_ref().filter(|_| !peer.keep_like(&info.device)) {
        return Err(Error::file(path, format!("has no latency that was measured on a device like {}", info.device)));
    }
    if let Some(folder) = &args.out {
        fs::create_dir_all(folder).map_err(Error::io(folder))?;
    }
    announce_without_table(&info);

    let mut comparison = Comparison::new(peer);
    for Entrant { subject: Subject { name, config, vocab_size, .. }, is_lstm, is_preset } in entrants {
        let mut model = random_model(config.clone(), vocab_size, &options)?;
        for &(case, size) in &jobs {
            let timing = case.measure(&mut model, size, args.budget.budget())?;
            let published = case.published(&name).filter(|_| is_preset);
            let row = Row { model: name.clone(), is_lstm, case, size, timing, published };
            if output.json {
                let mut record = comparison.record(&row);
                record["vocab_size"] = vocab_size.into();
                record["shape"] = serde_json::json!(config);
                output.record(&with_setting(record, &info))?;
                output.flush()?;
            } else {
                note(format_args!("{name}, {} × {} tokens: {}", size.batch, size.length, duration(timing.median)));
            }
            comparison.push(row);
        }
    }

    let text = format!("{}\n\n{}", setting(&info), comparison.tables());
    // The files come second, so that a failure to write them does not lose the measurements.
    if !output.json {
        output.line(&text).and_then(|()| output.flush())?;
    }
    if let Some(folder) = &args.out {
        let tables = folder.join("latency.md");
        fs::write(&tables, text + "\n").map_err(Error::io(&tables))?;
        comparison.chart(&info.name).save(&folder.join("latency.svg"))?;
    }
    Ok(())
}

impl Args {
    fn jobs(&self) -> Result<Vec<(Case, Size)>> {
        let sweeps = !(self.length.is_empty() && self.batch.is_empty());
        let is_chosen = |&case: &Case| self.cases.contains(&case) || (!sweeps && self.cases.is_empty());
        let cases = Case::value_variants().iter().copied().filter(is_chosen);
        let mut jobs: Vec<_> = cases.filter_map(|case| Some((case, case.size()?))).collect();
        if sweeps || is_chosen(&Case::Sweep) {
            let lengths = ascending(&self.length, &SWEEP_LENGTHS);
            for batch in ascending(&self.batch, &[1]) {
                jobs.extend(lengths.iter().map(|&length| (Case::Sweep, Size { batch, length })));
            }
        }
        jobs.iter().try_for_each(|(_, size)| size.check())?;
        Ok(jobs)
    }

    fn entrant(&self, model: &Path) -> Result<Entrant> {
        let mut subject = Subject::open(model)?;
        let vocab_size = self.vocab_size.unwrap_or(subject.vocab_size);
        ensure!(vocab_size > MARKERS, "--vocab-size must be above {MARKERS}: it includes that many markers");
        let is_preset = subject.preset.is_some() && vocab_size == subject.vocab_size;
        subject.vocab_size = vocab_size;
        subject.config.fit_cutoffs(vocab_size);
        Ok(Entrant { is_lstm: matches!(subject.config.layers, Layers::Lstm(_)), is_preset, subject })
    }
}

fn ascending(given: &[usize], default: &[usize]) -> Vec<usize> {
    let values = if given.is_empty() { default } else { given };
    BTreeSet::from_iter(values.iter().copied()).into_iter().collect()
}
