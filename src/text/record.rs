//! A record: a line of JSON Lines, or a row of a table.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

pub(super) const MOST_FIELDS_LISTED: usize = 12;

pub(crate) struct Record {
    pub text: String,
    /// All of the line's fields, the text's included.
    pub fields: Fields,
}

/// A record that has no text to give.
pub(crate) struct BadRecord {
    /// What is wrong, in the words that follow "line N".
    pub problem: String,
    /// Its fields, as far as they could be read.
    pub fields: Fields,
}

/// An object's fields in order. Values stay as they were written, so that no number loses a digit.
#[derive(Default)]
pub(crate) struct Fields(pub Vec<(String, Box<RawValue>)>);

impl Record {
    /// Parses an object that has its text in `field`.
    pub(super) fn parse(line: &str, field: &str) -> Result<Record, BadRecord> {
        let parsed = serde_json::from_str(line).or_else(|_| serde_json::from_str(&with_quoted_non_numbers(line)));
        let fields: Fields = parsed.map_err(|cause| BadRecord::from(explain(&cause)))?;
        let problem = match fields.string(field) {
            Ok(Some(text)) => return Ok(Record { text, fields }),
            Ok(None) if fields.get(field).is_some() => is_null(field),
            Ok(None) => format!("{}; name the field that holds the text", fields.lack(field)),
            Err(problem) => problem,
        };
        Err(BadRecord { problem, fields })
    }
}

impl From<String> for BadRecord {
    fn from(problem: String) -> BadRecord {
        BadRecord { problem, fields: Fields::default() }
    }
}

pub(super) fn is_null(field: &str) -> String {
    format!("has null for its {field:?}")
}

impl Fields {
    pub(super) fn of<K: Into<String>>(values: impl Iterator<Item = (K, Value)>) -> Fields {
        Fields(values.map(|(key, value)| (key.into(), to_raw_value(&value).expect("a value is JSON"))).collect())
    }

    /// About the memory that they take.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(key, value)| size_of::<(String, Box<RawValue>)>() + key.len() + value.get().len()).sum()
    }

    /// `None` if the field is absent or null. The error is what follows "line N".
    pub fn string(&self, key: &str) -> Result<Option<String>, String> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let text = serde_json::from_str(value)
            .or_else(|_| serde_json::Deserializer::from_str(value).deserialize_bytes(BrokenText).map(Some));
        text.map_err(|_| format!("has a {key:?} that is not a string"))
    }

    /// A number that must be there. It may be infinite, and null is NaN. The error is what follows "line N".
    pub fn number(&self, key: &str) -> Result<f64, String> {
        let value = self.get(key).ok_or_else(|| self.lack(key))?;
        match value {
            "null" | "\"NaN\"" => Ok(f64::NAN),
            "\"Infinity\"" => Ok(f64::INFINITY),
            "\"-Infinity\"" => Ok(f64::NEG_INFINITY),
            // A table's numbers are strings.
            _ => value.trim_matches(['"', ' ']).parse().map_err(|_| format!("has a {key:?} that is not a number")),
        }
    }

    /// A string, or a number as it was written, that must be there. The error is what follows "line N".
    pub fn name(&self, key: &str) -> Result<String, String> {
        match self.get(key) {
            Some(digits) if digits.parse::<f64>().is_ok() => Ok(digits.to_owned()),
            _ => self.string(key)?.ok_or_else(|| self.lack(key)),
        }
    }

    /// Of two fields with one name, the last counts.
    fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().rfind(|(name, _)| name == key).map(|(_, value)| value.get())
    }

    /// Says that `key` is missing, and what is there.
    fn lack(&self, key: &str) -> String {
        let others = self.0.iter().map(|(name, _)| name).filter(|&name| name != key);
        format!("has no {key:?}, only {:?}", others.take(MOST_FIELDS_LISTED).collect::<Vec<_>>())
    }
}

/// Python writes `NaN` and `Infinity`, which JSON forbids. As strings they keep their meaning.
fn with_quoted_non_numbers(line: &str) -> String {
    let mut quoted = String::with_capacity(line.len());
    let mut rest = line;
    let mut is_in_string = false;
    while let Some(character) = rest.chars().next() {
        let word = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !is_in_string && rest.starts_with(word));
        let taken = word.map_or(
            if rest.starts_with("\\\"") || rest.starts_with("\\\\") { 2 } else { character.len_utf8() },
            str::len,
        );
        let quote = if word.is_some() { "\"" } else { "" };
        quoted.extend([quote, &rest[..taken], quote]);
        is_in_string ^= character == '"';
        rest = &rest[taken..];
    }
    quoted
}

fn explain(cause: &serde_json::Error) -> String {
    // serde_json's line number is always 1.
    let cause = cause.to_string().replace(" at line 1 column ", " at column ");
    format!("is not a JSON object: {cause}; write one object a line, or read it as plain text")
}

/// Reads a string that has half of a surrogate pair, as a text does that was cut in the middle of an emoji.
struct BrokenText;

impl Visitor<'_> for BrokenText {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    /// A half comes as three bytes that are no UTF-8, of which the first is 0xed.
    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        let replaced = |invalid: &[u8]| if invalid.starts_with(&[0xed]) { "\u{fffd}" } else { "" };
        Ok(bytes.utf8_chunks().flat_map(|chunk| [chunk.valid(), replaced(chunk.invalid())]).collect())
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Fields, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Fields;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Fields, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}
