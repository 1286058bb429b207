//! How much each of a hypothesis's scores counts.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, ensure};

/// A weight for each score. It parses from, and prints as, `am=1,gcnn=0.8,length=0.5`.
///
/// A name is a field of the hypotheses, [`Weights::MODEL`] or [`Weights::LENGTH`]. Those two count for nothing if they
/// are left out.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights(Vec<(String, f64)>);

impl Weights {
    /// The name of the model's natural-log probability.
    pub const MODEL: &str = "gcnn";
    /// The name of the number of words.
    pub const LENGTH: &str = "length";
    const COMPUTED: [&str; 2] = [Weights::MODEL, Weights::LENGTH];

    /// The weight of this name, if there is one.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.iter().find(|(own, _)| own == name).map(|&(_, weight)| weight)
    }

    /// The names that every hypothesis must have as fields.
    pub fn fields(&self) -> Vec<String> {
        let names = self.0.iter().map(|(name, _)| name.clone());
        names.filter(|name| !Weights::COMPUTED.contains(&name.as_str())).collect()
    }

    /// Refuses weights that are not for exactly these fields.
    pub fn check(&self, fields: &[String]) -> Result<()> {
        self.for_columns(fields).map(drop)
    }

    /// `factors` are for `fields`, the model's score and the length.
    pub(super) fn of_columns(fields: &[String], factors: Vec<f64>) -> Weights {
        let names = fields.iter().cloned().chain(Weights::COMPUTED.map(String::from));
        Weights(names.zip(factors).collect())
    }

    /// The inverse of [`Weights::of_columns`].
    pub(super) fn for_columns(&self, fields: &[String]) -> Result<Vec<f64>> {
        if let Some(stray) = self.fields().into_iter().find(|name| !fields.contains(name)) {
            return Err(Error::Invalid(format!("{stray:?} has a weight, and is not among the scores {fields:?}")));
        }
        let missing = |name: &String| Error::Invalid(format!("the score {name:?} has no weight"));
        let of_fields = fields.iter().map(|name| self.get(name).ok_or_else(|| missing(name)));
        of_fields.chain(Weights::COMPUTED.map(|name| Ok(self.get(name).unwrap_or(0.0)))).collect()
    }
}

/// Refuses names of fields that weights could not tell apart or spell.
pub(super) fn check_fields(fields: &[String]) -> Result<()> {
    for (index, name) in fields.iter().enumerate() {
        let is_computed = Weights::COMPUTED.contains(&name.as_str());
        ensure!(!is_computed, "{name:?} is a score that rescoring adds itself: leave it out, or rename that field");
        ensure!(!fields[..index].contains(name), "the score {name:?} is named twice");
    }
    Ok(())
}

impl FromStr for Weights {
    type Err = Error;

    fn from_str(text: &str) -> Result<Weights> {
        let mut weights = Weights(Vec::new());
        for pair in text.split_terminator(',') {
            let (name, value) = pair.rsplit_once('=').unwrap_or((pair, ""));
            let name = name.trim();
            ensure!(!name.is_empty(), "{pair:?} has no name: weights are written as am=1,gcnn=0.8");
            let Some(weight) = value.trim().parse().ok().filter(|weight: &f64| weight.is_finite()) else {
                return Err(Error::Invalid(format!("{name:?} has no number for its weight: write {name}=0.5")));
            };
            ensure!(weights.get(name).is_none(), "{name:?} has two weights");
            weights.0.push((name.to_owned(), weight));
        }
        ensure!(!weights.0.is_empty(), "there are no weights: they are written as am=1,gcnn=0.8");
        Ok(weights)
    }
}

impl fmt::Display for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<String> = self.0.iter().map(|(name, weight)| format!("{name}={weight}")).collect();
        f.write_str(&pairs.join(","))
    }
}
