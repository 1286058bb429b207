//! The text of one split: its files, read one after another in blocks.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::block::{BLOCK_BYTES, Block, append};
use super::held_out::{Destination, HeldOut};
use super::progress::Report;
use crate::error::Result;
use crate::text::{LineReader, SAMPLE_BYTES, STDIN, Skipped, TextFormat, TextReader, composed, has_words};
use crate::threads;

/// Each thread is handed this much text at once. It bounds memory, and the time between two reports.
const BYTES_PER_THREAD: usize = 8 * BLOCK_BYTES;
const OPENING_WORDS: usize = 4096;

#[derive(Default)]
pub(super) struct Corpus {
    /// The files are opened only when their turn comes, since there may be thousands, and some may be pipes.
    pub paths: Vec<PathBuf>,
    /// How many of `paths` have been opened.
    opened: usize,
    format: TextFormat,
    reader: Option<TextReader>,
    reader_had_words: bool,
    /// The size of the files that have been read to their end.
    pub finished_bytes: u64,
    has_ended: bool,
    /// What has been read and not yet handed out.
    blocks: VecDeque<Block>,
    held_out: Option<HeldOut>,
    /// If text is held out, which part of the files this is.
    pub part: Option<Destination>,
    pub skipped: Skipped,
    round_bytes: usize,
    /// A hash of the first words, once they have been handed out.
    pub opening: Option<u64>,
}

impl Corpus {
    pub fn of_files(paths: &[PathBuf], format: &TextFormat) -> Corpus {
        let round_bytes = BYTES_PER_THREAD * threads::limit();
        Corpus { paths: paths.to_vec(), format: format.clone(), round_bytes, ..Corpus::default() }
    }

    /// Plain text in memory, which errors call `name`.
    pub fn of_text(name: &str, text: String) -> Result<Corpus> {
        let lines = LineReader::new(Path::new(name), std::io::Cursor::new(text))?;
        Ok(Corpus {
            reader: Some(TextReader::new(lines, TextFormat::Plain)),
            ..Corpus::of_files(&[], &TextFormat::Plain)
        })
    }

    /// Keeps some lines back for [`Corpus::into_held_out`].
    pub fn holding_out(self) -> Corpus {
        Corpus { held_out: Some(HeldOut::default()), part: Some(Destination::Training), ..self }
    }

    /// The lines kept back. Files of ids have not been read as text, and are read again for theirs.
    pub fn into_held_out(self) -> Option<Corpus> {
        let paths = if self.opened == 0 { &self.paths[..] } else { &[] };
        Some(Corpus {
            blocks: self.held_out?.blocks,
            part: Some(Destination::Validation),
            ..Corpus::of_files(paths, &self.format)
        })
    }

    /// The next blocks, of which there are none at the end.
    pub fn next_round(&mut self) -> Result<Vec<Block>> {
        let reserve = if self.held_out.is_some() { HeldOut::END_BYTES } else { 0 };
        self.read_ahead(self.round_bytes + reserve)?;
        let mut round = Vec::new();
        let mut taken = 0;
        while taken < self.round_bytes
            && let Some(block) = self.blocks.pop_front()
        {
            taken += block.text.len();
            round.push(block);
        }
        self.opening = self.opening.or_else(|| {
            let words = round.first()?.text.split_whitespace().take(OPENING_WORDS);
            Some(words.fold(0, |hash, word| xxh3_64_with_seed(composed(word).as_bytes(), hash)))
        });
        Ok(round)
    }

    /// Up to about [`SAMPLE_BYTES`] of the text to come, and the size of that text. The sample is spread evenly through
    /// it, unless it is long and comes from a pipe: then its start has to do.
    pub fn sample(&mut self, report: Report) -> Result<(Vec<String>, u64)> {
        let mut queued = 0;
        while queued < SAMPLE_BYTES && !self.has_ended {
            queued = self.read_ahead(SAMPLE_BYTES.min(queued + self.round_bytes))?;
            report(0)?;
        }
        let can_read_again = self.paths.iter().all(|path| path != Path::new(STDIN) && path.is_file());
        if self.has_ended || !can_read_again {
            return Ok((self.blocks.iter().map(|block| block.text.clone()).collect(), queued as u64));
        }
        let held_out = self.held_out.as_ref().map(|_| HeldOut::default());
        let mut again = Corpus { held_out, ..Corpus::of_files(&self.paths, &self.format) };
        let mut sample: Vec<(usize, String)> = Vec::new();
        // One block in this many is kept, and the stride doubles whenever the sample outgrows its limit.
        let mut one_in = 1;
        let mut blocks = 0usize..;
        let mut bytes = 0;
        while let round = again.next_round()?
            && !round.is_empty()
        {
            report(0)?;
            bytes += round.iter().map(|block| block.text.len() as u64).sum::<u64>();
            let numbered = round.into_iter().zip(&mut blocks).map(|(block, number)| (number, block.text));
            sample.extend(numbered.filter(|(number, _)| number.is_multiple_of(one_in)));
            while sample.len() > 1 && sample.iter().map(|(_, text)| text.len()).sum::<usize>() > SAMPLE_BYTES {
                one_in *= 2;
                sample.retain(|(number, _)| number.is_multiple_of(one_in));
            }
        }
        Ok((sample.into_iter().map(|(_, text)| text).collect(), bytes))
    }

    pub fn bytes_read(&self) -> u64 {
        self.finished_bytes + self.reader.as_ref().map_or(0, TextReader::bytes_read)
    }

    /// Reads until the blocks hold `bytes`, or to the end. Returns how many they hold.
    fn read_ahead(&mut self, bytes: usize) -> Result<usize> {
        let mut queued = self.blocks.iter().map(|block| block.text.len()).sum();
        while queued < bytes && !self.has_ended {
            let Some(reader) = &mut self.reader else {
                self.open_next()?;
                continue;
            };
            let goes_on = reader.next_pieces(|piece| {
                let piece = piece.without_markers();
                self.reader_had_words = self.reader_had_words || has_words(piece.text);
                if let Some(piece) = self.held_out.as_mut().map_or(Some(piece), |held_out| held_out.pass_on(piece)) {
                    queued += append(&mut self.blocks, piece);
                }
                Ok(())
            })?;
            if !goes_on {
                if !self.reader_had_words {
                    return Err(reader.empty_error());
                }
                self.skipped.add(std::mem::take(&mut reader.skipped));
                self.finished_bytes = self.bytes_read();
                self.reader = None;
            }
        }
        Ok(queued)
    }

    fn open_next(&mut self) -> Result<()> {
        if let Some(path) = self.paths.get(self.opened) {
            self.reader = Some(TextReader::open(path, &self.format)?);
            self.reader_had_words = false;
            self.opened += 1;
        } else {
            self.has_ended = true;
            if let Some(held_out) = &mut self.held_out {
                held_out.take_end(&mut self.blocks);
            }
        }
        Ok(())
    }
}
