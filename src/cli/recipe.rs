//! The flags that say how to train.

use gcnn::Optimizer;
use gcnn::data::Mode;
use gcnn::train::{Recipe, RecipeChanges, Schedule};

use crate::cli::output::grouped;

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
    /// How a gradient changes the parameters; another than the preset's brings its own rate, momentum, clip and decay
    #[arg(long, value_enum)]
    optimizer: Option<Optimizer>,
    /// The learning rate
    #[arg(long, value_name = "RATE")]
    lr: Option<f32>,
    /// How the learning rate falls
    #[arg(long, value_enum)]
    schedule: Option<Schedule>,
    /// The share of the run before the linear schedule starts to fall
    #[arg(long, value_name = "SHARE")]
    hold: Option<f32>,
    /// Raise the learning rate from zero over the first N steps
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,
    /// The momentum of nesterov and of muon
    #[arg(long, value_name = "M")]
    momentum: Option<f32>,
    /// How fast AdamW's means of the gradient and of its square forget, in adamw and muon
    #[arg(long, value_name = "B1,B2", value_parser = betas)]
    betas: Option<[f32; 2]>,
    /// Multiplies the learning rate of the embedding and the softmax's word vectors, in adamw and muon
    #[arg(long, value_name = "X")]
    table_lr_scale: Option<f32>,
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

fn betas(text: &str) -> Result<[f32; 2], &'static str> {
    let numbers: Option<Vec<f32>> = text.split(',').map(|beta| beta.trim().parse().ok()).collect();
    numbers.and_then(|numbers| numbers.try_into().ok()).ok_or("the betas are two numbers with a comma between them")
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
        changes.optimizer = self.optimizer;
        changes.lr = self.lr;
        changes.schedule = self.schedule;
        changes.hold = self.hold;
        changes.warmup = self.warmup;
        changes.momentum = self.momentum;
        changes.betas = self.betas;
        changes.table_lr_scale = self.table_lr_scale;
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
    let Recipe { mode, window, optimizer, lr, clip, weight_decay, dropout, .. } = recipe;
    let window = (*window).min(recipe.batch_tokens);
    let window = if *mode == Mode::Stream { format!(", windows of {window}") } else { String::new() };
    let passes = if recipe.accumulate > 1 { format!(" in {} passes", recipe.accumulate) } else { String::new() };
    let schedule = format!("{:?}", recipe.schedule).to_lowercase();
    let mut rates = format!("lr {lr} ({schedule})");
    if optimizer.uses_momentum() {
        rates += &format!(", momentum {}", recipe.momentum);
    }
    if optimizer.uses_adamw() {
        let [first, second] = recipe.betas;
        rates += &format!(", betas {first} and {second}, tables at {}× the rate", recipe.table_lr_scale);
    }
    let limits = [
        recipe.epochs.map(|epoch| format!("after epoch {epoch}")),
        recipe.steps.map(|step| format!("after step {}", grouped(step))),
        recipe.patience.map(|count| format!("after {count} validations in a row that do not improve")),
    ];
    format!(
        "batch: {} tokens{passes}, {mode} mode{window}\n\
         update: {optimizer}, {rates}, clip {clip}, decay {weight_decay}, dropout {dropout}\n\
         stop: {}",
        grouped(recipe.batch_tokens),
        limits.into_iter().flatten().collect::<Vec<_>>().join(", or "),
    )
}
