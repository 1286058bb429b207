//! A line of JSON output that adds results to the fields of a user's record.

use std::sync::Once;

use serde::{Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

use crate::cli::output::note;

/// A result whose name a user's field has taken starts with this.
const PREFIX: &str = "gcnn_";

pub(super) type Field = (String, Box<RawValue>);

#[derive(Default)]
pub(super) struct Record<'a> {
    own: &'a [Field],
    added: Vec<(&'static str, Box<RawValue>)>,
}

impl<'a> Record<'a> {
    /// The user's fields keep their names, their order and their values.
    pub fn with_own(own: &'a [Field]) -> Record<'a> {
        Record { own, added: Vec::new() }
    }

    pub fn and(mut self, name: &'static str, value: impl Serialize) -> Record<'a> {
        self.added.push((name, to_raw_value(&value).expect("a result is JSON")));
        self
    }

    /// Adds a list unless it is empty.
    pub fn and_any(self, name: &'static str, list: &[impl Serialize]) -> Record<'a> {
        if list.is_empty() { self } else { self.and(name, list) }
    }

    fn free_name(&self, wanted: &str) -> String {
        static WARNING: Once = Once::new();
        let mut name = wanted.to_owned();
        while self.own.iter().any(|(key, _)| *key == name) {
            name.insert_str(0, PREFIX);
        }
        if name != wanted {
            WARNING.call_once(|| {
                note(format_args!("warning: a record has its own {wanted:?}, so the result is {name:?}"))
            });
        }
        name
    }
}

impl Serialize for Record<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let own = self.own.iter().map(|(name, value)| (name.clone(), value));
        serializer.collect_map(own.chain(self.added.iter().map(|(name, value)| (self.free_name(name), value))))
    }
}
