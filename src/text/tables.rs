//! Reads the rows of Parquet, CSV and TSV files as records, a few at a time.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Chain, Cursor, Read, Seek, Take};
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::Once;

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;
use serde_json::Value;

use super::lines::{LineReader, MAX_WHOLE_LINE_BYTES, empty_error};
use super::record::{BadRecord, Fields, MOST_FIELDS_LISTED, Record, is_null};
use super::source::{Source, is_parquet};
use crate::error::{Error, Result};

/// This many rows of Parquet are decoded at once. Each may be a whole book.
const PARQUET_ROWS: usize = 128;
/// This is put after CSV as one more line. If it turns up inside a field, a quote was never closed.
const END: &[u8] = b"\n\0\xff";

pub(super) struct Table {
    pub name: PathBuf,
    /// The column that holds the text.
    field: String,
    /// Whether records have all columns, or only their text.
    keeps_fields: bool,
    rows: Rows,
}

enum Rows {
    Parquet { rows: Box<RowIter<'static>>, read: u64, bytes_per_row: f64 },
    Separated(Box<Separated>),
}

type HeaderAndRest = Chain<Chain<Cursor<Vec<u8>>, BufReader<Source>>, &'static [u8]>;

struct Separated {
    /// The limit is renewed for each row, since a quote that is never closed would take all the rest of the file.
    reader: csv::Reader<Take<HeaderAndRest>>,
    columns: Vec<String>,
    row: csv::ByteRecord,
    /// Whether a field in quotes comes with them.
    has_raw_quotes: bool,
    /// Whether a space follows each separator, as in `id, text`.
    is_padded: bool,
    file: Option<File>,
}

impl Table {
    /// Returns `None` for a file that is not Parquet.
    pub fn of_parquet(path: &Path, field: &str, keeps_fields: bool) -> Result<Option<Table>> {
        let mut head = Vec::new();
        let mut file = File::open(path).map_err(Error::io(path))?;
        file.by_ref().take(16).read_to_end(&mut head).map_err(Error::io(path))?;
        if !is_parquet(&head) {
            return Ok(None);
        }
        let bytes = file.metadata().map_err(Error::io(path))?.len();
        let reader = decode_parquet(path, || SerializedFileReader::new(file))?;
        let metadata = reader.metadata().file_metadata();
        let bytes_per_row = bytes as f64 / metadata.num_rows().max(1) as f64;
        let schema = metadata.schema_descr().root_schema_ptr();
        let columns = decode_parquet(path, || Ok(schema.get_fields()))?;
        let names: Vec<String> = columns.iter().map(|column| column.name().to_owned()).collect();
        let index = find_column(path, &names, field)?;
        let rows = decode_parquet(path, || {
            let text_alone =
                Type::group_type_builder(schema.name()).with_fields(vec![columns[index].clone()]).build()?;
            RowIter::from_file_into(Box::new(reader)).project((!keeps_fields).then_some(text_alone))
        })?;
        let rows = Rows::Parquet { rows: Box::new(rows.with_batch_size(PARQUET_ROWS)), read: 0, bytes_per_row };
        Ok(Some(Table { name: path.to_owned(), field: names[index].clone(), keeps_fields, rows }))
    }

    /// The first row names the columns, and shows what parts them.
    pub fn of_separated(lines: LineReader, field: &str, keeps_fields: bool) -> Result<Table> {
        let name = lines.name().to_owned();
        let (mut text, file) = lines.into_text();
        let mut header = Vec::new();
        // Excel may start with a line such as `sep=;`.
        while header.trim_ascii().is_empty() || header.starts_with(b"sep=") {
            header.clear();
            let mut line = text.by_ref().take(MAX_WHOLE_LINE_BYTES as u64);
            if line.read_until(b'\n', &mut header).map_err(Error::io(&name))? == 0 {
                return Err(empty_error(&name));
            }
        }
        let delimiter = [b'\t', b',', b';'].into_iter().find(|byte| header.contains(byte)).unwrap_or(b',');
        // Most TSV has no quoting, and its sentences start with quotes that they never close.
        let has_raw_quotes = delimiter == b'\t' && !header.starts_with(b"\"");
        let is_padded = header.windows(2).any(|pair| pair == [delimiter, b' ']);
        let source = Cursor::new(header).chain(text).chain(END).take(u64::MAX);
        let mut reader =
            csv::ReaderBuilder::new().delimiter(delimiter).quoting(!has_raw_quotes).flexible(true).from_reader(source);
        let header = reader.byte_headers().map_err(io::Error::from).map_err(Error::io(&name))?;
        let columns: Vec<String> = header.iter().map(|name| String::from_utf8_lossy(name).trim().to_owned()).collect();
        let field = columns[find_column(&name, &columns, field)?].clone();
        let rows = Rows::Separated(Box::new(Separated {
            reader,
            columns,
            row: Default::default(),
            has_raw_quotes,
            is_padded,
            file,
        }));
        Ok(Table { name, field, keeps_fields, rows })
    }

    pub fn next_record(&mut self) -> Result<Option<Result<Record, BadRecord>>> {
        let Table { name, field, keeps_fields, rows } = self;
        let (text, fields) = match rows {
            Rows::Parquet { rows, read, .. } => {
                let Some(row) = decode_parquet(name, || rows.next().transpose())? else { return Ok(None) };
                *read += 1;
                let kept = row.get_column_iter().filter(|_| *keeps_fields);
                let fields = decode_parquet(name, || Ok(Fields::of(kept.map(|(key, value)| (key, as_json(value))))))?;
                let text = match row.into_columns().into_iter().find(|(key, _)| key == field) {
                    Some((_, Field::Str(text))) => Ok(text),
                    Some((_, Field::Bytes(bytes))) => utf8(bytes.data()),
                    Some((_, Field::Null)) => Err(is_null(field)),
                    _ => Err(format!("has a {field:?} that is not a string")),
                };
                (text, fields)
            }
            Rows::Separated(table) => {
                if !table.advance().map_err(Error::io(name))? {
                    return Ok(None);
                }
                let kept = table.columns.iter().zip(&table.row).filter(|_| *keeps_fields);
                (table.text(field), Fields::of(kept.map(|(key, value)| (key, String::from_utf8_lossy(value).into()))))
            }
        };
        Ok(Some(match text {
            Ok(text) => Ok(Record { text, fields }),
            Err(problem) => Err(BadRecord { problem, fields }),
        }))
    }

    /// Where the row last read stands, as a message gives it.
    pub fn place(&self) -> String {
        match &self.rows {
            Rows::Parquet { read, .. } => format!("row {read}"),
            Rows::Separated(table) => format!("line {}", table.row.position().map_or(0, csv::Position::line)),
        }
    }

    /// Whether the next row is sure to come without waiting for a writer.
    pub fn row_is_ready(&self) -> bool {
        !matches!(&self.rows, Rows::Separated(table) if table.file.is_none())
    }

    /// About how many of the file's bytes have been read.
    pub fn bytes_read(&self) -> u64 {
        match &self.rows {
            Rows::Parquet { read, bytes_per_row, .. } => (*read as f64 * bytes_per_row).round() as u64,
            Rows::Separated(table) => {
                let in_file = table.file.as_ref().and_then(|mut file| file.stream_position().ok());
                in_file.unwrap_or(table.reader.position().byte())
            }
        }
    }
}

impl Separated {
    /// Reads the next row that is not empty. Returns false at the end.
    fn advance(&mut self) -> io::Result<bool> {
        loop {
            self.reader.get_mut().set_limit(MAX_WHOLE_LINE_BYTES as u64);
            let found = self.reader.read_byte_record(&mut self.row)?;
            if self.reader.get_ref().limit() == 0 {
                let limit = MAX_WHOLE_LINE_BYTES >> 20;
                return Err(io::Error::other(format!(
                    "has a row past the limit of {limit} MiB; is a quote left open?"
                )));
            }
            let row = self.row.as_slice();
            if row.ends_with(END) {
                let line = self.row.position().map_or(0, csv::Position::line);
                return Err(io::Error::other(format!("is cut short, or a quote in line {line} is never closed")));
            }
            if !found || row == &END[1..] {
                return Ok(false);
            }
            if !row.trim_ascii().is_empty() {
                return Ok(true);
            }
        }
    }

    fn text(&self, field: &str) -> Result<String, String> {
        let index = self.columns.iter().position(|name| name == field).expect("the header has the field");
        // Some programs leave out a row's last fields if they are empty, and some add empty ones.
        let has_more = self.row.iter().skip(self.columns.len()).any(|extra| !extra.is_empty());
        // In TSV, a row that breaks off inside quotes may go on in the next line.
        let is_broken_off = |value: &[u8]| self.row.len() < self.columns.len() && value.starts_with(b"\"");
        let Some(value) = self.row.get(index).filter(|value| !has_more && !is_broken_off(value)) else {
            return Err(format!("has {} fields, and the header has {}", self.row.len(), self.columns.len()));
        };
        let text = utf8(if self.is_padded { value.trim_ascii() } else { value })?;
        // A spreadsheet quotes a field of TSV that has quotes, and doubles those.
        let inner = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        // After a space, the quotes around any field come with it.
        let is_escaped = |inner: &&str| {
            (self.is_padded || (self.has_raw_quotes && inner.contains('"'))) && !inner.replace("\"\"", "").contains('"')
        };
        Ok(inner.filter(is_escaped).map(|inner| inner.replace("\"\"", "\"")).unwrap_or(text))
    }
}

fn utf8(bytes: &[u8]) -> Result<String, String> {
    String::from_utf8(bytes.to_owned()).map_err(|_| "is not UTF-8".to_owned())
}

fn find_column(path: &Path, names: &[String], field: &str) -> Result<usize> {
    let in_any_case = || names.iter().position(|name| name.eq_ignore_ascii_case(field));
    names.iter().position(|name| name == field).or_else(in_any_case).ok_or_else(|| {
        let names = &names[..names.len().min(MOST_FIELDS_LISTED)];
        Error::file(path, format!("has no column {field:?}, only {names:?}; name the field that holds the text"))
    })
}

/// A number that JSON lacks becomes a string, as it does in JSON Lines.
fn as_json(field: &Field) -> Value {
    let number = match *field {
        Field::Float(number) => number.into(),
        Field::Double(number) => number,
        _ => 0.0,
    };
    if number.is_finite() { field.to_json_value() } else { number.to_string().replace("inf", "Infinity").into() }
}

/// Runs a call into the `parquet` crate, which panics on some damaged files. Such a panic is an error, and not printed.
fn decode_parquet<T>(path: &Path, call: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    thread_local!(static IS_DECODING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_DECODING.get() {
                print(panic);
            }
        }));
    });
    IS_DECODING.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(call));
    IS_DECODING.set(false);
    let result = result.map_err(|_| Error::file(path, "cannot be read as Parquet, and may be damaged"))?;
    result.map_err(|cause| Error::file(path, format!("cannot be read as Parquet, and may be cut short ({cause})")))
}
