//! The flags that describe a model: a preset, and changes to it.

use gcnn::{Config, Layers, ShapeChanges};

use crate::cli::output::{grouped, note};

#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct ShapeArgs {
    #[command(flatten)]
    changes: ShapeChanges,
    /// LSTM layers of these widths, in place of convolutions
    #[arg(long, value_name = "WIDTH,…", value_delimiter = ',', value_parser = width, conflicts_with = "layers")]
    #[arg(help_heading = "Shape")]
    lstm: Option<Vec<usize>>,
    /// The same as --weight-norm=false
    #[arg(long, conflicts_with = "weight_norm", help_heading = "Shape")]
    no_weight_norm: bool,
}

fn width(text: &str) -> Result<usize, std::num::ParseIntError> {
    text.trim().parse()
}

impl ShapeArgs {
    pub fn changes(&self) -> ShapeChanges {
        let mut changes = self.changes.clone();
        changes.layers = changes.layers.or(self.lstm.clone().map(Layers::Lstm));
        changes.weight_norm = changes.weight_norm.or(self.no_weight_norm.then_some(false));
        changes
    }

    /// Says so if `config`, which these flags have made of a preset, has lost some of the preset's cutoffs.
    pub fn note_fitted_cutoffs(&self, config: &Config, vocab_size: usize) {
        let Some(preset) = self.changes.preset.filter(|_| self.changes.cutoffs.is_none()) else { return };
        if config.cutoffs != preset.config().cutoffs {
            note(format_args!(
                "note: the cutoffs of {} ({}) are fitted to this shape and a vocabulary of {} words: {}",
                preset.name,
                cutoffs(&preset.config()),
                grouped(vocab_size),
                cutoffs(config),
            ));
        }
    }
}

pub(super) fn cutoffs(config: &Config) -> String {
    match &config.cutoffs[..] {
        [] => "none".to_owned(),
        cutoffs => cutoffs.iter().map(usize::to_string).collect::<Vec<_>>().join(","),
    }
}

/// A shape on one line.
pub(super) fn describe(config: &Config) -> String {
    let Config { embed, layers, gate, .. } = config;
    let tied = if config.tied { " (tied)" } else { "" };
    let gate = if let Layers::Lstm(_) = layers { String::new() } else { format!(", gate {gate:?}").to_lowercase() };
    let norm = if config.weight_norm { "" } else { ", no weight norm" };
    format!("embedding {embed}{tied}, layers {layers}, cutoffs {}{gate}{norm}", cutoffs(config))
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use gcnn::Gate;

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
        assert_eq!(fit(&["--preset", "gcnn-8", "--tied"], 10_000).unwrap().cutoffs, [2000]);
        for (flags, cause) in [
            (&["--cutoffs", "100"][..], "past the vocabulary"),
            (&["--cutoffs", "20,10"], "out of order"),
            (&["--cutoffs", "10,20", "--lstm", "15"], "at least 16 channels"),
            (&["--preset", "lstm-small", "--gate", "relu"], "is an LSTM"),
        ] {
            assert!(fit(flags, 100).unwrap_err().to_string().contains(cause), "{flags:?}");
        }
    }
}
