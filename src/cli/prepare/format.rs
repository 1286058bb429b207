//! The flags that say what a line of text holds. Every command that reads text has them.

use gcnn::Result;
use gcnn::data::TextFormat;

use crate::cli::errors::ensure;

#[derive(clap::Args)]
#[command(next_help_heading = "Text")]
pub(crate) struct FormatArgs {
    /// What a line holds [default: what the file's start or name tells, and otherwise text]
    #[arg(long, value_enum)]
    input: Option<Input>,
    /// The field of a record, or the column of a table, that holds the text [default: text]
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
    /// A row of CSV or TSV, after one that names the columns
    #[value(alias = "tsv")]
    Csv,
}

impl FormatArgs {
    pub fn format(&self) -> Result<TextFormat> {
        let has_records = matches!(self.input, Some(Input::Jsonl | Input::Csv)) || self.field.is_some();
        ensure!(!(has_records && self.ids), "--ids is for text; a record keeps its other fields anyway");
        ensure!(!(has_records && self.input == Some(Input::Text)), "--field is for records, not for --input text");
        let field = self.field.as_deref().unwrap_or(TextFormat::DEFAULT_FIELD).to_owned();
        Ok(if self.input == Some(Input::Csv) {
            TextFormat::Table(field)
        } else if has_records {
            TextFormat::JsonLines(field)
        } else if self.ids {
            TextFormat::WithIds
        } else if self.input == Some(Input::Text) {
            TextFormat::Plain
        } else {
            TextFormat::Detect
        })
    }
}
