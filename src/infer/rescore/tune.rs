//! Finds the weights with the fewest word errors.
//!
//! The count of errors is a staircase, and its lowest step on a small set is mostly luck. So this minimises the
//! *expected* errors, when each hypothesis is drawn in proportion to the exponential of its weighted score. A penalty on
//! the weights' size keeps that distribution from collapsing onto one hypothesis.

use super::{ScoredLists, Weights, WordErrors, dot};
use crate::error::{Result, ensure};

/// The penalty is this many errors times half the sum of the squared weights, with every score at unit spread.
const PENALTY: f64 = 3.0;
const STEPS: usize = 400;
/// The length of the first step. Later ones shrink in a line to nothing.
const FIRST_STRIDE: f64 = 0.3;
/// The share of its running means that each step keeps.
const MOMENTUM: f64 = 0.9;

/// A score is a stand-in, such as -9999, if it lies this many times as far from its list's median as nearly all do.
const FARTHEST: f64 = 20.0;

/// One utterance's hypotheses.
struct List {
    /// Each score less its mean over the list, and over its spread in all lists.
    scores: Vec<Vec<f64>>,
    errors: Vec<usize>,
}

impl ScoredLists {
    /// Finds weights for the lists' fields, the model's score and the length. The first that counts is 1, or −1 if that
    /// score is a cost. `errors` come from the same lists, which should not be those that the weights are judged on.
    pub fn tune(&self, errors: &WordErrors) -> Result<Weights> {
        errors.check_lists(&self.lists)?;
        let mut lists = Vec::new();
        for (utterance, errors) in self.lists.utterances.iter().zip(&errors.errors) {
            let scores = utterance.hypotheses.iter().map(|hypothesis| hypothesis.scores.clone()).collect();
            let list = lists.push_mut(List { scores, errors: errors.iter().map(|errors| errors.words).collect() });
            list.retain(|scores| scores.iter().all(|score| score.is_finite()));
        }
        lists.retain(|list| !list.scores.is_empty());
        let columns = self.lists.fields.len() + 2;
        (0..self.lists.fields.len()).for_each(|column| drop_stand_ins(&mut lists, column));
        let has_a_choice = lists.iter().any(|list| list.errors.iter().any(|&errors| errors != list.errors[0]));
        ensure!(has_a_choice, "no choice among the hypotheses changes the errors, so there is nothing to tune");
        let spreads: Vec<f64> = (0..columns).map(|column| standardize(&mut lists, column)).collect();
        let factors: Vec<f64> = descend(&lists, columns).iter().zip(spreads).map(|(weight, by)| weight / by).collect();
        let unit = factors.iter().find(|&&factor| factor != 0.0).map_or(1.0, |factor| factor.abs());
        let rounded = factors.iter().map(|factor| to_four_digits(factor / unit)).collect();
        Ok(Weights::of_columns(&self.lists.fields, rounded))
    }
}

/// Such a hypothesis never wins, but it would decide the spread of its score.
fn drop_stand_ins(lists: &mut [List], column: usize) {
    let quantile = |mut values: Vec<f64>, share: f64| {
        values.sort_unstable_by(f64::total_cmp);
        values.get((share * values.len() as f64) as usize).copied().unwrap_or(0.0)
    };
    let of = |list: &List| list.scores.iter().map(|scores| scores[column]).collect::<Vec<_>>();
    let medians: Vec<f64> = lists.iter().map(|list| quantile(of(list), 0.5)).collect();
    let distances = lists
        .iter()
        .zip(&medians)
        .flat_map(|(list, median)| of(list).into_iter().map(move |score| (score - median).abs()));
    let usual = quantile(distances.filter(|&distance| distance > 0.0).collect(), 0.8);
    for (list, median) in lists.iter_mut().zip(medians) {
        list.retain(|scores| (scores[column] - median).abs() <= FARTHEST * usual);
    }
}

/// Brings one score to a mean of 0 in each list and a spread of 1 in all. Returns what it was divided by.
fn standardize(lists: &mut [List], column: usize) -> f64 {
    let mut squares = 0.0;
    let mut count = 0.0;
    for list in lists.iter_mut() {
        // Going by the first score leaves exact zeros where all are equal.
        let first = list.scores[0][column];
        let mean = list.scores.iter().map(|scores| scores[column] - first).sum::<f64>() / list.scores.len() as f64;
        for scores in &mut list.scores {
            scores[column] = (scores[column] - first) - mean;
            squares += scores[column].powi(2);
            count += 1.0;
        }
    }
    let spread = if squares > 0.0 { f64::sqrt(squares / count) } else { 1.0 };
    for scores in lists.iter_mut().flat_map(|list| &mut list.scores) {
        scores[column] /= spread;
    }
    spread
}

/// Follows the mean gradient from zero, in steps whose length does not depend on the number of lists.
fn descend(lists: &[List], columns: usize) -> Vec<f64> {
    let mut weights = vec![0.0; columns];
    let mut direction = vec![0.0; columns];
    let mut mean_square = 0.0;
    for step in 0..STEPS {
        let mut gradient: Vec<f64> = weights.iter().map(|weight| PENALTY * weight).collect();
        for list in lists {
            list.add_gradient(&weights, &mut gradient);
        }
        mean_square = MOMENTUM * mean_square + (1.0 - MOMENTUM) * dot(&gradient, &gradient);
        let stride = FIRST_STRIDE * (1.0 - step as f64 / STEPS as f64) / mean_square.sqrt().max(1e-9);
        for ((weight, direction), slope) in weights.iter_mut().zip(&mut direction).zip(gradient) {
            *direction = MOMENTUM * *direction + (1.0 - MOMENTUM) * slope;
            *weight -= stride * *direction;
        }
    }
    weights
}

impl List {
    fn retain(&mut self, keeps: impl Fn(&[f64]) -> bool) {
        let hypotheses = self.scores.drain(..).zip(self.errors.drain(..));
        (self.scores, self.errors) = hypotheses.filter(|(scores, _)| keeps(scores)).unzip();
    }

    /// Adds the gradient of the list's expected errors, which is the covariance of each score with the errors.
    fn add_gradient(&self, weights: &[f64], gradient: &mut [f64]) {
        let sums: Vec<f64> = self.scores.iter().map(|scores| dot(weights, scores)).collect();
        let highest = sums.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let odds: Vec<f64> = sums.iter().map(|sum| (sum - highest).exp()).collect();
        let total: f64 = odds.iter().sum();
        let expected = odds.iter().zip(&self.errors).map(|(odds, &errors)| odds * errors as f64).sum::<f64>() / total;
        for ((scores, odds), &errors) in self.scores.iter().zip(odds).zip(&self.errors) {
            let share = odds / total * (errors as f64 - expected);
            for (slope, score) in gradient.iter_mut().zip(scores) {
                *slope += share * score;
            }
        }
    }
}

fn to_four_digits(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}
