//! What the training loop does next. It is a pure function, so every rank decides alike from what they agree on.

use super::health::{Condition, Health, is_milestone};
use super::record::{Position, RunRecord};

/// This many steps in a row that are not finite end training. As many with a hopeless loss have the weights examined.
pub(super) const MOST_BAD_STEPS_IN_A_ROW: u64 = 20;

/// What the loop has seen that a run's record does not hold.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Observation {
    pub is_interrupted: bool,
    /// Whether the clock asks for a checkpoint.
    pub interval_has_passed: bool,
    pub hopeless_steps_in_a_row: u64,
    /// The present weights' loss on the sample of the training text, once they have been examined.
    pub sample_loss: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Step,
    /// Waits for the steps in flight, and measures the sample's loss.
    Examine,
    Validate {
        may_be_best: bool,
    },
    Save {
        as_model: bool,
    },
    Diverge,
    Stop,
}

/// `saved` is the run as its checkpoint has it.
pub(super) fn next(run: &RunRecord, saved: Option<&RunRecord>, seen: &Observation, health: Health) -> Action {
    let position = &run.position;
    let has_ended = run.ending().is_some();
    let has_moved = position.step > saved.map_or(0, |saved| saved.position.step);
    let has_new_model = has_new_model(position, saved);
    // Whether hopeless weights end the run here must not depend on when it is saved.
    let verdict_is_due = has_ended
        || has_new_model
        || position.owed_validation.is_some()
        || (has_moved && is_milestone(position.step))
        || seen.hopeless_steps_in_a_row >= MOST_BAD_STEPS_IN_A_ROW;
    let is_scheduled =
        run.recipe.save_every.map_or(seen.interval_has_passed, |every| position.step.is_multiple_of(every));
    let save_is_due = is_scheduled || seen.is_interrupted;

    let Some(loss) = seen.sample_loss else {
        return if verdict_is_due || (has_moved && save_is_due) { Action::Examine } else { Action::Step };
    };
    let condition = health.judge(loss);
    let is_sound = condition == Condition::Sound;
    if verdict_is_due && condition == Condition::Hopeless {
        Action::Diverge
    } else if position.owed_validation.is_some() && !seen.is_interrupted {
        Action::Validate { may_be_best: is_sound }
    } else if has_ended && !is_sound {
        Action::Diverge
    } else if is_sound && saved != Some(run) && (has_ended || has_new_model || save_is_due) {
        Action::Save { as_model: is_the_model(position, loss, health) }
    } else if has_ended || seen.is_interrupted {
        Action::Stop
    } else {
        Action::Step
    }
}

/// Whether the present weights must become the model: they validated best, start a fine-tuning, or replace a lost one.
fn has_new_model(position: &Position, saved: Option<&RunRecord>) -> bool {
    let is_new_best = position.best.is_some() && position.best != saved.and_then(|saved| saved.position.best);
    is_new_best || (position.model_step.is_none() && (position.start_loss.is_some() || saved.is_some()))
}

/// Until a validation can judge, the model is the latest weights, unless they are worse than a fine-tuning's start or
/// a setback from the model that is there.
pub(super) fn is_the_model(position: &Position, sample_loss: f64, health: Health) -> bool {
    let is_worse_than = |other: Option<f64>| other.is_some_and(|other| sample_loss > other);
    let is_setback = is_worse_than(position.model_loss) && health.is_setback(sample_loss);
    let is_fit = !is_setback && !is_worse_than(position.start_loss);
    position.model_step.is_none() || position.best.map_or(is_fit, |best| best.step == position.step)
}

#[cfg(test)]
mod tests {
    use super::Action::{Diverge, Examine, Save, Step, Stop, Validate};
    use super::*;
    use crate::data::Dataset;
    use crate::model::Config;
    use crate::settings::Recipe;
    use crate::train::record::{Best, Origin, OwedValidation};

    const SOUND: f64 = 3.0;
    const SETBACK: f64 = 5.0;
    const DOUBTFUL: f64 = 7.5;
    const HOPELESS: f64 = 20.0;

    /// The run was saved at step 5, with its model, and ends at step 100. Each word of `facts` changes that.
    fn decide(step: u64, facts: &str, sample_loss: Option<f64>) -> Action {
        let recipe = Recipe { epochs: None, steps: Some(100), ..Recipe::default() };
        let dataset = Dataset::from_text("a", None).unwrap();
        let mut saved = RunRecord::new(Config::preset("tiny").unwrap(), recipe, &dataset, Origin::default());
        saved.position = Position { step: 5, model_step: Some(5), model_loss: Some(4.0), ..Position::default() };
        let mut run = saved.clone();
        run.position.step = step;
        let mut seen = Observation { sample_loss, ..Observation::default() };
        for fact in facts.split_whitespace() {
            match fact {
                "interrupted" => seen.is_interrupted = true,
                "interval" => seen.interval_has_passed = true,
                "bad-steps" => seen.hopeless_steps_in_a_row = MOST_BAD_STEPS_IN_A_ROW,
                "every-5" => run.recipe.save_every = Some(5),
                "owed" => run.position.owed_validation = Some(OwedValidation { epoch: 1, steers: true }),
                "best" => run.position.best = Some(Best { step, loss: 4.0 }),
                "old-best" => [&mut run, &mut saved]
                    .into_iter()
                    .for_each(|run| run.position.best = Some(Best { step: 5, loss: 4.0 })),
                "lost" => run.position.model_step = None,
                other => panic!("{other}"),
            }
        }
        next(&run, Some(&saved), &seen, Health::new(3000, Some(4.0)))
    }

    #[test]
    fn each_situation_has_its_action() {
        for (step, facts, loss, action) in [
            (7, "", None, Step),
            (16, "", None, Examine),
            (100, "", None, Examine),
            (7, "bad-steps", None, Examine),
            (7, "interval", None, Examine),
            (7, "interval every-5", None, Step),
            (10, "every-5", None, Examine),
            // There is nothing to save before the first step.
            (5, "every-5 interrupted", None, Step),
            (5, "lost", None, Examine),
            (16, "", Some(SOUND), Step),
            (16, "", Some(DOUBTFUL), Step),
            (16, "", Some(HOPELESS), Diverge),
            (7, "bad-steps", Some(HOPELESS), Diverge),
            (7, "interval", Some(HOPELESS), Step),
            (7, "interrupted", Some(DOUBTFUL), Stop),
            (100, "", Some(DOUBTFUL), Diverge),
            (7, "owed", Some(SOUND), Validate { may_be_best: true }),
            (7, "owed", Some(DOUBTFUL), Validate { may_be_best: false }),
            (7, "owed interrupted", Some(SOUND), Save { as_model: true }),
            (7, "best", Some(SETBACK), Save { as_model: true }),
            (7, "old-best", Some(SOUND), Step),
            (100, "old-best", Some(SOUND), Save { as_model: false }),
            (7, "interval", Some(SOUND), Save { as_model: true }),
            (7, "interval", Some(SETBACK), Save { as_model: false }),
            (5, "lost", Some(SETBACK), Save { as_model: true }),
            (5, "interrupted", Some(SOUND), Stop),
        ] {
            assert_eq!(decide(step, facts, loss), action, "step {step}, {facts}, {loss:?}");
        }
    }
}
