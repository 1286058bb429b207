//! The flags that say what a line of text holds. Every command that reads text has them.

use gcnn::Result;
use gcnn::data::TextFormat;

use crate::cli::errors::ensure;

#[derive(clap::Args)]
#[command(next_help_heading = "Text")]
pub(crate) struct FormatArgs {
    /// What a line holds [default: jsonl if the file starts or is named so, and otherwise text]
    #[arg(long, value_enum)]
    input: Option<Input>,
    /// The field of a JSON line that holds the text [default: text]
    #[arg(long, value_name = "NAME")]
    field: Option<String>,
    /// Each line starts with an id, which is no part of its text
    #[arg(long)]
    ids: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Input {
    /// The text itself
    Text,
    /// A JSON object
    Jsonl,
}

impl FormatArgs {
    pub fn format(&self) -> Result<TextFormat> {
        let is_json = self.input == Some(Input::Jsonl) || self.field.is_some();
        ensure!(!(is_json && self.ids), "--ids is for text; a JSON line keeps its other fields anyway");
        ensure!(!(is_json && self.input == Some(Input::Text)), "--field is for JSON Lines, not for --input text");
        Ok(if is_json {
            TextFormat::JsonLines(self.field.as_deref().unwrap_or(TextFormat::DEFAULT_FIELD).to_owned())
        } else if self.ids {
            TextFormat::WithIds
        } else if self.input == Some(Input::Text) {
            TextFormat::Plain
        } else {
            TextFormat::Detect
        })
    }
}
