//! Takes a run's batches to an engine, each in as many passes as this rank makes.

use super::parts::Divider;
use crate::backend::{Carried, Engine, Part, Step};
use crate::data::{Batch, Batches, Cursor, Dataset, Order};
use crate::error::Result;
use crate::ranks::Team;
use crate::settings::Recipe;
use crate::tape::Network;

pub(super) struct Stepper<'a> {
    pub batches: Batches<'a>,
    pub divider: Divider,
    /// The batch that was last filled.
    pub batch: Batch,
    part: Batch,
    /// Each lane's recurrent state, if state carries from one batch to the next. Only this rank's are up to date.
    pub lanes: Option<Vec<Option<Carried>>>,
}

impl<'a> Stepper<'a> {
    pub fn new(network: &Network, dataset: &'a Dataset, recipe: &Recipe, ranks: usize) -> Result<Stepper<'a>> {
        let order = recipe.order(network);
        let batches = Batches::new(dataset.train(), order, recipe.batch_tokens, recipe.seed)?;
        let divider = Divider::new(network, &batches, order, ranks, recipe.accumulate)?;
        let lanes = matches!(order, Order::Lanes { .. }).then(Vec::new);
        Ok(Stepper { batches, divider, batch: Batch::new(), part: Batch::new(), lanes })
    }

    /// Builds the batch at `cursor`, and returns the next cursor.
    pub fn fill(&mut self, cursor: Cursor) -> Result<Cursor> {
        self.batches.fill(cursor, &mut self.batch)
    }

    /// Starts a step on the batch that was filled at `cursor`. If that fails, the lanes are still those of the step
    /// before.
    pub fn submit(&mut self, engine: &mut Engine, team: &Team, cursor: Cursor, step: &Step) -> Result<()> {
        let mut lanes = self.lanes.clone();
        if let Some(lanes) = &mut lanes {
            if cursor.index == 0 {
                lanes.clear();
            }
            lanes.resize(self.batch.lanes.len(), None);
        }
        let targets = self.batch.target_count();
        let passes = self.divider.passes(&self.batch);
        for pass in 0..passes {
            let own = self.divider.fill(&self.batch, team.rank, pass, &mut self.part);
            let part = Part { targets, is_first: pass == 0, is_last: pass + 1 == passes };
            let Some(carried) = &mut lanes else {
                engine.submit(&self.part, &mut [], step, part)?;
                continue;
            };
            // A lane's first segment takes its state, and its last leaves the next.
            let (own, carried) = (&self.batch.lanes[own.clone()], &mut carried[own]);
            let offset = own.first().map_or(0, |lane| lane.segments.start);
            let mut states = vec![None; self.part.segments.len()];
            for (lane, state) in own.iter().zip(&mut *carried).filter(|(lane, _)| !lane.starts_afresh) {
                states[lane.segments.start - offset] = state.take();
            }
            engine.submit(&self.part, &mut states, step, part)?;
            for (lane, state) in own.iter().zip(carried) {
                *state = states[lane.segments.end - 1 - offset].take();
            }
        }
        self.lanes = lanes;
        Ok(())
    }

    /// Returns every lane's state, from the rank that has it.
    pub fn gather_lanes(&self, engine: &mut Engine, team: &Team) -> Result<Vec<Vec<u8>>> {
        let Some(lanes) = &self.lanes else { return Ok(Vec::new()) };
        let own = lanes[self.divider.lanes_of(team.rank, lanes.len())].iter().flatten();
        let exported = own.map(|lane| engine.export_state(lane)).collect::<Result<Vec<_>>>()?;
        Ok(team.exchange(exported)?.concat())
    }
}
