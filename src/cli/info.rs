//! `gcnn info`: describes a run, a model, a prepared folder or a shape, without opening a device.

use std::path::{Path, PathBuf};

use gcnn::data::{Dataset, Vocabulary};
use gcnn::train::{RunInfo, RunResult};
use gcnn::{Config, Description, Error, Layers, Preset, Result, ShapeChanges};
use serde_json::{Map, Value, json};

use crate::cli::errors::ensure;
use crate::cli::output::{Output, grouped};
use crate::cli::prepare::describe_split;
use crate::cli::recipe;
use crate::cli::shape::{ShapeArgs, cutoffs};
use crate::cli::table::duration;

const EXAMPLES: &str = "\
Examples:
  gcnn info runs/1
  gcnn info data/ptb
  gcnn info gcnn-14 --json
  gcnn info --lstm 64";

/// Describe a run, a model, a prepared folder or a shape
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A folder, or a preset's name [default, with shape flags: small]
    #[arg(value_name = "RUN|MODEL|DATA|PRESET", conflicts_with = "preset")]
    #[arg(required_unless_present_any = ["ShapeChanges", "lstm", "no_weight_norm"])]
    subject: Option<PathBuf>,
    #[command(flatten)]
    shape: ShapeArgs,
}

/// The same facts as JSON and as labelled lines.
#[derive(Default)]
struct Facts {
    record: Map<String, Value>,
    lines: Vec<String>,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let changes = args.shape.changes();
    let path = &args.subject.unwrap_or_else(|| changes.base().name.into());
    let mut facts = Facts::default();
    if Description::exists(path) || RunInfo::exists(path) {
        facts.folder(path, &changes)?;
    } else if Dataset::is_prepared(path) {
        ensure!(changes.is_empty(), "{} is data, which has no shape to change", path.display());
        facts.dataset(&Dataset::open(path)?);
    } else if let Ok(preset) = Preset::named(&path.to_string_lossy()) {
        let size = preset.vocab_size();
        facts.add("kind", json!("preset"), "preset");
        facts.shape(&changes.apply(preset.config(), size)?, size)?;
        facts.add("vocab_size", json!(size), format!("{}, for {}", grouped(size), preset.corpus()));
    } else {
        let what = if path.exists() { "is neither a model nor a prepared folder" } else { "does not exist" };
        return Err(Error::file(path, format!("{what}, and is none of the presets {}", Preset::names())));
    }
    output.result(&facts.record, facts.lines.join("\n"))
}

impl Facts {
    /// With `changes`, it describes the shape that they make of the folder's.
    fn folder(&mut self, folder: &Path, changes: &ShapeChanges) -> Result<()> {
        if Description::exists(folder) {
            let description = Description::open(folder)?;
            description.check_weights(folder)?;
            let size = description.vocabulary.len();
            let kind = if changes.is_empty() { "model" } else { "shape" };
            self.add("kind", json!(kind), kind);
            self.shape(&changes.apply(description.config, size)?, size)?;
            self.vocabulary(&description.vocabulary);
            self.add("mode", json!(description.mode), description.mode);
        } else {
            ensure!(changes.is_empty(), "{} has no model yet", folder.display());
            self.add("kind", json!("run"), "run, without a model yet");
        }
        if RunInfo::exists(folder) && changes.is_empty() { self.run(&RunInfo::open(folder)?) } else { Ok(()) }
    }

    fn run(&mut self, run: &RunInfo) -> Result<()> {
        let RunResult { gcnn, data, device, precision, seconds, multiply_adds, status, steps, .. } = &run.result;
        let RunResult { model_step, valid_perplexity, bits_per_byte, .. } = &run.result;
        self.record.insert("settings".into(), run.settings()?.into());
        for (label, text) in recipe::describe(run.recipe()).lines().filter_map(|line| line.split_once(": ")) {
            self.line(label, text);
        }
        self.known("version", gcnn, String::clone);
        self.known("data", &data.as_ref().map(|path| path.to_string_lossy()), |path| path.to_string());
        self.known("device", device, String::clone);
        self.known("precision", precision, String::clone);
        self.known("multiply_adds", multiply_adds, |&count| format!("{} a token", grouped(count)));
        self.known("seconds", seconds, |&seconds| duration(seconds));
        self.add("status", json!(status), status);
        self.add("steps", json!(steps), grouped(*steps));
        self.known("model_step", model_step, |&step| grouped(step).to_string());
        self.known("valid_perplexity", valid_perplexity, |perplexity| format!("{perplexity:.2}"));
        self.known("bits_per_byte", bits_per_byte, |bits| format!("{bits:.3}"));
        Ok(())
    }

    fn dataset(&mut self, dataset: &Dataset) {
        self.add("kind", json!("data"), "data");
        self.record.extend(["parameters", "context"].map(|key| (key.to_owned(), Value::Null)));
        self.vocabulary(dataset.vocabulary());
        let mut splits = Map::new();
        for (name, split) in dataset.splits() {
            let (record, text) = describe_split(split);
            splits.insert(name.to_string(), record);
            self.line(&name.to_string(), text);
        }
        self.record.insert("splits".into(), splits.into());
    }

    fn shape(&mut self, config: &Config, vocab_size: usize) -> Result<()> {
        let network = config.network(vocab_size)?;
        self.add("parameters", json!(network.parameter_count()), grouped(network.parameter_count()));
        let context = network.context();
        self.add("context", json!(context), context.map_or("unlimited".into(), |tokens| format!("{tokens} tokens")));
        self.add("embed", json!(config.embed), config.embed);
        if let Layers::Lstm(widths) = &config.layers {
            self.add("lstm", json!(widths), widths.iter().map(usize::to_string).collect::<Vec<_>>().join(","));
        } else {
            self.add("layers", json!(config.layers.to_string()), &config.layers);
            self.add("gate", json!(config.gate), format!("{:?}", config.gate).to_lowercase());
        }
        self.add("cutoffs", json!(config.cutoffs), cutoffs(config));
        self.add("weight_norm", json!(config.weight_norm), config.weight_norm);
        self.add("tied", json!(config.tied), config.tied);
        Ok(())
    }

    fn vocabulary(&mut self, vocabulary: &Vocabulary) {
        let tokenizer = vocabulary.tokenizer();
        self.add("vocab_size", json!(vocabulary.len()), grouped(vocabulary.len()));
        self.add("tokenizer", json!(tokenizer.unit), tokenizer);
        self.record.insert("lowercase".into(), tokenizer.lowercase.into());
    }

    fn add(&mut self, key: &str, value: Value, text: impl ToString) {
        self.record.insert(key.into(), value);
        self.line(key, text);
    }

    /// What is not known is null in JSON, and has no line.
    fn known<T: serde::Serialize>(&mut self, key: &str, value: &Option<T>, text: impl Fn(&T) -> String) {
        self.record.insert(key.into(), json!(value));
        value.iter().for_each(|value| self.line(if key == "seconds" { "time" } else { key }, text(value)));
    }

    fn line(&mut self, label: &str, text: impl ToString) {
        self.lines.push(format!("{:16} {}", label.replace('_', " "), text.to_string()));
    }
}
