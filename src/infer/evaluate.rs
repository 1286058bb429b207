//! Perplexity, in memory that does not grow with the text.

use std::cell::Cell;
use std::ops::{ControlFlow, Range};
use std::path::Path;

use serde::Serialize;

use super::Scoring;
use super::evaluation_text::{Source, TextToEvaluate};
use super::packer::Packer;
use crate::data::{Mode, SourceText, Split, TextFormat};
use crate::error::Result;
use crate::model::Model;
use crate::text::{Encoded, Piece, TextReader};

/// A longer line of a split is evaluated in parts, which bounds the log-probabilities that wait to be summed.
const PART_TOKENS: usize = 1 << 16;

/// How well a model predicts a text.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The number of tokens, with one `</s>` for each line.
    pub tokens: u64,
    /// The number of lines, blank ones included.
    pub lines: u64,
    /// The number of tokens that were scored as `<unk>` because the vocabulary lacks them.
    pub oov: u64,
    /// The mean negative natural-log probability of a token, with nothing for spelling.
    pub loss: f64,
    /// `exp(loss)`, as the benchmarks count it. It compares only models of the same vocabulary.
    pub perplexity: f64,
    /// The cost of the text itself, with the spelling of unknown words, for each of its bytes. It compares any two
    /// models. A split that was prepared in format version 1 lacks this figure and the next.
    pub bits_per_byte: Option<f64>,
    /// The same cost as a perplexity, for each line's end and each word between whitespace.
    pub word_perplexity: Option<f64>,
    /// The number of a file's records that had no text, and are left out.
    #[serde(skip_serializing_if = "is_zero")]
    pub bad_records: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Evaluation {
    /// Adds the figures that depend on the text behind the tokens.
    fn of_text(self, source: Option<SourceText>) -> Evaluation {
        Evaluation {
            bits_per_byte: source.map(|source| source.bits_per_byte(self.loss, self.tokens)),
            word_perplexity: source.map(|source| source.size.word_perplexity(source.logprob(self.loss, self.tokens))),
            ..self
        }
    }
}

impl Model {
    /// Evaluates a split that was prepared with this model's vocabulary.
    pub fn evaluate(&self, split: &Split, scoring: &Scoring) -> Result<Evaluation> {
        Ok(self.evaluate_split(split, scoring, &mut |_| ControlFlow::Continue(()))?.expect("nothing stops it"))
    }

    /// Evaluates a text file, or stdin for `-`.
    ///
    /// ```
    #[doc = include_str!("example_model.rs.in")]
    /// let evaluation = model.evaluate_text("tests/fixtures/fairseq/adaptive/text.txt", &Default::default())?;
    /// assert_eq!(evaluation.perplexity.round(), 38.0);
    /// # Ok::<(), gcnn::Error>(())
    /// ```
    pub fn evaluate_text(&self, path: impl AsRef<Path>, scoring: &Scoring) -> Result<Evaluation> {
        let text = TextToEvaluate::open(path, None, &TextFormat::Detect, self.vocabulary())?;
        Ok(self.evaluate_with_progress(text, scoring, |_| ControlFlow::Continue(()))?.expect("nothing stops it"))
    }

    /// Evaluates a file or a split of a folder, as `gcnn eval` does. `progress` is given the result so far after each
    /// batch. If it breaks, there is no result.
    pub fn evaluate_with_progress(
        &self,
        text: TextToEvaluate,
        scoring: &Scoring,
        mut progress: impl FnMut(Evaluation) -> ControlFlow<()>,
    ) -> Result<Option<Evaluation>> {
        match text.source {
            Source::Prepared(dataset, name) => {
                self.evaluate_split(dataset.split(name).expect("the split was found"), scoring, &mut progress)
            }
            Source::Text(reader) => self.evaluate_reader(*reader, scoring, &mut progress),
        }
    }

    fn evaluate_split(
        &self,
        split: &Split,
        scoring: &Scoring,
        progress: &mut dyn FnMut(Evaluation) -> ControlFlow<()>,
    ) -> Result<Option<Evaluation>> {
        let evaluation = self.evaluate_lines(split, 0..split.lines(), scoring, progress)?;
        Ok(evaluation.map(|evaluation| Evaluation { oov: split.oov(), ..evaluation }.of_text(split.source())))
    }

    /// Evaluates some lines of a split, as tokens alone, unless `progress` breaks. In stream mode they first get their
    /// context from those before.
    pub(crate) fn evaluate_lines(
        &self,
        split: &Split,
        lines: Range<u64>,
        scoring: &Scoring,
        progress: &mut dyn FnMut(Evaluation) -> ControlFlow<()>,
    ) -> Result<Option<Evaluation>> {
        split.check_vocabulary(self.vocabulary())?;
        split.check_unchanged()?;
        let mut tally = Tally::new(self, scoring)?;
        if scoring.mode.or(self.mode()) == Mode::Stream && lines.start > 0 {
            let start = split.line(lines.start)?.start;
            let first = self.network().context().map_or(0, |context| start.saturating_sub(context as u64));
            let first = split.document_starts(first..start)?.pop().unwrap_or(first);
            tally.packer.push(split.ids(first..start)?, 0..0)?;
        }
        let part_tokens = scoring.batch_tokens.min(PART_TOKENS);
        let mut part = Vec::new();
        for index in lines {
            if split.starts_document(index)? {
                tally.packer.start_document();
            }
            let line = split.line(index)?;
            for start in line.clone().step_by(part_tokens) {
                let end = line.end.min(start + part_tokens as u64);
                // Scoring takes time, in which the file may change, so it works on a copy.
                part.clear();
                part.extend(split.ids(start..end)?);
                let Some(so_far) = tally.add(&part, end == line.end)? else { continue };
                if progress(so_far).is_break() {
                    return Ok(None);
                }
                split.check_unchanged()?;
            }
        }
        tally.finish().map(Some)
    }

    fn evaluate_reader(
        &self,
        mut reader: TextReader,
        scoring: &Scoring,
        progress: &mut dyn FnMut(Evaluation) -> ControlFlow<()>,
    ) -> Result<Option<Evaluation>> {
        let mut tally = Tally::new(self, scoring)?;
        let vocabulary = self.vocabulary();
        let mut source = SourceText::default();
        let mut oov = 0;
        let mut encoded = Encoded::default();
        let is_stopped = Cell::new(false);
        let mut add = |piece: Piece| {
            encoded.clear();
            vocabulary.encode_piece(piece, &mut encoded);
            source.size += encoded.size;
            source.spelling_logprob += encoded.spelling_logprob();
            oov += encoded.unknown.len() as u64;
            if piece.starts_document {
                tally.packer.start_document();
            }
            if tally.add(&encoded.ids, piece.ends_line)?.is_some_and(|so_far| progress(so_far).is_break()) {
                is_stopped.set(true);
            }
            Ok(())
        };
        while reader.next_pieces(&mut add)? {
            if is_stopped.get() {
                return Ok(None);
            }
        }
        let evaluation = tally.finish()?;
        if source.size.words == evaluation.lines {
            return Err(reader.empty_error());
        }
        Ok(Some(Evaluation { oov, bad_records: reader.skipped.count, ..evaluation }.of_text(Some(source))))
    }
}

struct Tally<'a> {
    packer: Packer<'a>,
    tokens: u64,
    lines: u64,
    logprob: f64,
}

impl<'a> Tally<'a> {
    fn new(model: &'a Model, scoring: &Scoring) -> Result<Tally<'a>> {
        let packer = Packer::new(model, &Scoring { mode: scoring.mode.or(model.mode()), ..*scoring })?;
        Ok(Tally { packer, tokens: 0, lines: 0, logprob: 0.0 })
    }

    /// Returns the result so far, if a batch has ended.
    fn add(&mut self, ids: &[u32], ends_line: bool) -> Result<Option<Evaluation>> {
        if ends_line {
            self.lines += 1;
            self.packer.push(ids, 0..ids.len())?;
        } else {
            self.packer.push_unfinished(ids, 0..ids.len())?;
        }
        Ok((!self.packer.logprobs.is_empty()).then(|| self.collect()))
    }

    fn finish(mut self) -> Result<Evaluation> {
        self.packer.flush()?;
        Ok(self.collect())
    }

    fn collect(&mut self) -> Evaluation {
        self.tokens += self.packer.logprobs.len() as u64;
        self.logprob += self.packer.logprobs.drain(..).map(f64::from).sum::<f64>();
        let loss = -self.logprob / self.tokens as f64;
        Evaluation {
            tokens: self.tokens,
            lines: self.lines,
            oov: 0,
            loss,
            perplexity: loss.exp(),
            bits_per_byte: None,
            word_perplexity: None,
            bad_records: 0,
        }
    }
}
