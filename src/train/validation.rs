//! Validation, shared out between ranks by lines.

use std::ops::ControlFlow;

use super::parts::share;
use crate::data::{Mode, Split};
use crate::error::{Error, Result};
use crate::infer::Scoring;
use crate::model::Model;
use crate::ranks::Team;
use crate::settings::Recipe;
use crate::tape::Network;

/// A batch of this many tokens takes little memory beside any model, and smaller ones would only be slow.
const FEWEST_BATCH_TOKENS: usize = 256;

/// Returns the size of validation's batches, which fit wherever training's do. It follows from the recipe and not from
/// the free memory, so that a resumed run validates to the same bits.
pub(super) fn batch_tokens(network: &Network, recipe: &Recipe, ranks: usize) -> usize {
    let pass_tokens = recipe.batch_tokens / recipe.accumulate / ranks;
    // On a GPU every line is followed by gap rows, so the shortest take a row for each tap.
    let rows_per_token = if recipe.mode == Mode::Sentence { network.most_taps() } else { 1 };
    (pass_tokens / rows_per_token).clamp(FEWEST_BATCH_TOKENS, Scoring::default().batch_tokens)
}

pub(super) fn scoring(network: &Network, recipe: &Recipe, ranks: usize) -> Scoring {
    Scoring { mode: recipe.mode, batch_tokens: batch_tokens(network, recipe, ranks), ..Scoring::default() }
}

/// Returns how many of the ranks share a validation.
pub(super) fn readers(network: &Network, recipe: &Recipe, ranks: usize) -> usize {
    // A recurrence reads a stream from its start, so no rank could begin in the middle.
    let is_serial = recipe.mode == Mode::Stream && network.context().is_none();
    if is_serial { 1 } else { ranks }
}

/// Returns the mean loss of `split`, with the same bits on every rank, or `None` if any rank's `progress` broke.
/// `progress` is given the lines that this rank has done.
pub(super) fn validation_loss(
    model: &Model,
    split: &Split,
    recipe: &Recipe,
    team: &Team,
    progress: &mut dyn FnMut(u64) -> ControlFlow<()>,
) -> Result<Option<f64>> {
    let network = model.network();
    let readers = readers(&network, recipe, team.size);
    let lines = share(split.lines() as usize, team.rank, readers);
    let scoring = scoring(&network, recipe, team.size);

    let mut own_share = Some(0.0);
    if team.rank < readers && !lines.is_empty() {
        let lines = lines.start as u64..lines.end as u64;
        own_share = match model.evaluate_lines(split, lines, &scoring, &mut |so_far| progress(so_far.lines)) {
            Ok(Some(part)) => Some(part.loss * (part.tokens as f64 / split.tokens() as f64)),
            Ok(None) => None,
            Err(Error::NotFinite) => Some(f64::NAN),
            Err(error) => return Err(error),
        };
    }
    // The shares travel as bits, since JSON has no NaN.
    let shares = team.exchange(own_share.map(f64::to_bits))?;
    Ok(shares.into_iter().map(|share| share.map(f64::from_bits)).sum())
}
