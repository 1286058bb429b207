//! Refuses training that will not fit in memory, before anything is allocated.

use super::parts::Divider;
use super::stepper::Stepper;
use super::validation;
use crate::backend::{Dropout, Learn, Room};
use crate::data::{Batch, Cursor, Dataset, Mode, SplitName, Vocabulary};
use crate::error::{Error, Remedy, Result};
use crate::settings::Recipe;
use crate::tape::Network;

/// Batches differ a little, so the first few are looked at: up to this many, and this many tokens.
const SAMPLE_BATCHES: usize = 32;
const SAMPLE_TOKENS: usize = 1 << 20;
/// One part in this many is added for larger batches later, and for what libraries take.
const MARGIN: usize = 16;

/// The error gives the memory that is needed, and what to change.
pub(super) fn check_fit(
    room: &Room,
    network: &Network,
    dataset: &Dataset,
    recipe: &Recipe,
    ranks: usize,
) -> Result<()> {
    let needs = Needs::new(room, network, dataset, recipe, ranks)?;
    let needed = needs.bytes(recipe.accumulate);
    if needed <= room.free_bytes {
        return Ok(());
    }
    let mut remedy = Remedy::SmallerModel(needs.parameters);
    let mut passes = recipe.accumulate;
    while needs.parameters < room.free_bytes && passes < recipe.batch_tokens {
        passes = (2 * passes).min(recipe.batch_tokens);
        if needs.bytes(passes) <= room.free_bytes {
            remedy = Remedy::Accumulate(passes);
            break;
        }
    }
    Err(Error::OutOfMemory {
        operation: "training".to_owned(),
        needed_bytes: needed,
        free_bytes: room.free_bytes,
        is_gpu: room.is_gpu(),
        remedy,
    })
}

pub(super) struct Needs<'a> {
    room: &'a Room,
    network: &'a Network,
    divider: Divider,
    sample: Vec<Batch>,
    learn: Learn,
    parameters: usize,
    recipe: &'a Recipe,
    ranks: usize,
    validation_tokens: usize,
}

impl<'a> Needs<'a> {
    pub fn new(
        room: &'a Room,
        network: &'a Network,
        dataset: &Dataset,
        recipe: &'a Recipe,
        ranks: usize,
    ) -> Result<Self> {
        let Stepper { batches, divider, .. } = Stepper::new(network, dataset, recipe, ranks)?;
        let mut sample = vec![Batch::new(); (SAMPLE_TOKENS / recipe.batch_tokens).clamp(1, SAMPLE_BATCHES)];
        sample.iter_mut().try_fold(Cursor::default(), |cursor, batch| batches.fill(cursor, batch))?;
        Ok(Needs {
            room,
            network,
            divider,
            sample,
            learn: Learn {
                dropout: Dropout::new(recipe.dropout, 0, 0),
                loss_scale: 1.0,
                accumulate: false,
                update: Some(recipe.step(recipe.lr)),
            },
            parameters: room.parameter_bytes(network, recipe.optimizer),
            recipe,
            ranks,
            validation_tokens: dataset.split(SplitName::Valid).map_or(0, |split| split.tokens() as usize),
        })
    }

    /// Returns what one rank takes, with at most this many passes to a step.
    pub fn bytes(&self, accumulate: usize) -> usize {
        let mut divider = self.divider;
        divider.accumulate = accumulate;
        let mut parts = Vec::new();
        for batch in &self.sample {
            for pass in 0..divider.passes(batch).min(SAMPLE_BATCHES) {
                divider.fill(batch, 0, pass, parts.push_mut(Batch::new()));
            }
        }
        let training = self.room.pass_bytes(self.network, &parts, Some(&self.learn));
        let bytes = self.parameters + training.max(self.validation_bytes(accumulate));
        bytes + bytes / MARGIN
    }

    /// The worst batch in sentence mode is one of empty lines.
    fn validation_bytes(&self, accumulate: usize) -> usize {
        let recipe = Recipe { accumulate, ..self.recipe.clone() };
        let tokens = validation::batch_tokens(self.network, &recipe, self.ranks).min(self.validation_tokens);
        if tokens == 0 {
            return 0;
        }
        let segment_tokens = if recipe.mode == Mode::Sentence { 1 } else { tokens };
        let mut batch = Batch::new();
        for ids in vec![Vocabulary::EOS; tokens].chunks(segment_tokens) {
            batch.push_at(0, ids, ids);
        }
        self.room.pass_bytes(self.network, &[batch], None)
    }
}
