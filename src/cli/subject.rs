//! The model that a benchmark or a tuning is about: a preset or a saved model's shape, as the shape flags change it.

use std::path::Path;

use gcnn::train::{Recipe, RunInfo};
use gcnn::{Config, Description, Error, Network, Preset, Result, ShapeChanges};

use crate::cli::shape::{ShapeArgs, describe};

#[derive(clap::Args)]
pub(super) struct SubjectArgs {
    /// Words in the vocabulary [default: the model's, or those of the preset's benchmark]
    #[arg(long, value_name = "N")]
    vocab_size: Option<usize>,
    #[command(flatten)]
    shape: ShapeArgs,
}

pub(super) struct Subject {
    /// The preset or the folder or, if flags have changed its shape, that shape.
    pub name: String,
    /// The preset that was named, changed or not.
    pub preset: Option<&'static Preset>,
    pub config: Config,
    pub vocab_size: usize,
    /// The preset's or the run's. A model that was not trained here has the default.
    pub recipe: Recipe,
}

impl SubjectArgs {
    pub fn changes_shape(&self) -> bool {
        self.shape.changes() != ShapeChanges::default()
    }

    /// `model` is a preset or a folder. Without one, the flags start from their own preset.
    pub fn resolve(&self, model: Option<&Path>) -> Result<Subject> {
        let changes = self.shape.changes();
        let named = match model {
            Some(model) => Subject::open(model)?,
            None => Subject { preset: changes.preset, ..Subject::of_preset(changes.base()) },
        };
        let vocab_size = self.vocab_size.unwrap_or(named.vocab_size);
        let config = changes.apply(named.config.clone(), vocab_size)?;
        if model.is_none() {
            self.shape.note_fitted_cutoffs(&config, vocab_size);
        }
        let unchanged = ShapeChanges::default().apply(named.config, vocab_size);
        let name = if unchanged.is_ok_and(|unchanged| unchanged == config) { named.name } else { describe(&config) };
        Ok(Subject { name, preset: named.preset, config, vocab_size, recipe: named.recipe })
    }
}

impl Subject {
    /// A model's folder, or else the name of a preset.
    fn open(model: &Path) -> Result<Subject> {
        let name = model.to_string_lossy().into_owned();
        if Description::exists(model) {
            let Description { config, vocabulary, .. } = Description::open(model)?;
            let recipe =
                if RunInfo::exists(model) { RunInfo::open(model)?.recipe().clone() } else { Recipe::default() };
            return Ok(Subject { name, preset: None, config, vocab_size: vocabulary.len(), recipe });
        }
        let unknown = |_| Error::file(model, format!("is neither a model nor one of the presets {}", Preset::names()));
        Preset::named(&name).map(Subject::of_preset).map_err(unknown)
    }

    fn of_preset(preset: &'static Preset) -> Subject {
        let vocab_size = preset.vocab_size();
        Subject {
            name: preset.name.to_owned(),
            preset: Some(preset),
            config: preset.config(),
            vocab_size,
            recipe: preset.recipe(),
        }
    }

    pub fn network(&self) -> Result<Network> {
        self.config.network(self.vocab_size)
    }
}
