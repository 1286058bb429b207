//! How a model is trained.

use serde::{Deserialize, Serialize};

#[cfg(feature = "cli")]
use super::flags::{betas, count};
use super::schedule::Schedule;
use crate::backend::{MAX_BATCH_ROWS, Optimizer, Step};
use crate::data::{Mode, Order};
use crate::error::{Result, ensure_setting};
use crate::tape::Network;

/// Makes [`Recipe`] and [`RecipeChanges`] from one list. Each entry has the arguments of its flag, its name, its type
/// and its default. A setting that a recipe may lack also has the type `Option`, after `as`.
macro_rules! settings {
    ($($(#[doc = $doc:literal])+ ($($flag:tt)*) $name:ident: $value:ty $(as $stored:ty)? = $default:expr;)+) => {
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
        // A stored recipe that is older than a setting gets its default, so that must be what was done before.
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct Recipe {
            $($(#[doc = $doc])+ pub $name: settings!(@first $($stored,)? $value),)+
        }

        /// The recipe of the preset `small`.
        impl Default for Recipe {
            fn default() -> Recipe {
                Recipe { $($name: $default,)+ }
            }
        }

        /// Changes to a [`Recipe`]. Each field that is set replaces the recipe's field of the same name.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[cfg_attr(feature = "cli", derive(clap::Args))]
        #[cfg_attr(feature = "cli", command(next_help_heading = "Recipe", about = None, long_about = None))]
        #[serde(deny_unknown_fields)]
        #[non_exhaustive]
        pub struct RecipeChanges {
            $(
                $(#[doc = $doc])+
                #[cfg_attr(feature = "cli", arg(long, allow_negative_numbers = true, $($flag)*))]
                pub $name: Option<$value>,
            )+
        }

        impl RecipeChanges {
            fn overwrite(&self, recipe: &mut Recipe) {
                $(if let Some(value) = self.$name {
                    recipe.$name = value.into();
                })+
            }
        }
    };
    (@first $first:ty $(, $second:ty)?) => { $first };
}

settings! {
    /// Whether each line starts afresh, or the lines are joined.
    (value_enum) mode: Mode = Mode::Stream;
    /// The length of a sequence in stream mode.
    (value_name = "N", value_parser = count::<usize>) window: usize = 256;
    /// The most targets in one update.
    (value_name = "N", value_parser = count::<usize>) batch_tokens: usize = 2048;
    /// Divides each update's batch into this many passes on each device, to fit its memory.
    (value_name = "N", value_parser = count::<usize>) accumulate: usize = 1;
    /// Stops after this many passes over the training text.
    (value_name = "N", value_parser = count::<u64>) epochs: u64 as Option<u64> = Some(5);
    /// Stops after this many updates.
    (value_name = "N", value_parser = count::<u64>) steps: u64 as Option<u64> = None;
    /// Stops after this many validations in a row that do not improve on the best.
    (value_name = "N", value_parser = count::<u64>) patience: u64 as Option<u64> = None;
    /// How a gradient changes the parameters; each has its own learning rate, momentum, clipping, decay and warm-up.
    (value_enum) optimizer: Optimizer = Optimizer::Nesterov;
    /// The learning rate, before the schedule and the warm-up scale it.
    (value_name = "RATE") lr: f32 = 1.0;
    /// How the learning rate falls.
    (value_enum) schedule: Schedule = Schedule::Plateau;
    /// The share of the run before the linear schedule starts to fall.
    (value_name = "SHARE") hold: f32 = 0.4;
    /// The steps over which the learning rate first rises from zero.
    (value_name = "N", value_parser = count::<u64>) warmup: u64 = 0;
    /// The momentum of Nesterov's step, and of Muon's.
    (value_name = "M") momentum: f32 = 0.99;
    /// How much of their past AdamW's means of the gradient and of its square keep.
    (value_name = "B1,B2", value_parser = betas) betas: [f32; 2] = [0.9, 0.99];
    /// Multiplies AdamW's learning rate for the embedding and the softmax's word vectors.
    (value_name = "X") table_lr_scale: f32 = 1.0;
    /// The largest gradient norm; 0 is no limit.
    (value_name = "NORM") clip: f32 = 0.1;
    /// Each step multiplies the parameters by 1 − lr times this.
    (value_name = "D") weight_decay: f32 = 5e-6;
    /// The share of channels that each dropout removes.
    (value_name = "P") dropout: f32 = 0.2;
    /// Decides a new model's weights, the order of the data and the dropout masks.
    (value_name = "N") seed: u64 = 1;
    /// The steps between lines of the metrics.
    (value_name = "N", value_parser = count::<u64>) log_every: u64 = 10;
    /// The steps between validations; by default an epoch.
    (value_name = "N", value_parser = count::<u64>) valid_every: u64 as Option<u64> = None;
    /// The steps between checkpoints; by default as many as take 15 minutes.
    (value_name = "N", value_parser = count::<u64>) save_every: u64 as Option<u64> = None;
}

impl RecipeChanges {
    /// Returns `base` with these changes. A length in `epochs` replaces one in `steps`, and the reverse. Another
    /// optimiser brings [its own rates](Recipe::with_optimizer).
    pub fn apply(&self, base: &Recipe) -> Recipe {
        let mut recipe = base.clone().with_optimizer(self.optimizer.unwrap_or(base.optimizer));
        if self.epochs.is_some() && base.epochs.is_none() {
            recipe.steps = None;
        }
        if self.steps.is_some() && base.steps.is_none() {
            recipe.epochs = None;
        }
        self.overwrite(&mut recipe);
        recipe
    }
}

impl Recipe {
    /// Returns the settings that have no effect beside the others, each with the reason.
    pub(crate) fn idle_settings(&self, network: &Network, validates: bool) -> Vec<(&'static str, &'static str)> {
        const FOR_ADAMW: &str = "it is for adamw and muon, and the optimiser is nesterov";
        const FOR_VALIDATION: &str = "it needs validation text, and the data has none";
        let has_no_windows = self.mode == Mode::Sentence && !network.has_time_steps();
        let rules = [
            ("window", has_no_windows, "it is for stream mode, and the mode is sentence"),
            ("momentum", !self.optimizer.uses_momentum(), "the optimiser is adamw, whose momentum is its first beta"),
            ("betas", !self.optimizer.uses_adamw(), FOR_ADAMW),
            ("table_lr_scale", !self.optimizer.uses_adamw(), FOR_ADAMW),
            ("hold", self.schedule != Schedule::Linear, "it is for the linear schedule"),
            ("patience", !validates, FOR_VALIDATION),
            ("valid_every", !validates, FOR_VALIDATION),
        ];
        rules.into_iter().filter(|&(_, is_idle, _)| is_idle).map(|(name, _, reason)| (name, reason)).collect()
    }

    /// The rate of `step`, counted from 1, which starts when the share `done` of the run is over.
    pub(crate) fn rate(&self, step: u64, done: f64, plateaus: u32) -> f32 {
        let rise = if step < self.warmup { step as f64 / self.warmup as f64 } else { 1.0 };
        (f64::from(self.lr) * rise * self.schedule.factor(done, self.hold, plateaus)) as f32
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

    pub(crate) fn order(&self, network: &Network) -> Order {
        /// A scan reads this many tokens again before each piece of a line that is longer than a batch.
        const SCAN_CONTEXT: usize = 128;
        let window = self.window;
        match (self.mode, network.has_time_steps()) {
            (Mode::Stream, true) => Order::Lanes { window },
            // A scan could carry its memory along lanes too, but it learns more from shuffled windows.
            (Mode::Stream, false) => Order::Windows { window },
            (Mode::Sentence | Mode::Auto, true) => Order::Sentences { context: window },
            (Mode::Sentence | Mode::Auto, false) => {
                Order::Sentences { context: network.context().map_or(SCAN_CONTEXT, |context| context - 1) }
            }
        }
    }
}
