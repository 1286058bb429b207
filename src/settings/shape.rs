//! Changes to a model's shape.

use super::Preset;
#[cfg(feature = "cli")]
use super::flags;
use crate::error::{Error, Result, ensure_setting};
use crate::model::{Config, Layer, Layers};
use crate::tape::{Gate, MAX_VOCAB_SIZE, MAX_WIDTH};

/// How far a model that is scaled to a number of parameters may miss it.
const PARAMETER_TOLERANCE: f64 = 0.03;

/// A preset, and the fields of a [`Config`] that are to be replaced.
///
/// ```
/// let mut shape = gcnn::ShapeChanges::default();
/// shape.preset = Some(gcnn::Preset::named("gcnn-8")?);
/// shape.embed = Some(64);
/// let config = shape.resolve(10_000)?;
/// assert_eq!((config.embed, config.cutoffs), (64, vec![2000]));
/// # Ok::<(), gcnn::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "cli", derive(clap::Args), command(next_help_heading = "Shape", about = None, long_about = None))]
#[non_exhaustive]
pub struct ShapeChanges {
    /// The shape and the recipe to start from.
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME", value_parser = flags::preset(), ignore_case = true))]
    pub preset: Option<&'static Preset>,
    /// The width of the word embedding.
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_parser = flags::count::<usize>))]
    pub embed: Option<usize>,
    /// The layers, in fairseq's notation: `[(850,6)]*3+[(850,1)]`, `[P(192,3,96)]*6` for projected blocks, or
    /// `[R(160,2,96)]*6` for blocks that remember.
    #[cfg_attr(feature = "cli", arg(long, value_name = "LIST"))]
    pub layers: Option<Layers>,
    /// Where the tails of the adaptive softmax start; none is a full softmax.
    #[cfg_attr(feature = "cli", arg(long, value_name = "A,B|none", value_parser = flags::cutoffs))]
    // The full path keeps clap from taking the list for several values.
    pub cutoffs: Option<std::vec::Vec<usize>>,
    /// The unit of each convolution.
    #[cfg_attr(feature = "cli", arg(long, value_enum))]
    pub gate: Option<Gate>,
    /// Whether convolutions and linear maps are weight-normalised.
    #[cfg_attr(feature = "cli", arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true))]
    #[cfg_attr(feature = "cli", arg(default_missing_value = "true"))]
    pub weight_norm: Option<bool>,
    /// Whether the softmax takes its word vectors from the embedding.
    #[cfg_attr(feature = "cli", arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true))]
    #[cfg_attr(feature = "cli", arg(default_missing_value = "true"))]
    pub tied: Option<bool>,
    /// Scales the layers' widths until the whole model has this many parameters, within 3%.
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", value_parser = flags::count::<usize>))]
    pub parameters: Option<usize>,
}

impl ShapeChanges {
    /// Whether nothing is set, not even a preset.
    pub fn is_empty(&self) -> bool {
        *self == ShapeChanges::default()
    }

    /// The preset that [`ShapeChanges::resolve`] starts from, which is `small` unless one is named.
    pub fn base(&self) -> &'static Preset {
        self.preset.unwrap_or_else(|| Preset::named("small").expect("small is a preset"))
    }

    /// Returns the preset with the changes, checked for a vocabulary of this size.
    pub fn resolve(&self, vocab_size: usize) -> Result<Config> {
        self.apply(self.base().config(), vocab_size)
    }

    /// Returns `base` with the changes. Unless cutoffs are given, it loses those that do not fit.
    pub fn apply(&self, base: Config, vocab_size: usize) -> Result<Config> {
        let mut config = Config {
            embed: self.embed.unwrap_or(base.embed),
            layers: self.layers.clone().unwrap_or(base.layers),
            cutoffs: self.cutoffs.clone().unwrap_or(base.cutoffs),
            gate: self.gate.unwrap_or(base.gate),
            weight_norm: self.weight_norm.unwrap_or(base.weight_norm),
            tied: self.tied.unwrap_or(base.tied),
        };
        if self.cutoffs.is_none() {
            config.fit_cutoffs(vocab_size);
        }
        let refuse = |name, reason| Err(Error::inapplicable("making a model", name, reason));
        if self.gate.is_some() && matches!(config.layers, Layers::Lstm(_)) {
            return refuse("gate", "it is for convolutions, and this model is an LSTM");
        }
        let network = config.network(vocab_size)?;
        if config.weight_norm != base.weight_norm
            && (Config { weight_norm: base.weight_norm, ..config.clone() }).network(vocab_size)? == network
        {
            return refuse("weight_norm", "this model has no weights that it applies to");
        }
        match self.parameters {
            Some(wanted) if wanted != network.parameter_count() => scaled(&config, vocab_size, wanted),
            Some(_) | None => Ok(config),
        }
    }

    /// Refuses changes that no vocabulary could fit, before the vocabulary is known.
    pub(crate) fn check(&self) -> Result<()> {
        let mut base = self.base().config();
        if self.preset.is_none() {
            base.layers = Layers::Gcnn(vec![Layer::new(MAX_WIDTH, 1, 1)]);
            base.cutoffs.clear();
        }
        // The number of parameters decides nothing without a vocabulary.
        ShapeChanges { parameters: None, ..self.clone() }.apply(base, MAX_VOCAB_SIZE).map(drop)
    }
}

/// Returns `config` with its layers' widths multiplied by the factor that comes nearest to `wanted` parameters.
fn scaled(config: &Config, vocab_size: usize, wanted: usize) -> Result<Config> {
    const BISECTIONS: usize = 40;
    let sized = |factor: f64| {
        let config = Config { layers: config.layers.scaled(factor), ..config.clone() };
        Some((config.network(vocab_size).ok()?.parameter_count(), config))
    };
    let mut factors = [1.0 / MAX_WIDTH as f64, MAX_WIDTH as f64];
    for _ in 0..BISECTIONS {
        let middle = (factors[0] * factors[1]).sqrt();
        // Layers that make no model are too narrow for the softmax's tails, or else past the widest.
        let is_too_large = sized(middle).map_or(middle > 1.0, |(count, _)| count > wanted);
        factors[usize::from(is_too_large)] = middle;
    }
    let nearest = factors.into_iter().filter_map(sized).min_by_key(|(count, _)| count.abs_diff(wanted));
    let (count, config) = nearest.expect("the bisection never passes the factor 1, which makes a model");
    let is_near = count.abs_diff(wanted) as f64 <= PARAMETER_TOLERANCE * wanted as f64;
    ensure_setting!(
        is_near,
        "making a model",
        "parameters" = wanted,
        "near a size that the layers' widths can give with this embedding and softmax, such as {count}"
    );
    Ok(config)
}
