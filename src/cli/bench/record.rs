//! Reads the benchmarks' records, and words their parts. They may come from a file, so no key is taken for granted.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use gcnn::bench::contest::OURS;
use gcnn::bench::kernel::SIZE_NAMES;
use gcnn::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::cli::output::grouped;

pub(super) fn read_records(path: &Path) -> Result<Vec<Value>> {
    parse_records(path, DecodeReaderBytes::new(File::open(path).map_err(Error::io(path))?))
}

/// Returns those that hold a time, of which there is at least one.
pub(super) fn parse_records(source: &Path, json: impl Read) -> Result<Vec<Value>> {
    let values = serde_json::Deserializer::from_reader(BufReader::new(json)).into_iter();
    let mut records: Vec<Value> = values.collect::<Result<_, _>>().map_err(|cause| {
        Error::file(source, format!("does not hold a benchmark's records ({cause}); a program needs `-- BENCHMARK`"))
    })?;
    records.retain(|record| record["bench"].is_string() && record["seconds"].is_number());
    if records.is_empty() { Err(Error::file(source, "gave no record that holds a time")) } else { Ok(records) }
}

/// A JSON value as text: nothing for null, and a string without its quotes and control characters.
pub(super) fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.replace(char::is_control, " "),
        other => other.as_u64().map_or_else(|| other.to_string(), |count| grouped(count).to_string()),
    }
}

/// Those of some values that are there, with a `separator` between them.
pub(super) fn joined(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(separator)
}

/// A value in its place in a phrase, or nothing if it is missing.
fn within(before: &str, value: &Value, after: &str) -> String {
    if value.is_null() { String::new() } else { format!("{before}{}{after}", plain(value)) }
}

pub(super) fn interval(record: &Value) -> Option<[f64; 2]> {
    Deserialize::deserialize(&record["interval"]).ok()
}

/// The values in the order of their first appearance.
pub(super) fn distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    values.into_iter().fold(Vec::new(), |mut found, value| {
        found.extend(Some(value).filter(|value| !found.contains(value)));
        found
    })
}

/// The program, the device and the number format.
pub(in crate::cli) fn describe_setting(record: &Value) -> String {
    let of = |before, key: &str, after| within(before, &record[key], after);
    if record["form"].is_string() {
        return joined([of("", "implementation", "") + &of(" ", "library_version", ""), of("", "precision", "")], ", ");
    }
    let program =
        [of("gcnn ", "version", ""), of("(", "commit", ")"), of("on ", "device", ""), of("(", "device_name", ")")];
    let details = [
        joined(program, " "),
        of("", "precision", ""),
        of("", "kernels", " kernels"),
        of("threads: ", "threads", ""),
        of("driver: ", "driver", ""),
        of("tuning: ", "tuning", ""),
    ];
    joined(details, ", ")
}

/// A kernel's sizes or a model's batch, each with all the values that it has in some records.
pub(super) fn describe_sizes(records: &[&Value]) -> String {
    let values = |key: &str| joined(distinct(records.iter().map(|record| plain(&record[key]))), " / ");
    if records.iter().all(|record| record["bench"] != "kernel") {
        return format!("{} × {}", values("batch"), values("length"));
    }
    let sizes = SIZE_NAMES.map(|name| (name, values(name))).into_iter().filter(|(_, values)| !values.is_empty());
    joined(sizes.map(|(name, values)| format!("{name} {values}")).chain(["gate", "cluster"].map(values)), ", ")
}

/// Who ran it, such as `gcnn avx2 int16` or `pytorch eager-matmul-f32`.
pub(super) fn describe_contender(record: &Value) -> String {
    let is_forced = record["variant"] != "auto";
    let keys: &[&str] = match record["implementation"] == OURS {
        true if is_forced => &["implementation", "variant", "precision"],
        true => &["implementation", "precision"],
        // The names of its forms start with its own.
        false if record["implementation"] == "onnx" => &["form"],
        false => &["implementation", "form"],
    };
    joined(keys.iter().map(|key| plain(&record[key])), " ")
}
