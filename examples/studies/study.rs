//! The five studies: which variants each compares, and how it tunes them.

use gcnn::data::Mode;
use gcnn::{Gate, Optimizer};
use serde::Serialize;

use crate::lab::{Lab, Outcome};
use crate::report::{Report, Row};
use crate::variant::{Body, Settings, Variant, share, up_to};
use crate::{Result, latency, search};

/// Rates are chosen with this seed alone.
const FIRST_SEED: u64 = 1;
const GATES: [(&str, Gate); 6] = [
    ("GLU", Gate::Glu),
    ("GTU", Gate::Gtu),
    ("ReLU", Gate::Relu),
    ("Tanh", Gate::Tanh),
    ("bilinear", Gate::Bilinear),
    ("linear", Gate::Linear),
];
/// With weight normalisation, and with clipping.
const AIDS: [(&str, bool, bool); 4] = [
    ("weight normalisation and clipping", true, true),
    ("no weight normalisation", false, true),
    ("no clipping", true, false),
    ("neither", false, false),
];
const OPTIMIZERS: [(&str, Optimizer); 3] =
    [("Nesterov", Optimizer::Nesterov), ("AdamW", Optimizer::AdamW), ("Muon", Optimizer::Muon)];
/// The study of optimisers uses the momentum that suits short runs.
const SHORT_MOMENTUM: f32 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Study {
    /// Six units, each at its best rate
    Gates,
    /// Each of --contexts, at the base model's best rate
    Context,
    /// With and without weight normalisation and clipping, each at its best rate
    Training,
    /// A GCNN and an LSTM, each at its best rate and momentum; they are timed anew on every call
    Lstm,
    /// The paper's blocks, projected blocks and an LSTM, each under three optimisers at its best rate, against time
    Optimizers,
}

/// Which runs are wanted. A change keeps those that are done.
#[derive(clap::Args)]
#[command(next_help_heading = "Scope (free to change)")]
pub struct Scope {
    /// Runs of each variant at its chosen rate
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = up_to(1000))]
    pub seeds: usize,
    /// The mode of all studies but `context`
    #[arg(long, value_enum, default_value_t = Mode::Sentence)]
    pub mode: Mode,
    /// The contexts of `context`, in tokens
    #[arg(long, value_name = "A,B", value_delimiter = ',', default_value = "3,5,9,13,29,61")]
    #[arg(value_parser = up_to(10_000))]
    pub contexts: Vec<usize>,
    /// The modes of `context`
    #[arg(long, value_name = "A,B", value_delimiter = ',', default_value = "sentence,stream")]
    pub context_modes: Vec<Mode>,
    /// The momenta that `lstm` tries on both models
    #[arg(long, value_name = "A,B", value_delimiter = ',', default_value = "0.9,0.99", value_parser = share)]
    pub momenta: Vec<f32>,
    /// How often `lstm` times each case
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = up_to(100_000))]
    pub repeats: usize,
}

impl Study {
    /// Each with its label.
    pub fn variants(self, settings: &Settings, scope: &Scope) -> Vec<(String, Variant)> {
        let base = settings.base(scope.mode);
        match self {
            Study::Gates => GATES
                .map(|(label, gate)| {
                    (label.into(), Variant { body: Body::Gcnn { gate, context: settings.context() }, ..base })
                })
                .into(),
            Study::Context => {
                let with = |mode, context| {
                    let body = Body::Gcnn { gate: Gate::Glu, context };
                    (format!("{mode} mode"), Variant { body, mode, ..base })
                };
                let contexts = &scope.contexts;
                scope.context_modes.iter().flat_map(|&mode| contexts.iter().map(move |&n| with(mode, n))).collect()
            }
            Study::Training => {
                AIDS.map(|(label, weight_norm, clips)| (label.into(), Variant { weight_norm, clips, ..base })).into()
            }
            Study::Lstm => vec![("GCNN".into(), base), ("LSTM".into(), Variant { body: Body::Lstm, ..base })],
            Study::Optimizers => {
                let bodies = [("plain blocks", base.body), ("projected blocks", Body::Projected), ("LSTM", Body::Lstm)];
                let under_each = |(blocks, body)| {
                    OPTIMIZERS.map(|(name, optimizer)| {
                        (format!("{blocks}, {name}"), Variant { body, optimizer, momentum: SHORT_MOMENTUM, ..base })
                    })
                };
                bodies.into_iter().flat_map(under_each).collect()
            }
        }
    }

    pub fn run<'a>(self, lab: &Lab<'a>, scope: &Scope) -> Result<Report<'a>> {
        let mut rows = Vec::new();
        let mut winners = Vec::new();
        for (label, variant) in self.variants(lab.settings, scope) {
            let tried = match self {
                Study::Gates | Study::Training | Study::Optimizers => tune(lab, &[variant])?,
                Study::Context => tune(lab, &[lab.settings.base(variant.mode)])?,
                Study::Lstm => {
                    tune(lab, &Vec::from_iter(scope.momenta.iter().map(|&momentum| Variant { momentum, ..variant })))?
                }
            };
            let best = tried.iter().min_by(|a, b| a.badness().total_cmp(&b.badness())).ok_or("no rate was tried")?;
            let lr = best.lr;
            let variant = Variant { momentum: best.momentum, ..variant };
            let seeds = (FIRST_SEED..).take(scope.seeds).map(|seed| lab.outcome(&variant, lr, seed));
            let runs = seeds.collect::<Result<Vec<_>>>()?;
            let shape = lab.config(&variant)?;
            winners.extend(runs[0].valid_perplexity.map(|_| (label.clone(), variant, lr)));
            let network = shape.network(lab.vocab_size())?;
            let parameters = network.parameter_count();
            let context = network.context();
            let is_timed = self == Study::Optimizers && runs[0].valid_perplexity.is_some();
            let step_seconds = is_timed.then(|| lab.step_seconds(&variant, lr, FIRST_SEED)).transpose()?;
            rows.push(Row { label, mode: variant.mode, shape, parameters, context, tried, runs, step_seconds });
        }
        let mut latency = Vec::new();
        for (label, variant, lr) in winners.into_iter().filter(|_| self == Study::Lstm) {
            let mut model = lab.load(&variant, lr, FIRST_SEED)?;
            latency.push(latency::measure(label, lab.device_of(&mut model), &mut model, scope.repeats)?);
        }
        Ok(Report { study: self, settings: lab.settings, rows, latency })
    }
}

/// Searches for the best rate of each of `variants`, and returns every run that this took.
fn tune(lab: &Lab, variants: &[Variant]) -> Result<Vec<Outcome>> {
    let mut tried = Vec::new();
    for variant in variants {
        let outcome = |lr| lab.outcome(variant, lr, FIRST_SEED);
        for (lr, _) in search::rates(variant.first_rate(lab.settings), |lr| Ok(outcome(lr)?.badness()))? {
            tried.push(outcome(lr)?);
        }
    }
    Ok(tried)
}
