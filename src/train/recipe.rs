//! How a model is trained, and each preset's defaults.

use serde::{Deserialize, Serialize};

use super::schedule::Schedule;
use crate::backend::{MAX_BATCH_ROWS, Optimizer, Step};
use crate::data::{Mode, Order};
use crate::error::{Result, ensure_setting};
use crate::model::Preset;
use crate::tape::Network;

/// The settings of a training run. Start from [`Recipe::for_preset`] or `Recipe::default()`, and set fields.
///
/// Training ends at the first of `epochs`, `steps` and `patience` that it reaches.
///
/// ```
/// use gcnn::train::{Recipe, Schedule};
///
/// let mut recipe = Recipe::for_preset("gcnn-14")?;
/// assert_eq!((recipe.lr, recipe.momentum, recipe.clip), (1.0, 0.99, 0.1));
/// recipe.schedule = Schedule::Cosine;
/// recipe.epochs = Some(10);
/// # Ok::<(), gcnn::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Recipe {
    /// Whether each line starts afresh.
    pub mode: Mode,
    /// The length of a sequence in stream mode.
    pub window: usize,
    /// The most targets in one update.
    pub batch_tokens: usize,
    /// The most passes that an update's batch is divided into on each device. It saves memory, and changes results only
    /// by rounding.
    #[serde(default = "one")]
    pub accumulate: usize,
    /// The most passes over the training text.
    pub epochs: Option<u64>,
    /// The most updates.
    pub steps: Option<u64>,
    /// The most validations in a row that do not improve on the best.
    pub patience: Option<u64>,
    /// How a gradient changes the parameters. [`Recipe::with_optimizer`] also sets the rates that suit it.
    #[serde(default)]
    pub optimizer: Optimizer,
    /// The learning rate, before the schedule and the warm-up scale it.
    pub lr: f32,
    /// How the learning rate falls.
    pub schedule: Schedule,
    /// The share of the run before the linear schedule starts to fall.
    #[serde(default = "usual_hold")]
    pub hold: f32,
    /// The steps over which the learning rate first rises from zero.
    pub warmup: u64,
    /// The momentum of Nesterov's step, and of Muon's.
    pub momentum: f32,
    /// The rates at which AdamW's means of the gradient and of its square forget.
    #[serde(default = "usual_betas")]
    pub betas: [f32; 2],
    /// AdamW multiplies the learning rate by this for the matrices that have a row for each word.
    #[serde(default = "usual_table_lr_scale")]
    pub table_lr_scale: f32,
    /// The largest gradient norm; 0 is no limit.
    pub clip: f32,
    /// Each step multiplies the parameters by `1 − lr · weight_decay`.
    pub weight_decay: f32,
    /// The share of channels that each dropout removes.
    pub dropout: f32,
    /// Decides a new model's weights, the order of the data and the dropout masks.
    pub seed: u64,
    /// The steps between lines of the metrics.
    pub log_every: u64,
    /// The steps between validations; by default, an epoch.
    pub valid_every: Option<u64>,
    /// The steps between checkpoints; by default, as many as take 15 minutes.
    pub save_every: Option<u64>,
}

fn one() -> usize {
    1
}

fn usual_hold() -> f32 {
    0.4
}

fn usual_betas() -> [f32; 2] {
    Step::default().betas
}

fn usual_table_lr_scale() -> f32 {
    Step::default().table_lr_scale
}

/// The recipe of the preset `small`.
impl Default for Recipe {
    fn default() -> Recipe {
        Recipe {
            mode: Mode::Stream,
            window: 256,
            batch_tokens: 2048,
            accumulate: 1,
            epochs: Some(5),
            steps: None,
            patience: None,
            optimizer: Optimizer::Nesterov,
            lr: 1.0,
            schedule: Schedule::Plateau,
            hold: usual_hold(),
            warmup: 0,
            momentum: 0.99,
            betas: usual_betas(),
            table_lr_scale: usual_table_lr_scale(),
            clip: 0.1,
            weight_decay: 5e-6,
            dropout: 0.2,
            seed: 1,
            log_every: 10,
            valid_every: None,
            save_every: None,
        }
    }
}

impl Recipe {
    /// The recipe that goes with the preset of this name.
    pub fn for_preset(name: &str) -> Result<Recipe> {
        let small = Recipe::default();
        // The paper gives the optimiser. The rest is from fairseq's WikiText-103 recipe, at 1,024 tokens a GPU.
        let wikitext = Recipe { window: 1024, batch_tokens: 4096, epochs: Some(35), log_every: 100, ..small };
        // An epoch of Billion Word is 200,000 steps, too long to wait for a plateau.
        let billion_word =
            Recipe { mode: Mode::Sentence, epochs: Some(5), valid_every: Some(50_000), dropout: 0.1, ..wikitext };
        // An LSTM learns far more slowly under the paper's optimiser.
        let for_lstm = |recipe| Recipe { window: 32, lr: 4.0, momentum: 0.9, clip: 0.25, ..recipe };
        let by_muon = Recipe {
            mode: Mode::Sentence,
            epochs: Some(5),
            lr: 0.01,
            table_lr_scale: 1.5,
            schedule: Schedule::Linear,
            hold: 0.3,
            dropout: 0.1,
            ..small.clone().with_optimizer(Optimizer::Muon)
        };
        // Muon's own products take a small share of a step only beside a large batch.
        let by_muon_at_scale = Recipe { batch_tokens: 32_768, lr: 0.002, warmup: 200, log_every: 100, ..by_muon };
        Ok(match Preset::named(name)?.name {
            "tiny" => Recipe {
                mode: Mode::Sentence,
                batch_tokens: 512,
                epochs: Some(1),
                schedule: Schedule::Cosine,
                momentum: 0.9,
                clip: 0.25,
                weight_decay: 0.0,
                dropout: 0.0,
                valid_every: Some(150),
                ..small
            },
            // A million tokens are soon learnt by heart, hence thirty times the decay.
            "ptb" => Recipe {
                mode: Mode::Sentence,
                batch_tokens: 1024,
                epochs: Some(14),
                lr: 1.5,
                schedule: Schedule::Cosine,
                momentum: 0.98,
                weight_decay: 1.5e-4,
                ..small
            },
            "ptb-fast" => by_muon,
            "ptb-best" => {
                Recipe { epochs: Some(14), lr: 0.008, hold: 0.2, weight_decay: 0.15, dropout: 0.25, ..by_muon }
            }
            "wikitext-103" => Recipe { mode: Mode::Stream, window: 1024, epochs: Some(10), ..by_muon_at_scale },
            "billion-word" => Recipe { epochs: Some(2), valid_every: Some(5000), dropout: 0.0, ..by_muon_at_scale },
            "lstm-small" => for_lstm(Recipe { batch_tokens: 1024, ..small }),
            "gcnn-8" | "gcnn-14" => wikitext,
            "lstm-1024" => for_lstm(wikitext),
            "gcnn-8b" | "gcnn-9" | "gcnn-13" | "gcnn-14b" => billion_word,
            "lstm-2048" => for_lstm(Recipe { batch_tokens: 2560, dropout: 0.01, ..billion_word }),
            _ => small,
        })
    }

    /// The same recipe with another optimiser, and with the rate, momentum, clipping and decay that suit that one. No
    /// optimiser's values suit another.
    ///
    /// ```
    /// use gcnn::{Optimizer, train::Recipe};
    ///
    /// let recipe = Recipe::for_preset("ptb")?.with_optimizer(Optimizer::Muon);
    /// assert_eq!((recipe.lr, recipe.epochs), (0.005, Some(14)));
    /// # Ok::<(), gcnn::Error>(())
    /// ```
    pub fn with_optimizer(self, optimizer: Optimizer) -> Recipe {
        if optimizer == self.optimizer {
            return self;
        }
        let adaptive = Recipe { optimizer, momentum: 0.9, clip: 1.0, weight_decay: 0.1, warmup: 20, ..self };
        match optimizer {
            Optimizer::Nesterov => {
                let Recipe { lr, momentum, clip, weight_decay, warmup, .. } = Recipe::default();
                Recipe { optimizer, lr, momentum, clip, weight_decay, warmup, ..self }
            }
            Optimizer::AdamW => Recipe { lr: 0.002, ..adaptive },
            Optimizer::Muon => Recipe { lr: 0.005, ..adaptive },
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let has_an_end = self.epochs.is_some() || self.steps.is_some();
        ensure_setting!(has_an_end, "training", "epochs" = "unset", "a number if steps is unset");
        ensure_setting!(self.mode != Mode::Auto, "training", "mode" = self.mode, "sentence or stream");
        let counts = [
            ("window", Some(self.window as u64)),
            ("batch_tokens", Some(self.batch_tokens as u64)),
            ("accumulate", Some(self.accumulate as u64)),
            ("epochs", self.epochs),
            ("steps", self.steps),
            ("patience", self.patience),
            ("log_every", Some(self.log_every)),
            ("valid_every", self.valid_every),
            ("save_every", self.save_every),
        ];
        for (name, count) in counts {
            ensure_setting!(count != Some(0), "training", name = 0, "at least 1");
        }
        // The other half is room for the context of a long line's pieces.
        let most = MAX_BATCH_ROWS / 2;
        ensure_setting!(self.batch_tokens <= most, "training", "batch_tokens" = self.batch_tokens, "at most {most}");
        ensure_setting!((0.0..1.0).contains(&self.hold), "training", "hold" = self.hold, "at least 0 and below 1");
        self.step(self.lr).check()
    }

    pub(crate) fn step(&self, lr: f32) -> Step {
        let Recipe { optimizer, momentum, betas, table_lr_scale, clip, weight_decay, dropout, seed, .. } = *self;
        Step { optimizer, lr, momentum, betas, table_lr_scale, clip, weight_decay, dropout, seed }
    }

    pub(super) fn order(&self, network: &Network) -> Order {
        match (self.mode, network.context()) {
            (Mode::Stream, Some(_)) => Order::Windows { window: self.window },
            (Mode::Stream, None) => Order::Lanes { window: self.window },
            (Mode::Sentence | Mode::Auto, Some(context)) => Order::Sentences { context: context - 1 },
            (Mode::Sentence | Mode::Auto, None) => Order::Sentences { context: self.window },
        }
    }
}
