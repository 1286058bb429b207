//! Draws the next token of some states.

use super::next_word::{Candidate, likelier_first, visit_cluster};
use crate::backend::Carried;
use crate::data::Mode;
use crate::error::{Result, ensure_setting};
use crate::model::Model;
use crate::random::Rng;

/// The most log-probabilities of whole distributions that are held at once.
const MOST_ENTRIES: usize = 1 << 22;

/// How text is generated. Start from `Sampling::default()`, 50 tokens from the model's own distribution, and set fields.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// How many tokens to generate, each `</s>` included.
    pub tokens: usize,
    /// What log-probabilities are divided by. 0 always takes the likeliest word.
    pub temperature: f32,
    /// Keeps only this many of the likeliest words.
    pub top_k: Option<usize>,
    /// Then keeps the fewest likeliest words that hold this share of what is left. Above 0 and at most 1.
    pub top_p: f32,
    /// The same seed gives the same text.
    pub seed: u64,
    /// Whether each line starts afresh; by default as the model was trained.
    pub mode: Option<Mode>,
}

impl Default for Sampling {
    fn default() -> Sampling {
        Sampling { tokens: 50, temperature: 1.0, top_k: None, top_p: 1.0, seed: 1, mode: None }
    }
}

impl Sampling {
    /// Refuses what generating would, without a model.
    pub fn check(&self) -> Result<()> {
        let Sampling { temperature, top_k, top_p, .. } = *self;
        let is_usable = temperature.is_finite() && temperature >= 0.0;
        ensure_setting!(is_usable, "generating", "temperature" = temperature, "0 or more, and finite");
        ensure_setting!(top_p > 0.0 && top_p <= 1.0, "generating", "top_p" = top_p, "above 0 and at most 1");
        ensure_setting!(top_k != Some(0), "generating", "top_k" = 0, "at least 1");
        Ok(())
    }
}

pub(super) struct Sampler<'a> {
    pub model: &'a Model,
    pub sampling: Sampling,
    /// The ids that are never drawn, in rising order.
    pub barred: Vec<u32>,
}

impl Sampler<'_> {
    /// Each state draws with its own generator, so the others make no difference to it.
    pub fn sample(&self, states: &[&Carried], rngs: &mut [&mut Rng]) -> Result<Vec<Candidate>> {
        let Sampling { temperature, top_k, top_p, .. } = self.sampling;
        let is_plain = (temperature, top_k, top_p) == (1.0, None, 1.0);
        let mut drawn = if is_plain { self.sample_by_cluster(states, rngs)? } else { vec![None; states.len()] };
        // A second draw, from the allowed words alone, leaves each of them its share.
        let waiting: Vec<usize> = (0..states.len()).filter(|&state| drawn[state].is_none()).collect();
        let most = self.most_candidates();
        for group in waiting.chunks(MOST_ENTRIES.div_ceil(most.unwrap_or(self.model.vocabulary().len()))) {
            let own: Vec<&Carried> = group.iter().map(|&state| states[state]).collect();
            let allowed = |logprobs: Vec<f32>| {
                let mut words: Vec<Candidate> = (0..).zip(logprobs).collect();
                let mut barred = self.barred.iter().peekable();
                words.retain(|(word, _)| barred.next_if_eq(&word).is_none());
                words
            };
            let candidates = match most {
                Some(k) => self.model.top_k_without(&own, k, &self.barred)?,
                None => self.model.distributions(&own)?.into_iter().map(allowed).collect(),
            };
            for (&state, candidates) in group.iter().zip(candidates) {
                drawn[state] = Some(self.choose(candidates, rngs[state]));
            }
        }
        Ok(drawn.into_iter().flatten().collect())
    }

    /// Draws one of `candidates`, of which there must be some.
    pub fn choose(&self, mut candidates: Vec<Candidate>, rng: &mut Rng) -> Candidate {
        let Sampling { temperature, top_p, .. } = self.sampling;
        if let Some(most) = self.most_candidates().filter(|&most| most < candidates.len()) {
            candidates.sort_unstable_by(likelier_first);
            candidates.truncate(most);
        }
        // Greedy sampling has one candidate, which any temperature picks.
        let temperature = if temperature == 0.0 { 1.0 } else { temperature };
        if top_p < 1.0 {
            return draw_from_nucleus(&candidates, temperature, f64::from(top_p), rng);
        }
        draw(&candidates, temperature, rng)
    }

    pub fn allows(&self, word: u32) -> bool {
        self.barred.binary_search(&word).is_err()
    }

    fn most_candidates(&self) -> Option<usize> {
        if self.sampling.temperature == 0.0 { Some(1) } else { self.sampling.top_k }
    }

    /// Draws from the model's own distribution: from the head, then from a tail only if its class was drawn. A word that
    /// is not allowed gives `None`.
    fn sample_by_cluster(&self, states: &[&Carried], rngs: &mut [&mut Rng]) -> Result<Vec<Option<Candidate>>> {
        let mut engine = self.model.lock();
        let softmax = engine.network().softmax.clone();
        let mut entries = Vec::new();
        visit_cluster(&mut engine, states, 0..states.len(), None, |state, head| {
            let is_open = |&(entry, _): &Candidate| entry as usize >= softmax.head_words || self.allows(entry);
            entries.push(draw(&(0..).zip(head.iter().copied()).filter(is_open).collect::<Vec<_>>(), 1.0, rngs[state]));
        })?;
        let mut drawn = entries.clone();
        for (index, tail) in softmax.tails.iter().enumerate() {
            let inside = (0..states.len()).filter(|&state| entries[state].0 as usize == softmax.head_words + index);
            visit_cluster(&mut engine, states, inside, Some(index), |state, within| {
                let words: Vec<_> = (tail.ids.start as u32..).zip(within.iter().copied()).collect();
                let (word, logprob) = draw(&words, 1.0, rngs[state]);
                drawn[state] = (word, entries[state].1 + logprob);
            })?;
        }
        Ok(drawn.into_iter().map(|drawn| self.allows(drawn.0).then_some(drawn)).collect())
    }
}

/// The function from a candidate to its unnormalised probability, which is 1 for the likeliest.
fn weight_among(candidates: &[Candidate], temperature: f32) -> impl Fn(&Candidate) -> f64 + use<> {
    let highest = candidates.iter().map(|&(_, logprob)| logprob).fold(f32::NEG_INFINITY, f32::max);
    move |&(_, logprob)| f64::from(((logprob - highest) / temperature).exp())
}

/// Draws as if the candidates were sorted, and cut off once they hold `top_p` of the weight.
fn draw_from_nucleus(candidates: &[Candidate], temperature: f32, top_p: f64, rng: &mut Rng) -> Candidate {
    let weight = weight_among(candidates, temperature);
    let mut weighed: Vec<_> = candidates.iter().map(|candidate| (*candidate, weight(candidate))).collect();
    let total = weight_of(&weighed);
    // Words this light hold less than 1 − p together, so none of them is in the nucleus.
    let negligible = (1.0 - top_p) * total / weighed.len() as f64;
    weighed.retain(|&(_, weight)| weight >= negligible);
    let nucleus = likeliest_holding(&mut weighed, top_p * total);
    let point = rng.uniform() * weight_of(nucleus);
    likeliest_holding(nucleus, point).last().expect("there is a candidate").0
}

/// Returns the fewest likeliest candidates whose weights reach `wanted`, with the least likely of them last. It halves
/// the undecided ones again and again, which takes linear time where sorting would not.
fn likeliest_holding(weighed: &mut [(Candidate, f64)], mut wanted: f64) -> &mut [(Candidate, f64)] {
    let mut undecided = 0..weighed.len();
    while undecided.len() > 1 {
        let half = undecided.len() / 2;
        let (likelier, ..) = weighed[undecided.clone()].select_nth_unstable_by(half, |a, b| likelier_first(&a.0, &b.0));
        let held = weight_of(likelier);
        if held >= wanted {
            undecided.end = undecided.start + half;
        } else {
            wanted -= held;
            undecided.start += half;
        }
    }
    &mut weighed[..undecided.end]
}

fn weight_of(weighed: &[(Candidate, f64)]) -> f64 {
    weighed.iter().map(|(_, weight)| weight).sum()
}

fn draw(candidates: &[Candidate], temperature: f32, rng: &mut Rng) -> Candidate {
    let weight = weight_among(candidates, temperature);
    let mut total = 0.0;
    let add = |candidate| {
        total += weight(candidate);
        total
    };
    let bounds: Vec<f64> = candidates.iter().map(add).collect();
    let point = rng.uniform() * total;
    candidates[bounds.partition_point(|&bound| bound <= point).min(candidates.len() - 1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_likeliest_are_those_that_sorting_gives() {
        let mut rng = Rng::new(1);
        for count in 1..80 {
            // Whole weights have exact sums, and many ties.
            let weights = (0..count).map(|word| (word, 1 + rng.below(9)));
            let mut weighed: Vec<_> = weights.map(|(word, weight)| ((word, weight as f32), weight as f64)).collect();
            let mut sorted = weighed.clone();
            sorted.sort_by(|a, b| likelier_first(&a.0, &b.0));
            let wanted = rng.below(weight_of(&sorted) as u64 + 1) as f64;
            let needed = (1..=sorted.len()).find(|&end| weight_of(&sorted[..end]) >= wanted).unwrap();

            let found = likeliest_holding(&mut weighed, wanted);
            assert_eq!(found.last(), Some(&sorted[needed - 1]));
            found.sort_by(|a, b| likelier_first(&a.0, &b.0));
            assert_eq!(found, &sorted[..needed]);
        }
    }
}
