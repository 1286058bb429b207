//! A line of JSON Lines.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

const MOST_FIELDS_LISTED: usize = 12;

pub(crate) struct Record {
    pub text: String,
    /// All of the line's fields, the text's included.
    pub fields: Fields,
}

/// An object's fields in order. Values stay as they were written, so that no number loses a digit.
pub(crate) struct Fields(pub Vec<(String, Box<RawValue>)>);

impl Record {
    /// Parses an object that has its text in `field`. The error is what follows "line N".
    pub(super) fn parse(line: &str, field: &str) -> Result<Record, String> {
        let fields: Fields = serde_json::from_str(line).map_err(|cause| explain(line, &cause))?;
        let missing = || format!("{}; name the field that holds the text", fields.lack(field));
        let text = fields.string(field)?.ok_or_else(missing)?;
        Ok(Record { text, fields })
    }
}

impl Fields {
    /// About the memory that they take.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(key, value)| size_of::<(String, Box<RawValue>)>() + key.len() + value.get().len()).sum()
    }

    /// `None` if the field is absent or null. The error is what follows "line N".
    pub fn string(&self, key: &str) -> Result<Option<String>, String> {
        let Some(value) = self.get(key) else { return Ok(None) };
        serde_json::from_str(value).map_err(|_| format!("has a {key:?} that is not a string of Unicode text"))
    }

    /// A number that must be there. The error is what follows "line N".
    pub fn number(&self, key: &str) -> Result<f64, String> {
        let value = self.get(key).ok_or_else(|| self.lack(key))?;
        serde_json::from_str(value).map_err(|_| format!("has a {key:?} that is not a number"))
    }

    /// A string, or a number as it was written, that must be there. The error is what follows "line N".
    pub fn name(&self, key: &str) -> Result<String, String> {
        match self.get(key) {
            Some(digits) if self.number(key).is_ok() => Ok(digits.to_owned()),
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

/// What is wrong with `line`, and what to do about it.
fn explain(line: &str, cause: &serde_json::Error) -> String {
    if line.starts_with('[') {
        return "is not a JSON object but an array; write one object a line, as jq -c '.[]' does".to_owned();
    }
    // Python writes these, and JSON forbids them.
    let from_fault = line.get(cause.column().saturating_sub(1)..).unwrap_or_default();
    let advice = if from_fault.starts_with("NaN") || from_fault.starts_with("Infinity") {
        "JSON has no NaN or Infinity, so write null"
    } else {
        "write one object a line, or read it as plain text"
    };
    // serde_json's line number is always 1.
    let cause = cause.to_string().replace(" at line 1 column ", " at column ");
    format!("is not a JSON object: {cause}; {advice}")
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
