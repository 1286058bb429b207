//! The flags that describe a model: a preset, and changes to it.

use std::fmt;
use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use gcnn::{Config, Gate, Layers, Preset, ShapeChanges};

use crate::cli::output::{grouped, note};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Shape")]
pub(super) struct ShapeArgs {
    /// The shape to start from; the flags below change it
    #[arg(long, value_name = "NAME", value_parser = preset_parser(), ignore_case = true)]
    pub preset: Option<&'static Preset>,
    /// The width of the word embedding
    #[arg(long, value_name = "N")]
    embed: Option<usize>,
    /// Convolutions as (width, taps[, back]), in fairseq's notation, and projected blocks as P(width, taps[, inner]):
    /// '[(850,6)]*3+[(850,1)]'
    #[arg(long, value_name = "LIST")]
    layers: Option<Layers>,
    /// LSTM layers in place of convolutions
    #[arg(long, value_name = "WIDTH,…", value_delimiter = ',', value_parser = width, conflicts_with = "layers")]
    lstm: Option<Vec<usize>>,
    /// Where the tails of the adaptive softmax start; none is a full softmax
    #[arg(long, value_name = "A,B|none")]
    cutoffs: Option<Cutoffs>,
    /// The unit of each convolution [default: glu]
    #[arg(long, value_enum)]
    gate: Option<Gate>,
    /// Leave out weight normalisation
    #[arg(long)]
    no_weight_norm: bool,
    /// Use the embedding as the word vectors of a full softmax
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    tied: Option<bool>,
}

fn width(text: &str) -> Result<usize, std::num::ParseIntError> {
    text.trim().parse()
}

fn preset_parser() -> impl TypedValueParser<Value = &'static Preset> {
    PossibleValuesParser::new(Preset::all().iter().map(|preset| preset.name)).try_map(|name| Preset::named(&name))
}

impl ShapeArgs {
    pub fn changes(&self) -> ShapeChanges {
        let mut changes = ShapeChanges::default();
        changes.preset = self.preset;
        changes.embed = self.embed;
        changes.layers = self.layers.clone().or(self.lstm.clone().map(Layers::Lstm));
        changes.cutoffs = self.cutoffs.clone().map(|cutoffs| cutoffs.0);
        changes.gate = self.gate;
        changes.weight_norm = self.no_weight_norm.then_some(false);
        changes.tied = self.tied;
        changes
    }

    /// Says so if `config`, which these flags have made of a preset, has lost some of the preset's cutoffs.
    pub fn note_fitted_cutoffs(&self, config: &Config, vocab_size: usize) {
        let changes = self.changes();
        let wanted = changes.base().config().cutoffs;
        if !changes.is_empty() && self.cutoffs.is_none() && config.cutoffs != wanted {
            note(format_args!(
                "note: the cutoffs of {} ({}) are fitted to this shape and a vocabulary of {} words: {}",
                changes.base().name,
                Cutoffs(wanted),
                grouped(vocab_size),
                Cutoffs(config.cutoffs.clone()),
            ));
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Cutoffs(pub Vec<usize>);

impl FromStr for Cutoffs {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Cutoffs, &'static str> {
        if text.eq_ignore_ascii_case("none") {
            return Ok(Cutoffs(Vec::new()));
        }
        let cutoffs: Result<_, _> = text.split(',').map(|cutoff| cutoff.trim().parse()).collect();
        cutoffs.map(Cutoffs).map_err(|_| "cutoffs are whole numbers with commas between them, or none")
    }
}

impl fmt::Display for Cutoffs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0[..] {
            [] => f.write_str("none, a full softmax"),
            cutoffs => f.write_str(&cutoffs.iter().map(usize::to_string).collect::<Vec<_>>().join(",")),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        shape: ShapeArgs,
    }

    fn fit(flags: &[&str], vocab_size: usize) -> gcnn::Result<Config> {
        Flags::parse_from(["gcnn"].iter().chain(flags)).shape.changes().resolve(vocab_size)
    }

    #[test]
    fn flags_change_the_preset() {
        let config = fit(&["--preset", "GCNN-8", "--embed", "7", "--gate", "gtu", "--no-weight-norm"], 60_000).unwrap();
        let mut expected = Config::preset("gcnn-8").unwrap();
        expected.embed = 7;
        expected.gate = Gate::Gtu;
        expected.weight_norm = false;
        assert_eq!(config, expected);
        let config = fit(&["--lstm", "32, 16", "--cutoffs", "10, 20"], 100).unwrap();
        assert_eq!((config.layers, config.cutoffs), (Layers::Lstm(vec![32, 16]), vec![10, 20]));
    }

    #[test]
    fn only_a_presets_cutoffs_are_fitted() {
        assert_eq!(fit(&["--preset", "gcnn-8"], 10_000).unwrap().cutoffs, [2000]);
        assert_eq!(fit(&["--preset", "gcnn-8", "--layers", "[(63,2)]"], 60_000).unwrap().cutoffs, [2000, 10_000]);
        assert!(fit(&["--cutoffs", "none"], 10_000).unwrap().cutoffs.is_empty());
        assert!(fit(&["--tied"], 10_000).unwrap().cutoffs.is_empty());
        for (flags, cause) in [
            (&["--tied", "--cutoffs", "20"][..], "need a full softmax"),
            (&["--cutoffs", "100"], "past the vocabulary"),
            (&["--cutoffs", "20,10"], "out of order"),
            (&["--cutoffs", "10,20", "--lstm", "15"], "at least 16 channels"),
            (&["--preset", "lstm-small", "--gate", "relu"], "is an LSTM"),
        ] {
            assert!(fit(flags, 100).unwrap_err().to_string().contains(cause), "{flags:?}");
        }
    }
}
