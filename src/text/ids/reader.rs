//! Gives a file's ids as a vocabulary's, line by line, and measures the text that they spell without writing it.

use std::collections::VecDeque;
use std::mem::{replace, take};
use std::path::Path;

use foldhash::HashMap;

use super::alphabet::Alphabet;
use super::file::{Break, IdFile};
use super::{NEEDS_TOKENIZER, holds_ids};
use crate::error::{Error, Result};
use crate::text::lines::empty_error;
use crate::text::size::TextSize;
use crate::text::tokenizer::MARKERS;
use crate::text::vocabulary::{Encoded, Vocabulary};

/// Where some ids stand in their corpus.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub starts_line: bool,
    /// If so, the last id is `</s>`.
    pub ends_line: bool,
    pub starts_document: bool,
}

/// One of the vocabulary's ids, and the text that it adds to a line.
#[derive(Clone, Copy, Default)]
struct Token {
    /// It is 0 in the table until the file's id is first met, and for good if that is not a plain token.
    id: u32,
    bytes: u8,
    /// The words that start after whitespace within it.
    later_words: u8,
    starts_with_letter: bool,
    ends_with_space: bool,
}

/// What one of the file's ids stands for.
#[derive(Clone)]
enum Meaning {
    /// A piece that holds a line break is its parts. Any other is one token.
    Tokens(Vec<Token>),
    /// The vocabulary lacks it, and it has this spelling.
    Unknown(Token, f32),
    /// A special token, such as `<|endoftext|>`.
    Break(Break),
}

pub(crate) struct IdReader {
    file: IdFile,
    alphabet: Alphabet,
    /// The plain tokens, by the file's ids.
    table: Vec<Token>,
    meanings: HashMap<u32, Meaning>,
    /// For each token that has started a line, the bytes of a space that it has only elsewhere.
    unspoken: HashMap<u32, u64>,
    /// Some of the file's ids, of which `taken` have been dealt with, and what follows them.
    stored: Vec<u32>,
    taken: usize,
    after_stored: Break,
    /// What is left of a piece with a line break.
    pending: VecDeque<Token>,
    /// The id that the line has started with.
    first: Option<u32>,
    follows_letter: bool,
    starts_document: bool,
}

impl IdReader {
    /// Returns `None` for a file of text, and for one whose own alphabet is not `vocabulary`'s.
    pub fn open(path: &Path, vocabulary: &Vocabulary) -> Result<Option<IdReader>> {
        if !holds_ids(path) {
            return Ok(None);
        }
        let needs_tokenizer = || Error::file(path, NEEDS_TOKENIZER);
        let alphabet = match Alphabet::beside(path)? {
            Some(own) => own,
            None => Alphabet::Pieces(vocabulary.tokenizer_file().ok_or_else(needs_tokenizer)?.clone()),
        };
        let (bound, suits) = match &alphabet {
            Alphabet::Dictionary(own) => {
                let has_its_pieces = vocabulary.subwords().is_some_and(|subwords| own.consists_of(subwords));
                (own.len(), own.hash() == vocabulary.hash() || has_its_pieces)
            }
            Alphabet::Pieces(own) => {
                (own.len(), vocabulary.subwords().is_some_and(|ours| ours.definition() == own.definition()))
            }
        };
        let file = IdFile::open(path, bound)?;
        if file.ids == 0 {
            return Err(empty_error(path));
        }
        Ok(suits.then(|| IdReader {
            file,
            alphabet,
            table: vec![Token::default(); bound],
            meanings: HashMap::default(),
            unspoken: HashMap::default(),
            stored: Vec::new(),
            taken: 0,
            after_stored: Break::None,
            pending: VecDeque::new(),
            first: None,
            follows_letter: false,
            starts_document: false,
        }))
    }

    /// How many of the file's ids are still to come.
    pub fn ids_left(&self) -> u64 {
        self.file.unread + (self.stored.len() - self.taken) as u64
    }

    pub fn bytes_read(&self) -> u64 {
        self.file.bytes - self.file.unread * self.file.width
    }

    /// Replaces `line` with the next line, or with about the `most` next ids of it. Returns `None` at the end.
    pub fn next_line(&mut self, vocabulary: &Vocabulary, most: usize, line: &mut Encoded) -> Result<Option<Place>> {
        line.clear();
        let starts_line = self.first.is_none();
        loop {
            let mut after = Break::None;
            let ends_line = if let Some(token) = self.pending.pop_front() {
                if token.id != Vocabulary::EOS {
                    add(token, &mut self.follows_letter, &mut line.ids, &mut line.size);
                }
                token.id == Vocabulary::EOS
            } else if line.ids.len() >= most {
                self.first = self.first.or(line.ids.first().copied());
                return Ok(Some(Place {
                    starts_line,
                    ends_line: false,
                    starts_document: take(&mut self.starts_document),
                }));
            } else if self.taken < self.stored.len() {
                after = self.take_stored(vocabulary, most, line)?;
                false
            } else if self.after_stored != Break::None {
                after = replace(&mut self.after_stored, Break::None);
                false
            } else if self.file.unread > 0 {
                self.after_stored = self.file.read(&mut self.stored).map_err(Error::io(&self.file.path))?;
                self.taken = 0;
                false
            } else {
                return Ok(None);
            };
            let first = self.first.or(line.ids.first().copied());
            // A break ends a line only if that has begun.
            if ends_line || (after != Break::None && first.is_some()) {
                let starts_document = replace(&mut self.starts_document, after == Break::Document);
                self.end_line(vocabulary, first, line);
                return Ok(Some(Place { starts_line, ends_line: true, starts_document }));
            }
            self.starts_document |= after == Break::Document;
        }
    }

    /// Takes plain tokens, and then one other. Returns the break, if that is one.
    fn take_stored(&mut self, vocabulary: &Vocabulary, most: usize, line: &mut Encoded) -> Result<Break> {
        let stored = &self.stored[self.taken..];
        let stored = &stored[..stored.len().min(most - line.ids.len())];
        let before = line.ids.len();
        let (mut follows_letter, mut size) = (self.follows_letter, line.size);
        line.ids.reserve(stored.len());
        for token in stored.iter().map_while(|&id| self.table.get(id as usize).filter(|token| token.id != 0)) {
            add(*token, &mut follows_letter, &mut line.ids, &mut size);
        }
        (self.follows_letter, line.size) = (follows_letter, size);
        let plain = line.ids.len() - before;
        self.taken += plain;
        let Some(&id) = stored.get(plain) else { return Ok(Break::None) };
        self.taken += 1;
        if id as usize >= self.table.len() {
            let (position, bound) = (self.file.ids - self.ids_left(), self.table.len());
            return Err(Error::file(
                &self.file.path,
                format!("token {position} has the id {id}, past a vocabulary of {bound}"),
            ));
        }
        match self.meanings.entry(id).or_insert_with(|| meaning(&self.alphabet, id, vocabulary)) {
            Meaning::Tokens(tokens) => {
                self.pending.extend(&*tokens);
                if let [token] = tokens[..]
                    && token.id != Vocabulary::EOS
                {
                    self.table[id as usize] = token;
                }
            }
            Meaning::Unknown(token, spelling) => {
                line.unknown.push((line.ids.len(), *spelling));
                add(*token, &mut self.follows_letter, &mut line.ids, &mut line.size);
            }
            Meaning::Break(kind) => return Ok(*kind),
        }
        Ok(Break::None)
    }

    fn end_line(&mut self, vocabulary: &Vocabulary, first: Option<u32>, line: &mut Encoded) {
        line.ids.push(Vocabulary::EOS);
        line.size += TextSize::LINE_END;
        if let Some(first) = first {
            line.size -= TextSize {
                bytes: *self.unspoken.entry(first).or_insert_with(|| unspoken_space(vocabulary, first)),
                words: 0,
            };
        }
        self.first = None;
        self.follows_letter = false;
    }
}

#[inline]
fn add(token: Token, follows_letter: &mut bool, ids: &mut Vec<u32>, size: &mut TextSize) {
    ids.push(token.id);
    size.bytes += u64::from(token.bytes);
    size.words += u64::from(token.later_words) + u64::from(token.starts_with_letter & !*follows_letter);
    *follows_letter = !token.ends_with_space;
}

fn meaning(alphabet: &Alphabet, id: u32, vocabulary: &Vocabulary) -> Meaning {
    let (piece, is_unknown) = match alphabet {
        Alphabet::Pieces(own) if own.is_special(id) => return Meaning::Break(Break::Document),
        Alphabet::Pieces(own) => (own.piece(id).unwrap_or_default(), own.unknown_id() == Some(id)),
        Alphabet::Dictionary(_) if id == 0 => return Meaning::Break(Break::None),
        Alphabet::Dictionary(_) if id == Vocabulary::EOS => return Meaning::Tokens(vec![token(vocabulary, id)]),
        Alphabet::Dictionary(own) => (own.word(id).unwrap_or_default(), false),
    };
    let Some(ours) = vocabulary.id(piece).filter(|&ours| ours >= Vocabulary::UNK && !is_unknown) else {
        let spelled = if is_unknown { "?" } else { piece };
        let token = Token { bytes: 1 + spelled.len().min(254) as u8, ..token(vocabulary, Vocabulary::UNK) };
        return Meaning::Unknown(token, if is_unknown { 0.0 } else { vocabulary.spelling_logprob(piece) });
    };
    let text = vocabulary.added_text(ours);
    let mut parts = vec![ours];
    if text.contains('\n') {
        parts = vocabulary.encoded(&text.replace("\r\n", "\n"), false).ids;
    }
    Meaning::Tokens(parts.into_iter().map(|id| token(vocabulary, id)).collect())
}

fn token(vocabulary: &Vocabulary, id: u32) -> Token {
    let text = if id == Vocabulary::UNK { format!(" {}", MARKERS[id as usize]) } else { vocabulary.added_text(id) };
    let mut size = TextSize::of(&text);
    // A piece that is part of a character has one letter for each of its bytes, unless it is written as `<0xE4>`.
    if let Some(piece) = vocabulary.word(id).filter(|_| text.contains(char::REPLACEMENT_CHARACTER)) {
        size.bytes = if piece.starts_with("<0x") { 1 } else { piece.chars().count() as u64 };
    }
    size -= vocabulary.joint_of(id);
    let starts_with_letter = text.starts_with(|first: char| !first.is_whitespace());
    let later_words = size.words.saturating_sub(starts_with_letter.into());
    let [bytes, later_words] = [size.bytes, later_words].map(|count| u8::try_from(count).unwrap_or(u8::MAX));
    Token { id, bytes, later_words, starts_with_letter, ends_with_space: text.ends_with(char::is_whitespace) }
}

fn unspoken_space(vocabulary: &Vocabulary, id: u32) -> u64 {
    u64::from(vocabulary.added_text(id).strip_prefix(' ') == Some(&vocabulary.decode(&[id])))
}
