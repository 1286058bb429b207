//! Reads n-best lists: JSON Lines with a hypothesis on each.

use std::collections::HashMap;
use std::path::Path;

use serde_json::value::RawValue;

use super::weights::check_fields;
use crate::error::Result;
use crate::text::{Entry, Fields, Record, TextFormat, TextReader};

/// The field that names a hypothesis's utterance.
pub(super) const UTTERANCE_FIELD: &str = "utt";

/// A recogniser's hypotheses for each utterance.
#[derive(Clone, Debug)]
pub struct NBest {
    /// The names of the scores that were read.
    pub(super) fields: Vec<String>,
    pub(super) utterances: Vec<Utterance>,
}

#[derive(Clone, Debug)]
pub(super) struct Utterance {
    pub name: String,
    /// They are in the order of the file, so the first is the first pass's choice.
    pub hypotheses: Vec<Hypothesis>,
}

#[derive(Clone, Debug)]
pub(super) struct Hypothesis {
    /// It is one line.
    pub text: String,
    pub context: String,
    /// One that is not finite keeps the hypothesis from being chosen.
    pub scores: Vec<f64>,
    /// The record's fields that nothing here reads.
    pub others: Vec<(String, Box<RawValue>)>,
}

impl NBest {
    /// Reads a file, which may be compressed, or stdin for `-`. Each line has `utt`, `text`, a number for each of
    /// `fields`, and perhaps a `context`. An utterance's lines need not be next to each other.
    pub fn open(path: impl AsRef<Path>, fields: &[String]) -> Result<NBest> {
        check_fields(fields)?;
        let format = TextFormat::JsonLines(TextFormat::DEFAULT_FIELD.into());
        let mut reader = TextReader::open_with_fields(path.as_ref(), &format)?;
        let mut utterances = Vec::new();
        let mut index_of = HashMap::new();
        while let Some(entry) = reader.next_entry()? {
            let parsed = match entry {
                Entry::Record(record) => parse(record, fields),
                Entry::Bad(bad) => Err(bad.problem),
                Entry::Text(..) | Entry::Gap => continue,
            };
            let (name, hypothesis) = parsed.map_err(|problem| reader.error(problem))?;
            let index = *index_of.entry(name).or_insert_with_key(|name| {
                utterances.push(Utterance { name: name.clone(), hypotheses: Vec::new() });
                utterances.len() - 1
            });
            utterances[index].hypotheses.push(hypothesis);
        }
        if utterances.is_empty() {
            return Err(reader.empty_error());
        }
        Ok(NBest { fields: fields.to_vec(), utterances })
    }

    /// The names of the utterances, in the order of the file.
    pub fn utterances(&self) -> impl Iterator<Item = &str> {
        self.utterances.iter().map(|utterance| utterance.name.as_str())
    }

    /// The first pass's choice for each utterance, which shows how the recogniser writes.
    pub(super) fn first_pass(&self) -> impl Iterator<Item = &str> {
        self.utterances.iter().map(|utterance| utterance.hypotheses[0].text.as_str())
    }

    pub(super) fn hypotheses_mut(&mut self) -> impl Iterator<Item = &mut Hypothesis> {
        self.utterances.iter_mut().flat_map(|utterance| &mut utterance.hypotheses)
    }
}

/// Returns a hypothesis and the name of its utterance. The error is what follows "line N".
fn parse(Record { text, fields }: Record, names: &[String]) -> Result<(String, Hypothesis), String> {
    let utterance = fields.name(UTTERANCE_FIELD)?;
    let scores = names.iter().map(|name| fields.number(name)).collect::<Result<_, _>>()?;
    let context = fields.string("context").ok().flatten().unwrap_or_default();
    let text = text.trim_end_matches(['\r', '\n']).replace(['\r', '\n'], " ");
    let Fields(mut others) = fields;
    others.retain(|(key, _)| ![UTTERANCE_FIELD, TextFormat::DEFAULT_FIELD].contains(&&key[..]) && !names.contains(key));
    others.shrink_to_fit();
    Ok((utterance, Hypothesis { text, context, scores, others }))
}
