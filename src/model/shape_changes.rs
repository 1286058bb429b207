//! A shape as users ask for one: a preset, and changes to it.

use super::config::Config;
use super::layers::Layers;
use super::presets::Preset;
use crate::error::{Error, Result};
use crate::tape::{Gate, MAX_VOCAB_SIZE};

/// A preset, and the fields of its [`Config`] that are to be replaced.
///
/// ```
/// let mut shape = gcnn::ShapeChanges::default();
/// shape.preset = Some(gcnn::Preset::named("gcnn-8")?);
/// shape.embed = Some(64);
/// let config = shape.resolve(10_000)?;
/// assert_eq!((config.embed, config.cutoffs), (64, vec![2000]));
/// # Ok::<(), gcnn::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ShapeChanges {
    /// The shape to start from; by default `small`.
    pub preset: Option<&'static Preset>,
    /// The width of the word embedding.
    pub embed: Option<usize>,
    /// What lies between the embedding and the softmax.
    pub layers: Option<Layers>,
    /// The cutoffs, which must fit the vocabulary. Without them, the preset's are fitted to it.
    pub cutoffs: Option<Vec<usize>>,
    /// The unit of each convolution.
    pub gate: Option<Gate>,
    /// Whether weights are normalised.
    pub weight_norm: Option<bool>,
    /// Whether the softmax takes its word vectors from the embedding.
    pub tied: Option<bool>,
}

impl ShapeChanges {
    /// Whether nothing is set, not even a preset.
    pub fn is_empty(&self) -> bool {
        let ShapeChanges { preset, embed, layers, cutoffs, gate, weight_norm, tied } = self;
        let sizes = [embed.is_none(), layers.is_none(), cutoffs.is_none()];
        let choices = [preset.is_none(), gate.is_none(), weight_norm.is_none(), tied.is_none()];
        !sizes.contains(&false) && !choices.contains(&false)
    }

    /// The preset that the changes apply to.
    pub fn base(&self) -> &'static Preset {
        self.preset.unwrap_or_else(|| Preset::named("small").expect("small is a preset"))
    }

    /// Returns the preset with the changes, checked for a vocabulary of this size.
    pub fn resolve(&self, vocab_size: usize) -> Result<Config> {
        self.apply(self.base().config(), vocab_size)
    }

    /// As [`ShapeChanges::resolve`], but from `config` in place of the preset.
    pub fn apply(&self, mut config: Config, vocab_size: usize) -> Result<Config> {
        config.embed = self.embed.unwrap_or(config.embed);
        config.layers = self.layers.clone().unwrap_or(config.layers);
        config.gate = self.gate.unwrap_or(config.gate);
        config.weight_norm = self.weight_norm.unwrap_or(config.weight_norm);
        config.tied = self.tied.unwrap_or(config.tied);
        match &self.cutoffs {
            Some(cutoffs) => config.cutoffs.clone_from(cutoffs),
            None => config.fit_cutoffs(vocab_size),
        }
        if self.gate.is_some() && matches!(config.layers, Layers::Lstm(_)) {
            return Err(Error::inapplicable(
                "making a model",
                "gate",
                "it is for convolutions, and this model is an LSTM",
            ));
        }
        config.network(vocab_size)?;
        Ok(config)
    }

    /// Refuses a shape that no vocabulary could fit, before the vocabulary is known.
    pub(crate) fn check(&self) -> Result<()> {
        self.resolve(MAX_VOCAB_SIZE).map(drop)
    }
}
