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

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use cut::{Cut, Cutter};
use json::JsonTokenizer;
use sentencepiece::SentencePiece;

/// The largest file. Those in use have up to 35 MB.
const MAX_FILE_BYTES: u64 = 256 << 20;
/// A word that is put before the rest of a line, so that a tokenizer does not take that for the start of one.
const ANCHOR: &str = "a";

/// A tokenizer's file, as a vocabulary stores it.
#[derive(Clone, Serialize, Deserialize)]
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
}

impl Subwords {
    /// Reads a `tokenizer.json` or a SentencePiece model, or the one in a folder.
    pub fn open(path: &Path) -> Result<Subwords> {
        if path.is_dir() {
            let names = ["tokenizer.json", "tokenizer.model", "spiece.model"];
            let file = names.into_iter().map(|name| path.join(name)).find(|file| file.is_file());
            return Subwords::open(&file.ok_or_else(|| Error::file(path, format!("has none of {names:?}")))?);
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
        let definition =
            if is_json { Definition::Json(text) } else { Definition::SentencePiece(BASE64_STANDARD.encode(bytes)) };
        Subwords::new(definition).map_err(|problem| Error::file(path, problem))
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
        Ok(Subwords(Arc::new(Shared { definition, pieces: cutter.pieces(), cutter, anchor_ids: anchor.ids })))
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
    pub(super) fn cut(&self, text: &str, starts_line: bool, cut: &mut Cut) {
        let Shared { cutter, anchor_ids, .. } = &*self.0;
        if !starts_line {
            self.cut(&[ANCHOR, text].concat(), true, cut);
            if cut.ids.len() > anchor_ids.len() && cut.ids.starts_with(anchor_ids) {
                cut.ids.drain(..anchor_ids.len());
                cut.lost.retain(|&(at, _)| at >= anchor_ids.len());
                for (at, _) in &mut cut.lost {
                    *at -= anchor_ids.len();
                }
                return;
            }
        }
        cut.ids.clear();
        cut.lost.clear();
        cutter.cut(text, cut);
    }

    pub(super) fn decode(&self, ids: &[u32]) -> String {
        self.0.cutter.decode(ids)
    }

    /// The text that `ids` add to that of `before`.
    pub(super) fn decode_after(&self, before: &[u32], ids: &[u32]) -> String {
        let whole = self.decode(&[before, ids].concat());
        match whole.strip_prefix(&self.decode(before)) {
            Some(added) => added.to_owned(),
            None => self.decode(ids),
        }
    }
}

#[cfg(test)]
mod tests;
