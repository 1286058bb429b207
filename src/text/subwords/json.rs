//! A `tokenizer.json`, run by Hugging Face's own library.

use std::borrow::Cow;

use foldhash::HashSet;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{DecodeOptions, EncodeOptions, Tokenizer};

use super::cut::{Cut, Cutter, MAX_PIECES};

pub(super) struct JsonTokenizer {
    tokenizer: Tokenizer,
    options: EncodeOptions,
    /// One more than the highest id.
    size: usize,
    unknown_id: Option<u32>,
    special_ids: HashSet<u32>,
}

/// The parts of the file that the library does not tell of, or that have to be changed.
#[derive(Deserialize)]
struct Header {
    model: ModelHeader,
    pre_tokenizer: Option<Value>,
    decoder: Option<Value>,
}

#[derive(Deserialize)]
struct ModelHeader {
    unk_token: Option<String>,
    unk_id: Option<u32>,
    dropout: Option<f64>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

impl Header {
    /// The decoder that undoes how pieces are marked, for a file that was saved without one.
    fn missing_decoder(&self) -> Option<Value> {
        if self.decoder.is_some() {
            return None;
        }
        let marked = |mark: &Option<String>| mark.clone().filter(|mark| !mark.is_empty());
        let of_prefix = marked(&self.model.continuing_subword_prefix)
            .map(|prefix| json!({"type": "WordPiece", "prefix": prefix, "cleanup": false}));
        let of_suffix =
            marked(&self.model.end_of_word_suffix).map(|suffix| json!({"type": "BPEDecoder", "suffix": suffix}));
        let first = self.pre_tokenizer.as_ref();
        let later = first.and_then(|sequence| sequence["pretokenizers"].as_array()).into_iter().flatten();
        // These two are their own decoders.
        let of_step =
            first.into_iter().chain(later).find(|step| step["type"] == "ByteLevel" || step["type"] == "Metaspace");
        of_step.cloned().or(of_prefix).or(of_suffix)
    }

    /// `json` with a decoder, and without the dropout that would cut a text differently each time.
    fn completed<'a>(&self, json: &'a str) -> serde_json::Result<Cow<'a, str>> {
        let decoder = self.missing_decoder();
        if decoder.is_none() && self.model.dropout.is_none() {
            return Ok(Cow::Borrowed(json));
        }
        let mut file: Value = serde_json::from_str(json)?;
        file["decoder"] = json!(decoder.as_ref().or(self.decoder.as_ref()));
        if let Some(dropout) = file.pointer_mut("/model/dropout") {
            dropout.take();
        }
        Ok(Cow::Owned(file.to_string()))
    }
}

impl JsonTokenizer {
    pub fn new(json: &str) -> tokenizers::Result<JsonTokenizer> {
        let header: Header = serde_json::from_str(json)?;
        let tokenizer = tokenizers::from_str(&header.completed(json)?)?;
        let ModelHeader { unk_token, unk_id, .. } = header.model;
        let size = tokenizer.get_vocab(true).map(|(_, id)| id as usize + 1).max().unwrap_or(0);
        if !(1..=MAX_PIECES).contains(&size) {
            return Err(format!("it has {size} ids, and may have 1 to {MAX_PIECES}").into());
        }
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        Ok(JsonTokenizer {
            // A line is never shortened or framed: a model has its own `</s>`.
            options: EncodeOptions::no_specials().without_truncation().without_padding(),
            size,
            unknown_id: unk_id.or_else(|| tokenizer.token_to_id(&unk_token?)),
            special_ids: added.filter(|(_, token)| token.special).map(|(id, _)| id).collect(),
            tokenizer,
        })
    }

    fn encode(&self, text: &str, ids: &mut Vec<u32>) -> tokenizers::Result<()> {
        let mut tokens = Vec::with_capacity(text.len() / 2);
        self.tokenizer.encode_into(text, &self.options, &mut tokens)?;
        ids.extend(tokens.into_iter().map(u32::from));
        Ok(())
    }

    /// The library gives no offsets. So each word is cut again by itself, and what its known tokens do not spell is
    /// put down to its first unknown one.
    fn find_lost_text(&self, line: &str, unknown_id: u32, cut: &mut Cut) -> tokenizers::Result<()> {
        let literal = self.tokenizer.id_to_token(unknown_id).unwrap_or_default();
        let places: Vec<usize> = (0..cut.ids.len()).filter(|&at| cut.ids[at] == unknown_id).collect();
        let mut passed = 0;
        let mut ids = Vec::new();
        for word in line.split_whitespace() {
            ids.clear();
            self.encode(word, &mut ids)?;
            let unknown = ids.extract_if(.., |id| *id == unknown_id).count();
            if unknown == 0 {
                continue;
            }
            let lost = without_letters_of(&word.replace(&literal, ""), &self.decode(&ids));
            let place = places[passed.min(places.len() - 1)];
            match cut.lost.last_mut() {
                Some((last_place, earlier)) if *last_place == place => earlier.push_str(&lost),
                _ if lost.is_empty() => {}
                _ => cut.lost.push((place, lost)),
            }
            passed += unknown;
        }
        Ok(())
    }
}

/// `word`, less one occurrence of each character of `known` in either case.
fn without_letters_of(word: &str, known: &str) -> String {
    let lower = |letter: char| letter.to_lowercase().next().unwrap_or(letter);
    let mut spare = foldhash::HashMap::<char, usize>::default();
    for letter in known.chars() {
        *spare.entry(lower(letter)).or_default() += 1;
    }
    let is_lost = |&letter: &char| match spare.get_mut(&lower(letter)) {
        Some(count @ 1..) => {
            *count -= 1;
            false
        }
        _ => true,
    };
    word.chars().filter(is_lost).collect()
}

impl Cutter for JsonTokenizer {
    fn pieces(&self) -> Vec<Option<String>> {
        (0..self.size as u32).map(|id| self.tokenizer.id_to_token(id)).collect()
    }

    fn unknown_id(&self) -> Option<u32> {
        self.unknown_id
    }

    fn is_special(&self, id: u32) -> bool {
        self.special_ids.contains(&id)
    }

    fn cut(&self, line: &str, cut: &mut Cut) {
        let mut result = self.encode(line, &mut cut.ids);
        if result.is_ok()
            && let Some(unknown_id) = self.unknown_id
            && cut.ids.contains(&unknown_id)
        {
            result = self.find_lost_text(line, unknown_id, cut);
        }
        if result.is_err() {
            cut.fail(line);
        }
    }

    fn decode(&self, ids: &[u32]) -> String {
        let options = DecodeOptions::keep_specials();
        self.tokenizer.decode(ids, &options).unwrap_or_else(|_| self.tokenizer.decode_tokens(ids, &options).concat())
    }
}
