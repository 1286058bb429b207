//! Scores of single lines, handed back in the order in which the lines came.

use std::collections::VecDeque;
use std::mem;

use super::packer::Packer;
use super::{Oov, Scoring};
use crate::data::{Mode, Vocabulary};
use crate::error::Result;
use crate::model::Model;
use crate::text::{Piece, TextSize};

/// A text with more tokens than this goes to the packer in parts, so that its length costs no memory.
const PART_TOKENS: usize = 1 << 16;

/// A text to score. A string converts into one that has no context and ends its sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Line<'a> {
    /// What is scored. A line break in it is a `</s>`, after which sentence mode starts afresh.
    pub text: &'a str,
    /// What is read right before `text`, and not scored. A line break in it is a `</s>`.
    pub context: &'a str,
    /// Whether a `</s>` is scored after `text`, unless that ends with a line break already.
    pub eos: bool,
}

impl<'a, T: AsRef<str> + ?Sized> From<&'a T> for Line<'a> {
    fn from(text: &'a T) -> Line<'a> {
        Line { text: text.as_ref(), context: "", eos: true }
    }
}

/// What a model makes of a [`Line`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The tokens that were scored.
    pub ids: Vec<u32>,
    /// The natural-log probability of each of them. That of an unknown word includes its spelling, unless
    /// [`Oov::Unk`] was asked for.
    pub token_logprobs: Vec<f32>,
    /// How many of the tokens are `<unk>` because the vocabulary lacks the word.
    pub oov: usize,
    /// The size of the text in UTF-8, with one byte for each `</s>` and each whitespace character.
    pub bytes: u64,
}

impl Score {
    /// The natural-log probability of the whole text.
    pub fn logprob(&self) -> f64 {
        self.token_logprobs.iter().fold(0.0, |sum, &logprob| sum + f64::from(logprob))
    }

    /// The figure that ranks texts of different lengths, whatever the tokenizer. Lower is likelier. It is NaN if
    /// nothing was scored.
    pub fn bits_per_byte(&self) -> f64 {
        TextSize::bits_per_byte(self.bytes, self.logprob())
    }

    /// Adds the score of the text that follows.
    pub(crate) fn extend(&mut self, next: Score) {
        self.ids.extend(next.ids);
        self.token_logprobs.extend(next.token_logprobs);
        self.oov += next.oov;
        self.bytes += next.bytes;
    }
}

impl Model {
    /// Scores each of `lines`, in as few batches as they fit.
    ///
    /// ```
    #[doc = include_str!("example_model.rs.in")]
    /// let mut ending = gcnn::Line::from("cat");
    /// ending.context = "the";
    /// let scores = model.score(["the cat".into(), ending], &Default::default())?;
    /// assert_eq!((scores[0].ids.len(), scores[1].ids.len()), (3, 2));
    /// assert!(scores[0].logprob() < scores[1].logprob());
    /// # Ok::<(), gcnn::Error>(())
    /// ```
    pub fn score<'a>(&self, lines: impl IntoIterator<Item: Into<Line<'a>>>, scoring: &Scoring) -> Result<Vec<Score>> {
        let mut scorer = LineScorer::new(self, scoring, Scores::default())?;
        lines.into_iter().try_for_each(|line| scorer.push(line.into(), ()))?;
        scorer.flush()?;
        Ok(scorer.recipient.finished)
    }
}

/// Takes the scores of texts, in order.
pub(crate) trait Recipient {
    /// What comes with a text, and comes back with its score.
    type Tag;

    /// Takes the score of the next part of a text. Its last part has the tag.
    fn receive(&mut self, part: Score, tag: Option<Self::Tag>) -> Result<()>;
}

#[derive(Default)]
struct Scores {
    finished: Vec<Score>,
    unfinished: Score,
}

impl Recipient for Scores {
    type Tag = ();

    fn receive(&mut self, part: Score, tag: Option<()>) -> Result<()> {
        self.unfinished.extend(part);
        self.finished.extend(tag.map(|()| mem::take(&mut self.unfinished)));
        Ok(())
    }
}

/// Some tokens of a text, before the model has scored them.
#[derive(Default)]
struct Part {
    /// It lacks its log-probabilities.
    score: Score,
    /// For each unknown word, its place among the tokens and the natural-log probability of its spelling.
    spellings: Vec<(usize, f32)>,
}

impl Part {
    /// `logprobs` are the model's, in which `<unk>` stands for all unknown words together.
    fn into_score(self, logprobs: &[f32]) -> Score {
        let mut token_logprobs = logprobs.to_vec();
        for (at, spelling) in self.spellings {
            token_logprobs[at] += spelling;
        }
        Score { token_logprobs, ..self.score }
    }
}

/// Scores texts as they come, and hands each part of one to its recipient as soon as that has run.
pub(crate) struct LineScorer<'a, R: Recipient> {
    pub recipient: R,
    vocabulary: &'a Vocabulary,
    packer: Packer<'a>,
    oov: Oov,
    /// Whether the lines within one text are one sequence.
    joins_lines: bool,
    /// The tokens that the packer has yet to get, of which the first `context_tokens` are not scored.
    ids: Vec<u32>,
    context_tokens: usize,
    /// What is known of their score so far.
    part: Part,
    /// The parts that the packer has, each with its text's tag if it is the last.
    waiting: VecDeque<(Part, Option<R::Tag>)>,
}

impl<'a, R: Recipient> LineScorer<'a, R> {
    /// In stream mode, each text goes on from the one before.
    pub fn new(model: &'a Model, scoring: &Scoring, recipient: R) -> Result<LineScorer<'a, R>> {
        Ok(LineScorer {
            recipient,
            vocabulary: model.vocabulary(),
            packer: Packer::new(model, &Scoring { mode: scoring.mode.or(Mode::Sentence), ..*scoring })?,
            oov: scoring.oov,
            joins_lines: scoring.mode == Mode::Stream,
            ids: Vec::new(),
            context_tokens: 0,
            part: Part::default(),
            waiting: VecDeque::new(),
        })
    }

    /// Each text starts afresh, and stream mode joins only the lines within one.
    pub fn for_documents(model: &'a Model, scoring: &Scoring, recipient: R) -> Result<LineScorer<'a, R>> {
        let scorer = LineScorer::new(model, &Scoring { mode: Mode::Sentence, ..*scoring }, recipient)?;
        Ok(LineScorer { joins_lines: scoring.mode == Mode::Stream, ..scorer })
    }

    pub fn push(&mut self, line: Line, tag: R::Tag) -> Result<()> {
        let mut pieces = Piece::all_of(line.text);
        let mut piece = pieces.next().unwrap_or(Piece::whole(""));
        let mut context = line.context;
        for next in pieces {
            self.push_piece(mem::take(&mut context), mem::replace(&mut piece, next))?;
        }
        self.finish(context, piece, line.eos || line.text.ends_with('\n'), tag)
    }

    /// Adds a piece of a text that goes on. Only the first may have a `context`.
    pub fn push_piece(&mut self, context: &str, piece: Piece) -> Result<()> {
        self.add_tokens(context, piece);
        if piece.ends_line {
            self.part.score.bytes += TextSize::LINE_END.bytes;
        }
        if piece.ends_line && !self.joins_lines {
            self.packer.push(&self.ids, self.context_tokens..self.ids.len())?;
        } else if self.ids.len() >= PART_TOKENS {
            self.packer.push_unfinished(&self.ids, self.context_tokens..self.ids.len())?;
        } else {
            return Ok(());
        }
        self.await_part(self.ids.len(), None)
    }

    /// Adds the last piece of a text. `eos` says whether the `</s>` after it is scored.
    pub fn finish(&mut self, context: &str, piece: Piece, eos: bool, tag: R::Tag) -> Result<()> {
        self.add_tokens(context, piece);
        if eos {
            self.part.score.bytes += TextSize::LINE_END.bytes;
        }
        let end = self.ids.len() - usize::from(!eos);
        self.packer.push(&self.ids, self.context_tokens..end)?;
        self.await_part(end, Some(tag))
    }

    /// Finishes every text whose last piece has been added.
    pub fn flush(&mut self) -> Result<()> {
        self.packer.flush()?;
        self.deliver()
    }

    fn add_tokens(&mut self, context: &str, piece: Piece) {
        let Piece { text, starts_line, ends_line } = piece.without_markers();
        let unknown = |at: usize, word: &str| {
            self.part.score.oov += 1;
            if self.oov == Oov::Spell {
                self.part.spellings.push((at, self.vocabulary.spelling_logprob(word)));
            }
        };
        if context.is_empty() {
            self.vocabulary.encode_text(text, starts_line, &mut self.ids, unknown);
        } else {
            self.context_tokens = self.vocabulary.encode_after(context, text, &mut self.ids, unknown);
        }
        self.ids.extend(ends_line.then_some(Vocabulary::EOS));
        self.part.score.bytes += TextSize::of(text).bytes;
    }

    /// The packer has been given the tokens, of which those up to `end` are scored.
    fn await_part(&mut self, end: usize, tag: Option<R::Tag>) -> Result<()> {
        let start = mem::take(&mut self.context_tokens);
        let mut part = mem::take(&mut self.part);
        part.score.ids = self.ids[start..end].to_vec();
        part.spellings.iter_mut().for_each(|(at, _)| *at -= start);
        self.ids.clear();
        self.waiting.push_back((part, tag));
        self.deliver()
    }

    /// Hands over the oldest parts, as far as all of their tokens have been scored.
    fn deliver(&mut self) -> Result<()> {
        let logprobs = &mut self.packer.logprobs;
        let mut used = 0;
        let mut result = Ok(());
        while result.is_ok()
            && let Some((part, tag)) =
                self.waiting.pop_front_if(|(part, _)| used + part.score.ids.len() <= logprobs.len())
        {
            let start = used;
            used += part.score.ids.len();
            result = self.recipient.receive(part.into_score(&logprobs[start..used]), tag);
        }
        logprobs.drain(..used);
        result
    }
}
