//! `gcnn bench latency`: the paper's comparison of GCNNs with an LSTM (its Table 4), and cases that it lacks.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::ValueEnum;
use gcnn::Result;
use gcnn::bench::job::{Job, Workload, random_model};
use gcnn::bench::{Size, probe};
use serde::Serialize;
use serde_json::{Value, json};

use super::measuring::{Measuring, MeasuringArgs};
use super::positive;
use crate::cli::device::{DeviceArgs, announce_without_table};
use crate::cli::output::{Output, note};
use crate::cli::subject::{Subject, SubjectArgs};

const EXAMPLES: &str = "\
Examples:
  gcnn bench latency --out latency                    the paper's Table 4, a sentence, a token and a plot
  gcnn bench latency --beside pytorch --forms eager   beside PyTorch and cuDNN, without compiling
  gcnn bench latency runs/gcnn runs/lstm --length 10,100,1000 --batch 1,32
  gcnn bench latency --cases sentence,token --vocab-size 10000 --seconds 0.5";

const PAPERS_MODELS: [&str; 3] = ["gcnn-8b", "gcnn-9", "lstm-2048"];
const SWEEP_LENGTHS: [usize; 5] = [5, 20, 80, 320, 1280];

/// Compare how soon GCNNs and LSTMs score a text
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// Presets or models' folders, each timed in its shape as the flags change it, with random weights
    /// [default: gcnn-8b, gcnn-9 and lstm-2048; with a shape flag, as in `bench score`]
    #[arg(value_name = "PRESET|MODEL", conflicts_with = "preset")]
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
    #[command(flatten)]
    subject: SubjectArgs,
    #[command(flatten)]
    measuring: MeasuringArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Case {
    /// 750 sequences of 20 tokens
    Throughput,
    /// One sequence of 15,000 tokens
    Responsiveness,
    /// One sentence of 20 words and its end
    Sentence,
    /// One generated token: a state advances, and gives the whole distribution
    Token,
    /// Every batch size at every length
    Sweep,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let (cases, subjects) = (args.cases()?, args.subjects()?);
    let mut measuring = Measuring::new(&args.measuring, output)?;
    let options = args.device.options();
    let device = probe(&options)?.device().clone();
    announce_without_table(&device);

    let mut entrants = Vec::new();
    for subject in subjects {
        let peers = measuring.start_peers(&device)?;
        entrants.push((random_model(subject.config.clone(), subject.vocab_size, &options)?, peers, subject));
    }
    let measure = |(case, size): (Case, Size)| {
        let workload = if case == Case::Token { Workload::Generating } else { Workload::Scoring };
        let (mut jobs, mut all_peers) = (Vec::new(), Vec::new());
        for (model, peers, subject) in &mut entrants {
            note(format_args!("{}, {} × {} tokens", subject.name, size.batch, size.length));
            let names =
                json!({"bench": "latency", "model": subject.name, "case": case, "paper": case.published(subject)});
            let mut job = Job::new(model, workload, size, names);
            measuring.assign(peers, &mut job, Job::assignment)?;
            jobs.push(job);
            all_peers.extend(peers);
        }
        let records = measuring.time(&mut jobs, all_peers)?;
        measuring.add(records)
    };
    let outcome = cases.into_iter().try_for_each(measure);
    measuring.finish("latency", outcome)
}

impl Args {
    fn subjects(&self) -> Result<Vec<Subject>> {
        match &self.models[..] {
            [] if self.subject.changes_shape() => Ok(vec![self.subject.resolve(None)?]),
            [] => PAPERS_MODELS.iter().map(|name| self.subject.resolve(Some(name.as_ref()))).collect(),
            models => models.iter().map(|model| self.subject.resolve(Some(model))).collect(),
        }
    }

    fn cases(&self) -> Result<Vec<(Case, Size)>> {
        let sweeps = !(self.length.is_empty() && self.batch.is_empty());
        let is_chosen = |&case: &Case| self.cases.contains(&case) || (!sweeps && self.cases.is_empty());
        let named = Case::value_variants().iter().copied().filter(is_chosen);
        let mut cases: Vec<_> = named.filter_map(|case| Some((case, case.size()?))).collect();
        if sweeps || is_chosen(&Case::Sweep) {
            let lengths = ascending(&self.length, &SWEEP_LENGTHS);
            for batch in ascending(&self.batch, &[1]) {
                cases.extend(lengths.iter().map(|&length| (Case::Sweep, Size { batch, length })));
            }
        }
        cases.iter().try_for_each(|(_, size)| size.check())?;
        Ok(cases)
    }
}

impl Case {
    /// `None` for the sweep, whose sizes are the user's.
    fn size(self) -> Option<Size> {
        let (batch, length) = match self {
            Case::Throughput => (750, 20),
            Case::Responsiveness => (1, 15_000),
            Case::Sentence => (1, 21),
            Case::Token => (1, 1),
            Case::Sweep => return None,
        };
        Some(Size { batch, length })
    }

    /// The paper's tokens a second for a preset as it stands, on an unnamed processor and an unnamed GPU of 2016.
    fn published(self, subject: &Subject) -> Option<Value> {
        let preset = subject
            .preset
            .filter(|it| (it.config(), it.vocab_size()) == (subject.config.clone(), subject.vocab_size))?;
        let (cpu, gpu, responsiveness) = match preset.name {
            "lstm-2048" => (169, 45_622, 2282),
            "gcnn-9" => (121, 29_116, 29_116),
            "gcnn-8b" => (179, 45_878, 45_878),
            _ => return None,
        };
        match self {
            Case::Throughput => Some(json!({"cpu": cpu, "gpu": gpu})),
            Case::Responsiveness => Some(json!({"gpu": responsiveness})),
            Case::Sentence | Case::Token | Case::Sweep => None,
        }
    }
}

fn ascending(given: &[usize], default: &[usize]) -> Vec<usize> {
    let values = if given.is_empty() { default } else { given };
    BTreeSet::from_iter(values.iter().copied()).into_iter().collect()
}
