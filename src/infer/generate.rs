//! Continues prompts, one token of each at a time.

use foldhash::HashMap;

use super::State;
use super::next_word::Candidate;
use super::sampling::{Sampler, Sampling};
use crate::data::{Mode, Vocabulary};
use crate::error::{Result, ensure_setting};
use crate::model::Model;
use crate::random::Rng;

/// The most prompts that are continued at once.
const BATCH: usize = 256;
/// A prompt that ends inside a token has been cut into at most this many in that one's place.
const MOST_REDRAWN: usize = 4;

/// The continuation of a prompt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Generated {
    /// The tokens as readable text, with `</s>` as a line break. Subwords bring their own space, if one is due.
    pub text: String,
    /// The tokens. If the prompt ends inside a subword, the first is all of that. They include any that stopped the text.
    pub ids: Vec<u32>,
    /// The model's own natural-log probability of each token, before temperature and truncation.
    pub token_logprobs: Vec<f32>,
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
        let mut generation = Generation::new(self, &[prompt], &[], sampling)?;
        while generation.step()? {}
        Ok(generation.finish().remove(0))
    }
}

/// Continues many prompts in one batch. Each gets the text that it would get alone, up to rounding, except that a prompt
/// that comes again gets the next seed.
///
/// ```
#[doc = include_str!("example_model.rs.in")]
/// let mut generation = gcnn::Generation::new(&model, &["the", "a"], &["\n"], &Default::default())?;
/// while generation.step()? {}
/// assert!(generation.finish().iter().all(|generated| !generated.text.contains('\n')));
/// # Ok::<(), gcnn::Error>(())
/// ```
pub struct Generation<'a> {
    sampler: Sampler<'a>,
    stops: Vec<String>,
    start: State,
    /// Whether the model starts afresh after each `</s>`.
    restarts: bool,
    drafts: Vec<Draft>,
    /// The drafts before this one have ended.
    first_open: usize,
}

struct Draft {
    /// Its text has only the lines that have ended, until the draft has.
    generated: Generated,
    rng: Rng,
    state: State,
    /// What `state` has yet to read.
    unread: Vec<u32>,
    /// The tokens of the line so far. Those of the first line come after the `prompt`'s.
    line: Vec<u32>,
    prompt: Option<Prompt>,
    has_ended: bool,
}

struct Prompt {
    /// Its tokens that stay, and the text of any others, which the first generated token starts with.
    kept: Vec<u32>,
    redrawn: String,
    ends_with_space: bool,
}

impl<'a> Generation<'a> {
    /// A text ends before the first of `stops` that it comes to.
    pub fn new<T: AsRef<str>>(
        model: &'a Model,
        prompts: &[T],
        stops: &[T],
        sampling: &Sampling,
    ) -> Result<Generation<'a>> {
        sampling.check()?;
        let stops: Vec<String> = stops.iter().map(|stop| stop.as_ref().to_owned()).collect();
        ensure_setting!(!stops.contains(&String::new()), "generating", "stop" = "empty", "some text");
        let start = model.start()?;
        let mut repeats = HashMap::<&str, u64>::default();
        let mut drafts = Vec::new();
        for prompt in prompts.iter().map(T::as_ref) {
            let earlier = repeats.entry(prompt).and_modify(|count| *count += 1).or_default();
            let (kept, _) = model.vocabulary().encode_prompt(prompt);
            drafts.push(Draft {
                generated: Generated { text: String::new(), ids: Vec::new(), token_logprobs: Vec::new() },
                rng: Rng::new(sampling.seed.wrapping_add(*earlier)),
                state: start.clone(),
                unread: kept.clone(),
                line: Vec::new(),
                prompt: Some(Prompt { kept, redrawn: String::new(), ends_with_space: prompt.ends_with(' ') }),
                has_ended: sampling.tokens == 0,
            });
        }
        Ok(Generation {
            sampler: Sampler { model, sampling: *sampling, barred: model.vocabulary().never_sampled() },
            stops,
            restarts: sampling.mode.unwrap_or(Mode::Auto).or(model.mode()) == Mode::Sentence,
            start,
            drafts,
            first_open: 0,
        })
    }

    /// Draws a token for each text that goes on. Returns false if none did.
    pub fn step(&mut self) -> Result<bool> {
        let Generation { sampler, stops, start, restarts, drafts, first_open } = self;
        *first_open += drafts[*first_open..].iter().take_while(|draft| draft.has_ended).count();
        let mut waiting = Vec::new();
        for draft in drafts[*first_open..].iter_mut().filter(|draft| !draft.has_ended).take(BATCH) {
            if let Some(end) = draft.unread.iter().rposition(|&id| id == Vocabulary::EOS).filter(|_| *restarts) {
                draft.state = start.clone();
                draft.unread.drain(..=end);
            }
            match draft.finish_last_token(sampler)? {
                Some(token) => draft.push(token, sampler, stops),
                None => waiting.push(draft),
            }
        }
        let model = sampler.model;
        let states = model.read_all(waiting.iter().map(|draft| (&draft.state, &draft.unread[..])))?;
        let carried = states.iter().map(|state| model.carried(state)).collect::<Result<Vec<_>>>()?;
        let tokens =
            sampler.sample(&carried, &mut waiting.iter_mut().map(|draft| &mut draft.rng).collect::<Vec<_>>())?;
        for ((draft, state), token) in waiting.into_iter().zip(states).zip(tokens) {
            draft.state = state;
            draft.unread.clear();
            draft.push(token, sampler, stops);
            if draft.has_ended {
                // Its own state would hold memory until all have ended.
                draft.state = start.clone();
            }
        }
        Ok(*first_open < drafts.len())
    }

    /// The lines of a prompt's text that have ended. A stop of several lines may yet take some of them back.
    pub fn text_so_far(&self, prompt: usize) -> &str {
        &self.drafts[prompt].generated.text
    }

    /// The results, in the order of the prompts.
    pub fn finish(self) -> Vec<Generated> {
        self.drafts.into_iter().map(|draft| draft.generated).collect()
    }
}

impl Draft {
    fn push(&mut self, (id, logprob): Candidate, sampler: &Sampler, stops: &[String]) {
        self.generated.ids.push(id);
        self.generated.token_logprobs.push(logprob);
        self.unread.push(id);
        self.line.push(id);
        self.has_ended = self.generated.ids.len() == sampler.sampling.tokens;
        if stops.is_empty() && id != Vocabulary::EOS && !self.has_ended {
            return;
        }
        let line = self.line_text(sampler.model.vocabulary());
        let text = &mut self.generated.text;
        let line_start = text.len();
        text.push_str(&line);
        let place = |stop: &String| {
            let from = text.floor_char_boundary(line_start.saturating_sub(stop.len()));
            Some(from + text[from..].find(stop)?)
        };
        if let Some(stop) = stops.iter().filter_map(place).min() {
            text.truncate(stop);
            self.has_ended = true;
        } else if id == Vocabulary::EOS {
            self.line.clear();
            self.prompt = None;
        } else if !self.has_ended {
            text.truncate(line_start);
        }
    }

    fn line_text(&self, vocabulary: &Vocabulary) -> String {
        let Some(Prompt { kept, redrawn, ends_with_space }) = &self.prompt else {
            return vocabulary.decode(&self.line);
        };
        let text = vocabulary.decode_after(&kept[kept.len().saturating_sub(2 * MOST_REDRAWN)..], &self.line);
        let text = text.strip_prefix(redrawn).unwrap_or(&text);
        text.strip_prefix(' ')
            .filter(|_| *ends_with_space && vocabulary.subwords().is_some())
            .unwrap_or(text)
            .to_owned()
    }

    /// A prompt may end inside a subword, and is then cut as the model has never seen it. So before the first token, this
    /// draws between the prompt's own last tokens and each longer one that could stand in their place. Returns such a one.
    fn finish_last_token(&mut self, sampler: &Sampler) -> Result<Option<Candidate>> {
        let Some(prompt) = self.prompt.as_mut().filter(|prompt| self.line.is_empty() && !prompt.ends_with_space) else {
            return Ok(None);
        };
        let (model, ids) = (sampler.model, &self.unread);
        let longer = |kept: usize| {
            let tokens = model.vocabulary().longer_than(&ids[..kept], &ids[kept..]).into_iter();
            (kept, tokens.filter(|&token| sampler.allows(token)).collect::<Vec<_>>())
        };
        let places = (ids.len().saturating_sub(MOST_REDRAWN)..ids.len()).map(longer);
        let places: Vec<_> = places.skip_while(|(_, tokens)| tokens.is_empty()).collect();
        let Some(&(first, _)) = places.first() else { return Ok(None) };

        let mut state = model.read(&self.state, &ids[..first])?;
        let (mut choices, mut candidates) = (Vec::new(), Vec::new());
        let mut of_kept = 0.0;
        for (kept, tokens) in places {
            let logprobs = model.score_next(tokens.iter().chain([&ids[kept]]).map(|&token| (&state, token)))?;
            for (&token, &logprob) in tokens.iter().zip(&logprobs) {
                candidates.push((choices.len() as u32, of_kept + logprob));
                choices.push((kept, state.clone(), (token, logprob)));
            }
            of_kept += logprobs[tokens.len()];
            state = model.read(&state, &ids[kept..=kept])?;
        }
        candidates.push((choices.len() as u32, of_kept));
        let choice = choices.into_iter().nth(sampler.choose(candidates, &mut self.rng).0 as usize);
        let redrawn = choice.as_ref().map_or(0, |(kept, ..)| ids.len() - kept);
        let redrawn = prompt.kept.split_off(prompt.kept.len() - redrawn);
        prompt.redrawn = model.vocabulary().decode_after(&prompt.kept, &redrawn);
        self.unread.clear();
        self.state = choice.as_ref().map_or(state, |(_, state, _)| state.clone());
        Ok(choice.map(|(_, _, token)| token))
    }
}

/// Yields each generated token of one prompt with the model's log-probability of it, as soon as it is drawn.
pub struct Generator<'a>(Generation<'a>);

impl<'a> Generator<'a> {
    /// Starts on the tokens that [`Model::generate`] would return.
    pub fn new(model: &'a Model, prompt: &str, sampling: &Sampling) -> Result<Generator<'a>> {
        Generation::new(model, &[prompt], &[], sampling).map(Generator)
    }
}

impl Iterator for Generator<'_> {
    type Item = Result<(u32, f32)>;

    fn next(&mut self) -> Option<Result<Candidate>> {
        let goes_on = self.0.step();
        let Generated { ids, token_logprobs, .. } = &self.0.drafts[0].generated;
        goes_on.map(|goes_on| ids.last().copied().zip(token_logprobs.last().copied()).filter(|_| goes_on)).transpose()
    }
}
