//! A `tokenizer.json`, run by Hugging Face's own library.

use foldhash::HashSet;
use serde::Deserialize;
use tokenizers::{DecodeOptions, EncodeOptions, Tokenizer};

use super::cut::{Cut, Cutter, MAX_PIECES};

/// Only a tokenizer that can spell every character has a piece for this one.
const RARE_CHARACTER: char = '\u{1}';

pub(super) struct JsonTokenizer {
    tokenizer: Tokenizer,
    options: EncodeOptions,
    /// One more than the highest id.
    size: usize,
    unknown_id: Option<u32>,
    special_ids: HashSet<u32>,
    /// The characters of all pieces, if the tokenizer passes over others without a token. BPE does that when it has
    /// neither an unknown token nor every byte.
    partial_alphabet: Option<HashSet<char>>,
}

/// The part of the file that names the unknown token, which the library does not tell.
#[derive(Deserialize)]
struct Header {
    model: UnknownToken,
}

#[derive(Deserialize)]
struct UnknownToken {
    unk_token: Option<String>,
    unk_id: Option<u32>,
}

impl JsonTokenizer {
    pub fn new(json: &str) -> tokenizers::Result<JsonTokenizer> {
        let UnknownToken { unk_token, unk_id } = serde_json::from_str::<Header>(json)?.model;
        let tokenizer = tokenizers::from_str(json)?;
        let size = tokenizer.get_vocab(true).map(|(_, id)| id as usize + 1).max().unwrap_or(0);
        if !(1..=MAX_PIECES).contains(&size) {
            return Err(format!("it has {size} ids, and may have 1 to {MAX_PIECES}").into());
        }
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let mut opened = JsonTokenizer {
            // A line is never shortened or framed: a model has its own `</s>`.
            options: EncodeOptions::no_specials().without_truncation().without_padding(),
            size,
            unknown_id: unk_id.or_else(|| tokenizer.token_to_id(&unk_token?)),
            special_ids: added.filter(|(_, token)| token.special).map(|(id, _)| id).collect(),
            partial_alphabet: None,
            tokenizer,
        };
        if opened.unknown_id.is_none() && opened.passes_over(RARE_CHARACTER) {
            let pieces = opened.pieces();
            opened.partial_alphabet = Some(pieces.iter().flatten().flat_map(|piece| piece.chars()).collect());
        }
        Ok(opened)
    }

    /// A line may get a token for its start, so a character is told by what a second one adds.
    fn passes_over(&self, character: char) -> bool {
        let [once, twice] = [1, 2].map(|count| {
            let mut ids = Vec::new();
            self.encode(&character.to_string().repeat(count), &mut ids).ok().map(|()| ids)
        });
        once.is_some() && once == twice
    }

    /// The characters of `line` that no token stands for. Whitespace is free, as it is among words.
    fn passed_over(&self, line: &str) -> String {
        let Some(alphabet) = &self.partial_alphabet else { return String::new() };
        let foreign = line.chars().filter(|character| !character.is_whitespace() && !alphabet.contains(character));
        foreign.filter(|&character| self.passes_over(character)).collect()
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
            return cut.fail(line);
        }
        let passed_over = self.passed_over(line);
        if !passed_over.is_empty() {
            cut.push_lost(passed_over);
        }
    }

    fn decode(&self, ids: &[u32]) -> String {
        let options = DecodeOptions::keep_specials();
        self.tokenizer.decode(ids, &options).unwrap_or_else(|_| self.tokenizer.decode_tokens(ids, &options).concat())
    }
}
