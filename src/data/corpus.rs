//! The text of one split: its files, read one after another in blocks.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::block::{BLOCK_BYTES, Block, append};
use super::held_out::HeldOut;
use crate::error::{Error, Result};
use crate::text::{LineReader, SAMPLE_BYTES, STDIN, Subwords, TextFormat, TextReader, composed, has_words};

/// The text that is handed out at once, and so what bounds memory.
const ROUND_BYTES: usize = 64 * BLOCK_BYTES;
const OPENING_WORDS: usize = 4096;

/// How the files of a corpus are read.
#[derive(Clone, Default)]
pub(super) struct Reading {
    pub format: TextFormat,
    /// The tokenizer that made any file of ids.
    pub subwords: Option<Subwords>,
}

impl Reading {
    fn open(&self, path: &Path) -> Result<TextReader> {
        TextReader::open(path, &self.format, self.subwords.as_ref())
    }

    /// Refuses a file that is missing or empty, or with `to_the_end` has any bad line. Returns its size.
    ///
    /// A pipe can be read only once, so it has no size and is judged when its turn comes.
    pub fn check_ahead(&self, path: &Path, to_the_end: bool) -> Result<Option<u64>> {
        if path == Path::new(STDIN) {
            return Ok(None);
        }
        let metadata = path.metadata().map_err(Error::io(path))?;
        if metadata.is_dir() {
            return Err(Error::file(path, "is a folder, not a text file"));
        }
        if !metadata.is_file() {
            return Ok(None);
        }
        self.open(path)?.check(to_the_end)?;
        Ok(Some(metadata.len()))
    }
}

#[derive(Default)]
pub(super) struct Corpus {
    /// The files are opened only when their turn comes, since there may be thousands, and some may be pipes.
    paths: Vec<PathBuf>,
    /// How many of `paths` have been opened.
    opened: usize,
    reading: Reading,
    reader: Option<TextReader>,
    reader_had_words: bool,
    /// The size of the files that have been read to their end.
    finished_bytes: u64,
    has_ended: bool,
    /// What has been read and not yet handed out.
    blocks: VecDeque<Block>,
    held_out: Option<HeldOut>,
    /// A hash of the first words, once they have been handed out.
    pub opening: Option<u64>,
}

impl Corpus {
    pub fn of_files(paths: &[PathBuf], reading: &Reading) -> Corpus {
        Corpus { paths: paths.to_vec(), reading: reading.clone(), ..Corpus::default() }
    }

    /// Plain text in memory, which errors call `name`.
    pub fn of_text(name: &str, text: String) -> Result<Corpus> {
        let lines = LineReader::new(Path::new(name), std::io::Cursor::new(text))?;
        Ok(Corpus { reader: Some(TextReader::new(lines, TextFormat::Plain)), ..Corpus::default() })
    }

    /// Keeps some lines back for [`Corpus::into_held_out`].
    pub fn holding_out(self) -> Corpus {
        Corpus { held_out: Some(HeldOut::default()), ..self }
    }

    /// The lines kept back, if the text was long enough to spare any.
    pub fn into_held_out(self) -> Option<Corpus> {
        let text = self.held_out.map(|held_out| held_out.text).filter(|text| !text.is_empty())?;
        let blocks = VecDeque::from([Block { text, starts_line: true }]);
        Some(Corpus { blocks, ..Corpus::default() })
    }

    /// The next blocks, of which there are none at the end.
    pub fn next_round(&mut self) -> Result<Vec<Block>> {
        let reserve = if self.held_out.is_some() { HeldOut::END_BYTES } else { 0 };
        self.read_ahead(ROUND_BYTES + reserve)?;
        let mut round = Vec::new();
        let mut taken = 0;
        while taken < ROUND_BYTES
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
    pub fn sample(&mut self) -> Result<(Vec<String>, u64)> {
        let queued = self.read_ahead(SAMPLE_BYTES)?;
        let can_read_again = self.paths.iter().all(|path| path != Path::new(STDIN) && path.is_file());
        if self.has_ended || !can_read_again {
            return Ok((self.blocks.iter().map(|block| block.text.clone()).collect(), queued as u64));
        }
        let held_out = self.held_out.as_ref().map(|_| HeldOut::default());
        let mut again = Corpus { held_out, ..Corpus::of_files(&self.paths, &self.reading) };
        let mut sample: Vec<(usize, String)> = Vec::new();
        // One block in this many is kept, and the stride doubles whenever the sample outgrows its limit.
        let mut one_in = 1;
        let mut blocks = 0usize..;
        let mut bytes = 0;
        while let round = again.next_round()?
            && !round.is_empty()
        {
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
        self.finished_bytes + self.reader.as_ref().map_or(0, |reader| reader.lines.bytes_read())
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
                let is_held_out = self.held_out.as_mut().is_some_and(|held_out| held_out.takes(piece));
                if !is_held_out {
                    queued += append(&mut self.blocks, piece);
                }
                Ok(())
            })?;
            if !goes_on {
                if !self.reader_had_words {
                    return Err(reader.lines.empty_error());
                }
                self.finished_bytes = self.bytes_read();
                self.reader = None;
            }
        }
        Ok(queued)
    }

    fn open_next(&mut self) -> Result<()> {
        if let Some(path) = self.paths.get(self.opened) {
            self.reader = Some(self.reading.open(path)?);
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
