//! The base model, and variants of it with as many parameters.
//!
//! A GCNN here is one layer and then residual blocks of two convolutions, as the paper's GCNN-9 and GCNN-13 are. A
//! variant makes up for a cheaper unit or for more taps by the width between a block's two convolutions alone, so all
//! have the same depth, embedding, residual path and softmax.

use clap::builder::RangedU64ValueParser;
use gcnn::data::Mode;
use gcnn::train::{Recipe, Schedule};
use gcnn::{Config, Gate, Layer, Layers, Optimizer};
use serde::Serialize;

use crate::Result;

const MAX_WIDTH: usize = 16_384;
/// AdamW and Muon start their search at this rate, and the tables take this many times any.
const FIRST_ADAPTIVE_RATE: f32 = 0.016;
const TABLE_LR_SCALE: f32 = 3.0;

/// What all runs in a folder have in common.
#[derive(Clone, clap::Args, Serialize)]
#[command(next_help_heading = "Size and recipe (fixed for a folder)")]
pub struct Settings {
    /// The width of the word embedding
    #[arg(long, value_name = "N", default_value_t = 64)]
    pub embed: usize,
    /// The channels of the base model's convolutions
    #[arg(long, value_name = "N", default_value_t = 64)]
    pub width: usize,
    /// Residual blocks, each of two convolutions
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = up_to(255))]
    pub blocks: usize,
    /// The taps of the base model's convolutions
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = up_to(16))]
    pub taps: usize,
    /// Where the tails of the adaptive softmax start; those that do not fit are dropped
    #[arg(long, value_name = "A,B", value_delimiter = ',', default_value = "500,2500")]
    pub cutoffs: Vec<usize>,
    /// The updates of each run
    #[arg(long, value_name = "N", default_value_t = 3000)]
    pub steps: u64,
    /// The most targets in one update
    #[arg(long, value_name = "N", default_value_t = 512)]
    pub batch_tokens: usize,
    /// The length of a sequence in stream mode
    #[arg(long, value_name = "N", default_value_t = 256)]
    pub window: usize,
    /// The base model's first guess at a learning rate; each run's falls along a cosine
    #[arg(long, value_name = "R", default_value_t = 1.0, value_parser = positive)]
    pub lr: f32,
    /// Nesterov momentum
    #[arg(long, value_name = "M", default_value_t = 0.99, value_parser = share)]
    pub momentum: f32,
    /// The largest gradient norm
    #[arg(long, value_name = "C", default_value_t = 0.1, value_parser = positive)]
    pub clip: f32,
    /// The share of channels that each dropout removes
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = share)]
    pub dropout: f32,
    /// Validations in a run: the points of its curve
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = up_to(10_000))]
    pub validations: usize,
}

pub fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

fn positive(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value: &f32| value.is_finite() && *value > 0.0).ok_or("give a number above 0")
}

pub fn share(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..1.0).contains(value)).ok_or("give a number of at least 0 and below 1")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Body {
    Gcnn {
        gate: Gate,
        context: usize,
    },
    /// As many projected blocks as the base model has convolutions in its blocks.
    Projected,
    /// One layer, as the paper's baselines have.
    Lstm,
}

/// A model and how it is trained, but for the learning rate and the seed.
#[derive(Clone, Copy, PartialEq)]
pub struct Variant {
    pub body: Body,
    pub mode: Mode,
    pub weight_norm: bool,
    pub clips: bool,
    pub momentum: f32,
    pub optimizer: Optimizer,
}

impl Settings {
    /// The variant that every study starts from.
    pub fn base(&self, mode: Mode) -> Variant {
        let body = Body::Gcnn { gate: Gate::Glu, context: self.context() };
        Variant { body, mode, weight_norm: true, clips: true, momentum: self.momentum, optimizer: Optimizer::Nesterov }
    }

    /// The base model's.
    pub fn context(&self) -> usize {
        1 + 2 * self.blocks * (self.taps - 1)
    }
}

impl Variant {
    /// Equal variants have equal names, which is how studies come to share runs.
    pub fn name(&self) -> String {
        let body = match self.body {
            Body::Gcnn { gate, context } => format!("{gate:?}-context{context}").to_lowercase(),
            Body::Projected => "projected".into(),
            Body::Lstm => "lstm".into(),
        };
        let norm = if self.weight_norm { "" } else { "-no-weight-norm" };
        let clip = if self.clips { "" } else { "-no-clip" };
        let update = match self.optimizer {
            Optimizer::Nesterov => format!("momentum{}", self.momentum),
            other => other.to_string(),
        };
        format!("{body}-{}-{update}{norm}{clip}", self.mode)
    }

    /// The shape whose number of parameters is nearest to the base model's. Weight normalisation has no say in it.
    pub fn config(&self, settings: &Settings, vocab_size: usize) -> Result<Config> {
        let count = |variant: &Variant, free_width| -> Result<usize> {
            Ok(variant.shape(settings, vocab_size, free_width)?.network(vocab_size)?.parameter_count())
        };
        let wanted = count(&settings.base(self.mode), settings.width)?;
        // An LSTM feeds the softmax, whose tails are each a quarter as wide as the one before.
        let tails = self.shape(settings, vocab_size, settings.width)?.cutoffs.len();
        let mut low = if self.body == Body::Lstm { 4usize.pow(tails as u32) } else { 1 };
        let mut high = MAX_WIDTH;
        while high - low > 1 {
            let middle = low.midpoint(high);
            if count(self, middle)? < wanted { low = middle } else { high = middle }
        }
        let is_nearer = count(self, low)?.abs_diff(wanted) < count(self, high)?.abs_diff(wanted);
        let mut config = self.shape(settings, vocab_size, if is_nearer { low } else { high })?;
        config.weight_norm = self.weight_norm;
        Ok(config)
    }

    fn shape(&self, settings: &Settings, vocab_size: usize, free_width: usize) -> Result<Config> {
        let mut config = Config::preset("small")?;
        config.embed = settings.embed;
        config.cutoffs = settings.cutoffs.clone();
        // The embedding is mapped to the first layer's width, so that must not be the free one.
        let first = Layer::new(settings.width, 1, 1);
        config.layers = Layers::Gcnn(vec![first]);
        // Before the layers are set, so that an LSTM gets the GCNN's cutoffs.
        config.fit_cutoffs(vocab_size);
        match self.body {
            Body::Lstm => config.layers = Layers::Lstm(vec![free_width]),
            Body::Projected => {
                let block = Layer::projected(settings.width, settings.taps, free_width);
                config.layers = Layers::Gcnn(vec![block; 2 * settings.blocks]);
            }
            Body::Gcnn { gate, context } => {
                let depth = 2 * settings.blocks;
                let reach = context - 1;
                if reach > 15 * depth {
                    return Err(format!("a context of {context} needs --blocks {}", reach.div_ceil(30)).into());
                }
                let layers = (0..depth).map(|index| {
                    let taps = 1 + (reach * (index + 1)).div_ceil(depth) - (reach * index).div_ceil(depth);
                    if index % 2 == 0 { Layer::new(free_width, taps, 0) } else { Layer::new(settings.width, taps, 2) }
                });
                config.layers = Layers::Gcnn([first].into_iter().chain(layers).collect());
                config.gate = gate;
            }
        }
        Ok(config)
    }

    pub fn recipe(&self, settings: &Settings, lr: f32, seed: u64) -> Recipe {
        let mut recipe = Recipe::default().with_optimizer(self.optimizer);
        recipe.mode = self.mode;
        recipe.window = settings.window;
        recipe.batch_tokens = settings.batch_tokens;
        recipe.epochs = None;
        recipe.steps = Some(settings.steps);
        recipe.lr = lr;
        recipe.momentum = self.momentum;
        if self.optimizer == Optimizer::Nesterov {
            recipe.schedule = Schedule::Cosine;
            recipe.clip = if self.clips { settings.clip } else { 0.0 };
        } else {
            recipe.schedule = Schedule::Linear;
            recipe.table_lr_scale = TABLE_LR_SCALE;
        }
        recipe.dropout = settings.dropout;
        recipe.seed = seed;
        recipe.valid_every = Some(settings.steps.div_ceil(settings.validations as u64));
        recipe
    }

    /// The base model's rate, times the power of two that keeps the length of an update about the same.
    pub fn first_rate(&self, settings: &Settings) -> f32 {
        if self.optimizer != Optimizer::Nesterov {
            return FIRST_ADAPTIVE_RATE;
        }
        let for_momentum = (1.0 - self.momentum) / (1.0 - settings.momentum);
        // An unclipped gradient has a norm near 1.
        let for_norm = if self.clips { 1.0 } else { settings.clip };
        settings.lr * (for_momentum * for_norm).log2().round().exp2()
    }
}
