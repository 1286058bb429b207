//! Continues a prompt by sampling one word at a time.

use std::slice;

use super::State;
use super::next_word::{Candidate, likelier_first};
use crate::data::{Mode, Vocabulary};
use crate::error::{Error, Result, ensure_setting};
use crate::model::Model;
use crate::random::Rng;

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

/// The continuation of a prompt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Generated {
    /// The tokens as readable text, with `</s>` as a line break. Subwords bring their own space, if one is due.
    pub text: String,
    /// The tokens.
    pub ids: Vec<u32>,
    /// The model's own natural-log probability of each token, before temperature and truncation.
    pub token_logprobs: Vec<f32>,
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

impl Model {
    /// Continues `prompt`, which may be empty. It never samples `<s>`, `<pad>`, `<unk>` or fairseq's fillers.
    ///
    /// ```
    #[doc = include_str!("example_model.rs.in")]
    /// let mut sampling = gcnn::Sampling::default();
    /// (sampling.tokens, sampling.top_p) = (12, 0.9);
    /// let generated = model.generate("the", &sampling)?;
    /// assert_eq!(generated.ids.len(), 12);
    /// println!("the {}", generated.text);
    /// # Ok::<(), gcnn::Error>(())
    /// ```
    pub fn generate(&self, prompt: &str, sampling: &Sampling) -> Result<Generated> {
        let (ids, token_logprobs): (Vec<u32>, _) = Generator::new(self, prompt, sampling)?.collect::<Result<_>>()?;
        Ok(Generated { text: self.vocabulary().decode_after(prompt, &ids), ids, token_logprobs })
    }
}

/// Yields each generated token with the model's log-probability of it, as soon as it is drawn.
pub struct Generator<'a> {
    model: &'a Model,
    /// Its `tokens` counts down.
    sampling: Sampling,
    barred: Vec<u32>,
    rng: Rng,
    state: State,
    /// What `state` has yet to read.
    unread: Vec<u32>,
    /// In sentence mode, the state that follows each `</s>`.
    restart: Option<State>,
}

impl Iterator for Generator<'_> {
    type Item = Result<(u32, f32)>;

    fn next(&mut self) -> Option<Result<Candidate>> {
        self.sampling.tokens = self.sampling.tokens.checked_sub(1)?;
        let drawn = self.catch_up().and_then(|()| self.sample());
        if let Ok((word, _)) = drawn {
            self.unread.push(word);
        }
        Some(drawn)
    }
}

impl<'a> Generator<'a> {
    /// Starts on the tokens that [`Model::generate`] would return.
    pub fn new(model: &'a Model, prompt: &str, sampling: &Sampling) -> Result<Generator<'a>> {
        sampling.check()?;
        let (unread, _) = model.vocabulary().encode_prompt(prompt);
        let state = model.start()?;
        let restart = (sampling.mode.unwrap_or(Mode::Auto).or(model.mode()) == Mode::Sentence).then(|| state.clone());
        let barred = model.vocabulary().never_sampled();
        let rng = Rng::new(sampling.seed);
        Ok(Generator { model, sampling: *sampling, barred, rng, state, unread, restart })
    }

    fn catch_up(&mut self) -> Result<()> {
        self.state = match (&self.restart, self.unread.iter().rposition(|&word| word == Vocabulary::EOS)) {
            (Some(start), Some(end)) => self.model.read(start, &self.unread[end + 1..])?,
            _ => self.model.read(&self.state, &self.unread)?,
        };
        self.unread.clear();
        Ok(())
    }

    fn sample(&mut self) -> Result<Candidate> {
        let Sampling { temperature, top_k, top_p, .. } = self.sampling;
        let top_k = if temperature == 0.0 { Some(1) } else { top_k };
        if (temperature, top_k, top_p) == (1.0, None, 1.0) {
            let drawn = self.sample_by_cluster()?;
            // A second draw, from the allowed words alone, leaves each of them its share.
            if self.is_allowed(drawn.0) {
                return Ok(drawn);
            }
        }
        let mut candidates = match top_k {
            Some(k) => self.model.top_k_without([&self.state], k, &self.barred)?.remove(0),
            None => {
                (0..).zip(self.model.distribution(&self.state)?).filter(|&(word, _)| self.is_allowed(word)).collect()
            }
        };
        // Greedy sampling has one candidate, which any temperature picks.
        let temperature = if temperature == 0.0 { 1.0 } else { f64::from(temperature) };
        if top_p < 1.0 {
            keep_nucleus(&mut candidates, temperature, f64::from(top_p));
        }
        draw(&candidates, temperature, &mut self.rng)
    }

    /// Draws from the model's own distribution: from the head, then from a tail only if its class was drawn.
    fn sample_by_cluster(&mut self) -> Result<Candidate> {
        let state = slice::from_ref(self.model.carried(&self.state)?);
        let mut engine = self.model.lock();
        let head_words = engine.network().softmax.head_words;
        let head = (0..).zip(engine.cluster_logprobs(state, None)?);
        let head: Vec<_> = head.filter(|&(entry, _)| entry as usize >= head_words || self.is_allowed(entry)).collect();
        let (entry, logprob) = draw(&head, 1.0, &mut self.rng)?;
        let Some(tail) = (entry as usize).checked_sub(head_words) else { return Ok((entry, logprob)) };
        let first = engine.network().softmax.tails[tail].ids.start as u32;
        let words: Vec<_> = (first..).zip(engine.cluster_logprobs(state, Some(tail))?).collect();
        draw(&words, 1.0, &mut self.rng).map(|(word, within)| (word, logprob + within))
    }

    fn is_allowed(&self, word: u32) -> bool {
        self.barred.binary_search(&word).is_err()
    }
}

/// The function from a candidate to its unnormalised probability, which is 1 for the likeliest.
fn weight_among(candidates: &[Candidate], temperature: f64) -> impl Fn(&Candidate) -> f64 + use<> {
    let highest = candidates.iter().map(|&(_, logprob)| logprob).fold(f32::NEG_INFINITY, f32::max);
    move |&(_, logprob)| (f64::from(logprob - highest) / temperature).exp()
}

fn keep_nucleus(candidates: &mut Vec<Candidate>, temperature: f64, top_p: f64) {
    let weight = weight_among(candidates, temperature);
    let total: f64 = candidates.iter().map(&weight).sum();
    // Words this light hold less than 1 − p together, so they need no sorting.
    let negligible = (1.0 - top_p) * total / candidates.len() as f64;
    candidates.retain(|candidate| weight(candidate) >= negligible);
    candidates.sort_unstable_by(likelier_first);
    let mut missing = top_p * total;
    candidates.retain(|candidate| {
        let is_needed = missing > 0.0;
        missing -= weight(candidate);
        is_needed
    });
}

fn draw(candidates: &[Candidate], temperature: f64, rng: &mut Rng) -> Result<Candidate> {
    let weight = weight_among(candidates, temperature);
    let mut total = 0.0;
    let add = |candidate| {
        total += weight(candidate);
        total
    };
    let bounds: Vec<f64> = candidates.iter().map(add).collect();
    let point = rng.uniform() * total;
    let drawn = candidates.iter().zip(bounds).find(|&(_, bound)| point < bound);
    drawn.map(|(&candidate, _)| candidate).ok_or(Error::NotFinite)
}
