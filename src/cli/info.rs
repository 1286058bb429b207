//! `gcnn info`: describes a model, a prepared folder or a preset, without opening a device.

use std::path::{Path, PathBuf};

use gcnn::data::{Dataset, Vocabulary};
use gcnn::{Config, Description, Error, Layers, Preset, Result};
use serde_json::{Map, Value, json};

use crate::cli::output::{Output, grouped};
use crate::cli::prepare::describe_split;
use crate::cli::shape::Cutoffs;

const EXAMPLES: &str = "\
Examples:
  gcnn info runs/1
  gcnn info data/ptb
  gcnn info gcnn-14 --json";

/// Describe a model, a prepared folder or a preset
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A folder, or a preset's name
    #[arg(value_name = "MODEL|DATA|PRESET")]
    subject: PathBuf,
}

/// The same facts as JSON and as labelled lines.
#[derive(Default)]
struct Facts {
    record: Map<String, Value>,
    lines: Vec<String>,
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let path = &args.subject;
    let mut facts = Facts::default();
    let preset = Preset::named(&path.to_string_lossy());
    if Description::exists(path) {
        facts.model(path)?;
    } else if Dataset::is_prepared(path) {
        facts.dataset(&Dataset::open(path)?);
    } else if let Ok(preset) = preset {
        facts.preset(preset)?;
    } else {
        let what = if path.exists() { "is neither a model nor a prepared folder" } else { "does not exist" };
        return Err(Error::file(path, format!("{what}, and is none of the presets {}", Preset::names())));
    }
    output.result(&facts.record, facts.lines.join("\n"))
}

impl Facts {
    fn model(&mut self, folder: &Path) -> Result<()> {
        let description = Description::open(folder)?;
        description.check_weights(folder)?;
        self.add("kind", json!("model"), "model");
        self.shape(&description.config, description.vocabulary.len())?;
        self.vocabulary(&description.vocabulary);
        self.add("mode", json!(description.mode), description.mode);
        Ok(())
    }

    fn preset(&mut self, preset: &Preset) -> Result<()> {
        let size = preset.vocab_size();
        self.add("kind", json!("preset"), "preset");
        self.shape(&preset.config(), size)?;
        self.add("vocab_size", json!(size), format!("{}, for {}", grouped(size), preset.corpus()));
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
        self.add("cutoffs", json!(config.cutoffs), Cutoffs(config.cutoffs.clone()));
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

    fn line(&mut self, label: &str, text: impl ToString) {
        self.lines.push(format!("{:12} {}", label.replace('_', " "), text.to_string()));
    }
}
