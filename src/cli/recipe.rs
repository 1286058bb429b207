//! The flags that say how to train.

use gcnn::data::Mode;
use gcnn::train::{Recipe, RecipeChanges, Schedule};

use crate::output::grouped;

#[derive(clap::Args)]
#[command(next_help_heading = "Recipe (the preset supplies defaults)", allow_negative_numbers = true)]
pub(super) struct RecipeArgs {
    /// Whether each line starts afresh, or the lines are joined
    #[arg(long, value_enum)]
    mode: Option<Mode>,
    /// The length of a sequence in stream mode
    #[arg(long, value_name = "N")]
    window: Option<usize>,
    /// Stop after N passes over the training text
    #[arg(long, value_name = "N")]
    epochs: Option<u64>,
    /// Stop after N updates; given alone, it overrides the preset's epochs
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Stop after N validations in a row that do not improve
    #[arg(long, value_name = "N")]
    patience: Option<u64>,
    /// The most targets in one update
    #[arg(long, value_name = "N")]
    batch_tokens: Option<usize>,
    /// Divide each update's batch into N passes on each device, to fit its memory
    #[arg(long, value_name = "N")]
    accumulate: Option<usize>,
    /// The learning rate
    #[arg(long, value_name = "RATE")]
    lr: Option<f32>,
    /// How the learning rate falls
    #[arg(long, value_enum)]
    schedule: Option<Schedule>,
    /// Raise the learning rate from zero over the first N steps
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,
    /// Nesterov momentum
    #[arg(long, value_name = "M")]
    momentum: Option<f32>,
    /// The largest gradient norm; 0 is off
    #[arg(long, value_name = "NORM")]
    clip: Option<f32>,
    /// Each step multiplies the parameters by 1 − lr · D
    #[arg(long, value_name = "D")]
    weight_decay: Option<f32>,
    /// The share of channels that each dropout removes
    #[arg(long, value_name = "P")]
    dropout: Option<f32>,
    /// Decides the initial weights, the order of the data and the dropout masks
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Steps between lines of metrics.jsonl
    #[arg(long, value_name = "N")]
    log_every: Option<u64>,
    /// Steps between validations [default: an epoch]
    #[arg(long, value_name = "N")]
    valid_every: Option<u64>,
    /// Steps between checkpoints [default: 15 minutes]
    #[arg(long, value_name = "N")]
    save_every: Option<u64>,
}

impl RecipeArgs {
    pub fn changes(&self) -> RecipeChanges {
        let mut changes = RecipeChanges::default();
        changes.mode = self.mode;
        changes.window = self.window;
        changes.batch_tokens = self.batch_tokens;
        changes.accumulate = self.accumulate;
        changes.epochs = self.epochs;
        changes.steps = self.steps;
        changes.patience = self.patience;
        changes.lr = self.lr;
        changes.schedule = self.schedule;
        changes.warmup = self.warmup;
        changes.momentum = self.momentum;
        changes.clip = self.clip;
        changes.weight_decay = self.weight_decay;
        changes.dropout = self.dropout;
        changes.seed = self.seed;
        changes.log_every = self.log_every;
        changes.valid_every = self.valid_every;
        changes.save_every = self.save_every;
        changes
    }
}

/// The batches, the optimiser and the stopping rule, on a line each.
pub(super) fn describe(recipe: &Recipe) -> String {
    let Recipe { mode, window, lr, momentum, clip, weight_decay, dropout, .. } = recipe;
    let window = (*window).min(recipe.batch_tokens);
    let window = if *mode == Mode::Stream { format!(", windows of {window}") } else { String::new() };
    let passes = if recipe.accumulate > 1 { format!(" in {} passes", recipe.accumulate) } else { String::new() };
    let schedule = format!("{:?}", recipe.schedule).to_lowercase();
    let limits = [
        recipe.epochs.map(|epoch| format!("after epoch {epoch}")),
        recipe.steps.map(|step| format!("after step {}", grouped(step))),
        recipe.patience.map(|count| format!("after {count} validations in a row that do not improve")),
    ];
    format!(
        "batch: {} tokens{passes}, {mode} mode{window}\n\
         update: lr {lr} ({schedule}), momentum {momentum}, clip {clip}, decay {weight_decay}, dropout {dropout}\n\
         stop: {}",
        grouped(recipe.batch_tokens),
        limits.into_iter().flatten().collect::<Vec<_>>().join(", or "),
    )
}
