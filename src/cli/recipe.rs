//! A recipe in words.

use gcnn::data::Mode;
use gcnn::train::{Recipe, Schedule};

use crate::cli::output::grouped;

/// The batches, the optimiser and the stopping rule, on a line each.
pub(super) fn describe(recipe: &Recipe) -> String {
    let Recipe { mode, window, optimizer, lr, clip, weight_decay, dropout, seed, .. } = recipe;
    let window = grouped(recipe.batch_tokens.min(*window));
    let window = if *mode == Mode::Stream { format!(", windows of {window}") } else { String::new() };
    let passes = if recipe.accumulate > 1 { format!(" in {} passes", recipe.accumulate) } else { String::new() };
    let schedule = format!("{:?}", recipe.schedule).to_lowercase();
    let hold = if recipe.schedule == Schedule::Linear { format!(", hold {}", recipe.hold) } else { String::new() };
    let mut rates = format!("lr {lr} ({schedule}{hold}), warmup {}", grouped(recipe.warmup));
    if optimizer.uses_momentum() {
        rates += &format!(", momentum {}", recipe.momentum);
    }
    if optimizer.uses_adamw() {
        let [first, second] = recipe.betas;
        rates += &format!(", betas {first},{second}, tables at {}× the rate", recipe.table_lr_scale);
    }
    let limits = [
        recipe.epochs.map(|epoch| format!("after epoch {epoch}")),
        recipe.steps.map(|step| format!("after step {}", grouped(step))),
        recipe.patience.map(|count| format!("after {count} validations in a row that do not improve")),
    ];
    format!(
        "batch: {} tokens{passes}, {mode} mode{window}\n\
         update: {optimizer}, {rates}, clip {clip}, decay {weight_decay}, dropout {dropout}, seed {seed}\n\
         stop: {}",
        grouped(recipe.batch_tokens),
        limits.into_iter().flatten().collect::<Vec<_>>().join(", or "),
    )
}
