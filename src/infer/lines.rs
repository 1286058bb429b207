//! Scores of single lines, handed back in the order in which the lines came.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use super::packer::Packer;
use super::{Oov, Scoring};
use crate::data::{Mode, Vocabulary};
use crate::error::Result;
use crate::model::Model;
use crate::text::{Encoded, Piece, TextSize};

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
    /// Whether `text` is joined to `context` just as it is. By default a word of each stays a word of its own.
    pub joins_exactly: bool,
    /// Whether a `</s>` is scored after `text`, unless that ends with a line break already.
    pub eos: bool,
}

impl<'a, T: AsRef<str> + ?Sized> From<&'a T> for Line<'a> {
    fn from(text: &'a T) -> Line<'a> {
        Line { text: text.as_ref(), context: "", joins_exactly: false, eos: true }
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
    /// The size of the text in UTF-8. A `</s>`, a special token and a run of spacing that has no tokens are one byte.
    pub bytes: u64,
    /// With [`Scoring::words`], the score of each word and of each line's end, which sum to the text's.
    pub word_logprobs: Vec<WordScore>,
    /// With [`Scoring::likeliest`], whether each token was the likeliest in its place.
    pub likeliest: Vec<bool>,
}

/// The score of what stands between whitespace, or of a letter of a script that has no spaces.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct WordScore {
    /// It is empty for the end of a line.
    pub word: String,
    /// How many characters of the text come before it.
    pub start: usize,
    /// How many come before its end.
    pub end: usize,
    /// The natural-log probability of its tokens, with the spacing before it.
    pub logprob: f64,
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
        self.word_logprobs.extend(next.word_logprobs);
        self.likeliest.extend(next.likeliest);
    }
}

impl Model {
    /// Scores each of `lines`, in as few batches as they fit. Each starts afresh, and stream mode joins the lines
    /// within one.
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
        let mut scorer = LineScorer::for_documents(self, scoring, Scores::default())?;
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
    encoded: Encoded,
    /// How many of the first tokens are only context.
    context_tokens: usize,
    /// The words that are asked for, which lack their scores, and where each one's tokens end.
    words: Vec<(WordScore, usize)>,
}

impl Part {
    fn scored_tokens(&self) -> usize {
        self.encoded.ids.len() - self.context_tokens
    }

    /// `logprobs` are the model's, in which `<unk>` stands for all unknown words together.
    fn into_score(self, logprobs: &[f32], oov: Oov) -> Score {
        let Part { encoded: Encoded { mut ids, unknown, size }, context_tokens, words } = self;
        let mut token_logprobs = logprobs.to_vec();
        for &(at, spelling) in unknown.iter().filter(|_| oov == Oov::Spell) {
            token_logprobs[at - context_tokens] += spelling;
        }
        let mut first = 0;
        let scored = |(word, end): (WordScore, usize)| {
            let own = &token_logprobs[first..end - context_tokens];
            first += own.len();
            WordScore { logprob: own.iter().fold(0.0, |sum, &logprob| sum + f64::from(logprob)), ..word }
        };
        let word_logprobs = words.into_iter().map(scored).collect();
        ids.drain(..context_tokens);
        Score { ids, token_logprobs, oov: unknown.len(), bytes: size.bytes, word_logprobs, likeliest: Vec::new() }
    }
}

/// Scores texts as they come, and hands each part of one to its recipient as soon as that has run.
pub(crate) struct LineScorer<'a, R: Recipient> {
    pub recipient: R,
    vocabulary: &'a Vocabulary,
    packer: Packer<'a>,
    scoring: Scoring,
    /// Whether the lines within one text are one sequence.
    joins_lines: bool,
    /// The tokens that the packer has yet to get.
    part: Part,
    /// How many characters of the text have come, if words are asked for.
    offset: usize,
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
            scoring: *scoring,
            joins_lines: scoring.mode == Mode::Stream,
            part: Part::default(),
            offset: 0,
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
        let mut context = (line.context, line.joins_exactly);
        for next in pieces {
            self.add_tokens(mem::take(&mut context), piece);
            // What lies between two pieces is a line break, of one character or more.
            self.offset += next.text.as_ptr().addr() - piece.text.as_ptr().addr() - piece.text.len();
            self.go_on(mem::replace(&mut piece, next).ends_line)?;
        }
        self.add_tokens(context, piece);
        self.finish(line.eos || line.text.ends_with('\n'), tag)
    }

    /// Adds a piece of a line. One that ends it comes with `eos` and the tag.
    pub fn push_piece(&mut self, piece: Piece, end: Option<(bool, R::Tag)>) -> Result<()> {
        self.add_tokens(Default::default(), piece);
        self.go_on_or_finish(end)
    }

    /// The same for ids that were stored.
    pub fn push_ids(&mut self, encoded: &Encoded, end: Option<(bool, R::Tag)>) -> Result<()> {
        self.part.encoded.append(encoded);
        self.go_on_or_finish(end)
    }

    /// Keeps the next text from seeing those before it.
    pub fn start_document(&mut self) {
        self.packer.start_document();
    }

    /// Hands over a text that has no tokens, in its turn.
    pub fn pass_over(&mut self, tag: R::Tag) -> Result<()> {
        self.await_part(Some(tag))
    }

    /// Finishes every text whose last piece has been added.
    pub fn flush(&mut self) -> Result<()> {
        self.packer.flush()?;
        self.deliver()
    }

    fn go_on_or_finish(&mut self, end: Option<(bool, R::Tag)>) -> Result<()> {
        match end {
            Some((eos, tag)) => self.finish(eos, tag),
            None => self.go_on(false),
        }
    }

    fn go_on(&mut self, ends_line: bool) -> Result<()> {
        let Part { encoded: Encoded { ids, .. }, context_tokens, .. } = &self.part;
        if ends_line && !self.joins_lines {
            self.packer.push(ids, *context_tokens..ids.len())?;
        } else if ids.len() >= PART_TOKENS {
            self.packer.push_unfinished(ids, *context_tokens..ids.len())?;
        } else {
            return Ok(());
        }
        self.await_part(None)
    }

    /// `eos` says whether the `</s>` that ends the text is scored.
    fn finish(&mut self, eos: bool, tag: R::Tag) -> Result<()> {
        let Part { encoded, context_tokens, words } = &mut self.part;
        let end = encoded.ids.len() - usize::from(!eos);
        self.packer.push(&encoded.ids, *context_tokens..end)?;
        if !eos {
            encoded.ids.pop();
            encoded.size -= TextSize::LINE_END;
            // Spacing at the end may have tokens of its own.
            let spacing = words.pop().filter(|_| words.last().map_or(*context_tokens, |&(_, last)| last) < end);
            words.extend(spacing.map(|(word, _)| (word, end)));
        }
        self.offset = 0;
        self.await_part(Some(tag))
    }

    fn add_tokens(&mut self, (context, is_exact): (&str, bool), piece: Piece) {
        let vocabulary = self.vocabulary;
        let text = piece.without_markers().text;
        // It returns where the ids of these `bytes` of the text start.
        let encode = |bytes: Range<usize>, encoded: &mut Encoded| {
            if bytes.start == 0 && !context.is_empty() {
                return vocabulary.encode_after(context, &text[bytes], is_exact, encoded);
            }
            let first = encoded.ids.len();
            vocabulary.encode_into(&text[bytes.clone()], piece.starts_line && bytes.start == 0, encoded);
            first
        };
        let first = encode(0..text.len(), &mut self.part.encoded);
        if !context.is_empty() {
            self.part.context_tokens = first;
        }
        if self.scoring.words {
            let cut = |bytes: Range<usize>| {
                let mut encoded = Encoded::default();
                let first = encode(bytes, &mut encoded);
                encoded.ids.split_off(first)
            };
            let words = vocabulary.align(text, &self.part.encoded.ids[first..], cut);
            self.list_words(piece, text, words, first);
        }
        if piece.ends_line {
            self.part.encoded.end_line();
        }
    }

    /// `text` is the part of `piece` that was encoded, to the ids from `first` on.
    fn list_words(&mut self, piece: Piece, text: &str, words: Vec<(Range<usize>, usize)>, first: usize) {
        let skipped = text.as_ptr().addr() - piece.text.as_ptr().addr();
        let mut passed = 0;
        let mut offset_of = |byte: usize| {
            self.offset += piece.text[mem::replace(&mut passed, byte)..byte].chars().count();
            self.offset
        };
        let mut tokens = first;
        for (bytes, count) in words {
            tokens += count;
            let [start, end] = [bytes.start, bytes.end].map(|byte| offset_of(skipped + byte));
            self.part.words.push((WordScore { word: text[bytes].to_owned(), start, end, logprob: 0.0 }, tokens));
        }
        let end = offset_of(piece.text.len());
        let line_end = WordScore { word: String::new(), start: end, end, logprob: 0.0 };
        self.part.words.extend(piece.ends_line.then_some((line_end, self.part.encoded.ids.len() + 1)));
    }

    fn await_part(&mut self, tag: Option<R::Tag>) -> Result<()> {
        self.waiting.push_back((mem::take(&mut self.part), tag));
        self.deliver()
    }

    /// Hands over the oldest parts, as far as all of their tokens have been scored.
    fn deliver(&mut self) -> Result<()> {
        let Packer { logprobs, likeliest, .. } = &mut self.packer;
        let mut used = 0;
        let mut result = Ok(());
        while result.is_ok()
            && let Some((part, tag)) =
                self.waiting.pop_front_if(|(part, _)| used + part.scored_tokens() <= logprobs.len())
        {
            let start = used;
            used += part.scored_tokens();
            let likeliest = likeliest.get(start..used).unwrap_or_default().to_vec();
            let score = Score { likeliest, ..part.into_score(&logprobs[start..used], self.scoring.oov) };
            result = self.recipient.receive(score, tag);
        }
        logprobs.drain(..used);
        likeliest.drain(..used.min(likeliest.len()));
        result
    }
}
