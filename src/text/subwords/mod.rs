//! Subword tokenizers: a `tokenizer.json`, a SentencePiece model, or byte-level BPE that is learnt here.
//!
//! Ids in this module are the tokenizer's own. A [`Vocabulary`](super::Vocabulary) maps them to a model's.

pub(super) mod cut;
mod json;
pub(super) mod learn;
mod sentencepiece;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::ids::{NANOGPT_ALPHABET, read_nanogpt_alphabet};
use super::tokenizer::composed;
use crate::error::{Error, Result};
use cut::{Cut, Cutter};
use json::JsonTokenizer;
use sentencepiece::SentencePiece;

/// The largest file. Those in use have up to 35 MB.
const MAX_FILE_BYTES: u64 = 256 << 20;
/// A word that is put before the rest of a line, so that a tokenizer does not take that for the start of one.
const ANCHOR: &str = "a";

/// A tokenizer's file, as a vocabulary stores it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Definition {
    /// The text of a `tokenizer.json`.
    Json(String),
    /// A SentencePiece model, in Base64.
    SentencePiece(String),
}

/// A tokenizer with its definition. A clone shares both.
#[derive(Clone)]
pub(crate) struct Subwords(Arc<Shared>);

struct Shared {
    definition: Definition,
    cutter: Box<dyn Cutter>,
    pieces: Vec<Option<String>>,
    anchor_ids: Vec<u32>,
    /// For each character, 0 until it is first met, and then [`DELETED`], or [`KEPT`] plus the bytes that folding
    /// takes from it.
    fates: Box<[AtomicU8]>,
}

const KEPT: u8 = 1;
const DELETED: u8 = u8::MAX;

impl Subwords {
    /// Reads a `tokenizer.json` or a SentencePiece model, or the one in a folder, or nanoGPT's alphabet.
    pub fn open(path: &Path) -> Result<Subwords> {
        if path.is_dir() {
            let names = ["tokenizer.json", "tokenizer.model", "spiece.model"];
            let file = names.into_iter().map(|name| path.join(name)).find(|file| file.is_file());
            return Subwords::open(&file.ok_or_else(|| Error::file(path, format!("has none of {names:?}")))?);
        }
        if path.ends_with(NANOGPT_ALPHABET) {
            return read_nanogpt_alphabet(path)?.ok_or_else(|| Error::file(path, "has no table of characters, itos"));
        }
        let mut bytes = Vec::new();
        let file = File::open(path).map_err(Error::io(path))?;
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(Error::io(path))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(Error::file(path, format!("is past a tokenizer's limit of {} MiB", MAX_FILE_BYTES >> 20)));
        }
        let mut text = String::new();
        let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(&bytes[..]);
        let is_json = decoder.read_to_string(&mut text).is_ok() && text.trim_start().starts_with('{');
        // Its lines are a token in Base64 and a rank, and the first is that of `!`.
        if bytes.starts_with(b"IQ== 0") {
            return Err(Error::file(
                path,
                "is in tiktoken's format, which is not read; use the model's tokenizer.json",
            ));
        }
        let definition =
            if is_json { Definition::Json(text) } else { Definition::SentencePiece(BASE64_STANDARD.encode(bytes)) };
        Subwords::new(definition).map_err(|problem| Error::file(path, problem))
    }

    /// A tokenizer whose pieces are these characters, with their places as ids.
    pub(super) fn of_alphabet(letters: &[String]) -> Result<Subwords, String> {
        let vocab: Map<String, Value> = letters.iter().cloned().zip((0u32..).map(Value::from)).collect();
        let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
        let file = json!({"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}, "model": model});
        Subwords::new(Definition::Json(file.to_string()))
    }

    /// The error is what follows the name of the definition's file.
    pub(super) fn new(definition: Definition) -> Result<Subwords, String> {
        let cutter: Box<dyn Cutter> = match &definition {
            Definition::Json(text) => Box::new(
                JsonTokenizer::new(text)
                    .map_err(|cause| format!("is not a tokenizer.json that can be read: {cause}"))?,
            ),
            Definition::SentencePiece(base64) => Box::new(
                SentencePiece::new(&BASE64_STANDARD.decode(base64).unwrap_or_default())
                    .map_err(|cause| format!("is neither a tokenizer.json nor a SentencePiece model ({cause})"))?,
            ),
        };
        let mut anchor = Cut::default();
        cutter.cut(ANCHOR, &mut anchor);
        let fates = bytemuck::zeroed_slice_box(char::MAX as usize + 1);
        Ok(Subwords(Arc::new(Shared { definition, pieces: cutter.pieces(), cutter, anchor_ids: anchor.ids, fates })))
    }

    pub(super) fn definition(&self) -> &Definition {
        &self.0.definition
    }

    /// Returns the usual name of the tokenizer's file, and its bytes.
    pub(super) fn file(&self) -> (&'static str, Vec<u8>) {
        match self.definition() {
            Definition::Json(text) => ("tokenizer.json", text.clone().into_bytes()),
            Definition::SentencePiece(base64) => {
                ("tokenizer.model", BASE64_STANDARD.decode(base64).unwrap_or_default())
            }
        }
    }

    /// The number of ids.
    pub(super) fn len(&self) -> usize {
        self.0.pieces.len()
    }

    pub(super) fn piece(&self, id: u32) -> Option<&str> {
        self.0.pieces.get(id as usize)?.as_deref()
    }

    pub(super) fn unknown_id(&self) -> Option<u32> {
        self.0.cutter.unknown_id()
    }

    /// Whether `id` marks something, as `<|endoftext|>` does, and stands for no text.
    pub(super) fn is_special(&self, id: u32) -> bool {
        self.0.cutter.is_special(id) && Some(id) != self.unknown_id()
    }

    /// Replaces `cut` with the tokens of `text`, which has no line break. Unless `starts_line`, it goes on with a line.
    ///
    /// A word gets one more, unknown token for any characters that the tokenizer deletes from it, which would otherwise
    /// cost nothing.
    pub(super) fn cut(&self, text: &str, starts_line: bool, cut: &mut Cut) {
        cut.ids.clear();
        cut.lost.clear();
        let mut rest = text;
        while let Some(at) = rest.find(|character| self.deletes(character)) {
            let end = rest[at..].find(char::is_whitespace).map_or(rest.len(), |after| at + after);
            self.append(&rest[..end], starts_line && rest.len() == text.len(), cut);
            // An accent that belongs to a letter is only folded away, as case is.
            let word = rest[..end].rsplit(char::is_whitespace).next().unwrap_or_default();
            let lost: String = composed(word).chars().filter(|&character| self.deletes(character)).collect();
            if !lost.is_empty() {
                cut.push_lost(lost);
            }
            rest = &rest[end..];
        }
        self.append(rest, starts_line && rest.len() == text.len(), cut);
    }

    fn append(&self, text: &str, starts_line: bool, cut: &mut Cut) {
        let Shared { cutter, anchor_ids, .. } = &*self.0;
        if text.is_empty() {
            return;
        }
        if starts_line {
            return cutter.cut(text, cut);
        }
        let anchored = self.plain_cut(&[ANCHOR, text].concat());
        if anchored.ids.starts_with(anchor_ids) && (anchored.ids.len() > anchor_ids.len() || text.trim().is_empty()) {
            cut.append(anchored, anchor_ids.len());
        } else {
            cut.append(self.plain_cut(text), 0);
        }
    }

    fn plain_cut(&self, text: &str) -> Cut {
        let mut cut = Cut::default();
        self.0.cutter.cut(text, &mut cut);
        cut
    }

    /// Whether both texts get the same tokens.
    pub(super) fn confuses(&self, first: &str, second: &str) -> bool {
        self.plain_cut(first).ids == self.plain_cut(second).ids
    }

    /// How many bytes `text` loses where the tokenizer folds a character into a shorter one, as `ｔ` into `t`.
    pub(super) fn folded_bytes(&self, text: &str) -> u64 {
        if text.is_ascii() || text.chars().all(|character| self.fate(character) == KEPT) {
            return 0;
        }
        let text = composed(text);
        let kept = text.chars().map(|character| self.fate(character)).filter(|&fate| fate != DELETED);
        kept.map(|fate| u64::from(fate - KEPT)).sum()
    }

    #[inline]
    fn deletes(&self, character: char) -> bool {
        self.fate(character) == DELETED
    }

    #[inline]
    fn fate(&self, character: char) -> u8 {
        match self.0.fates[character as usize].load(Relaxed) {
            0 => self.find_fate(character),
            fate => fate,
        }
    }

    /// A line may get a token for its start, so a character is told by what more of it add. Whitespace may be free, as
    /// it is among words.
    #[cold]
    fn find_fate(&self, character: char) -> u8 {
        let [once, often] = [1, 4].map(|count| self.plain_cut(&character.to_string().repeat(count)));
        let fate = if character.is_whitespace() || !once.lost.is_empty() {
            KEPT
        } else if once.ids == often.ids {
            DELETED
        } else {
            let read_as = self.decode(&once.ids).trim().len().max(1);
            KEPT + character.len_utf8().saturating_sub(read_as) as u8
        };
        self.0.fates[character as usize].store(fate, Relaxed);
        fate
    }

    pub(super) fn decode(&self, ids: &[u32]) -> String {
        self.0.cutter.decode(ids)
    }
}

#[cfg(test)]
mod tests;
