//! The output folder's files, and the check that all its runs have the same data and settings.

use std::fmt::Display;
use std::fs;
use std::io::Write;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Result;
use crate::variant::Settings;

pub const RUNS: &str = "runs";
const MANIFEST: &str = "studies.json";
/// Of every JSON file that this program writes.
const VERSION: u32 = 1;

#[derive(Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

/// Makes `out` the folder of these data and settings, unless it holds runs of others.
pub fn claim(out: &Path, data: &Path, settings: &Settings) -> Result<()> {
    let path = out.join(MANIFEST);
    // The fingerprints cover each split's text and the vocabulary.
    let splits = read_value(&data.join("dataset.json"))?["splits"].take();
    // By way of text, where an f32 keeps its short form.
    let settings: Value = serde_json::from_str(&serde_json::to_string(settings)?)?;
    let refuse = |problem: &str| Err(about(out)(format!("{problem}; choose another --out")).into());
    if !path.exists() && out.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return refuse(&format!("is not empty, and has no {MANIFEST}"));
    }
    if !out.join(RUNS).exists() {
        fs::create_dir_all(out).map_err(about(out))?;
        return write_json(&path, json!({ "data": splits, "settings": settings }));
    }
    let saved: Value = read_json(&path)?;
    if saved["data"] != splits {
        return refuse("holds runs on other data");
    }
    match settings.as_object().into_iter().flatten().find(|&(name, value)| saved["settings"][name] != *value) {
        Some((name, value)) => {
            refuse(&format!("holds runs with --{} {}, not {value}", name.replace('_', "-"), saved["settings"][name]))
        }
        None => Ok(()),
    }
}

fn read_value(path: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path).map_err(about(path))?).map_err(about(path))?)
}

/// Reads a file that this program has written.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let value = read_value(path)?;
    if value["version"] != VERSION {
        return Err(about(path)(format!("has version {}, and this program reads {VERSION}", value["version"])).into());
    }
    Ok(serde_json::from_value(value).map_err(about(path))?)
}

pub fn write_json(path: &Path, content: impl Serialize) -> Result<()> {
    write(path, &(serde_json::to_string_pretty(&Versioned { version: VERSION, content })? + "\n"))
}

/// A process that is killed meanwhile leaves the old file or the new one.
pub fn write(path: &Path, text: &str) -> Result<()> {
    let staged = path.with_extension("partial");
    let mut file = fs::File::create(&staged).map_err(about(&staged))?;
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).map_err(about(&staged))?;
    Ok(fs::rename(&staged, path).map_err(about(path))?)
}

/// For `map_err`: puts `path` before a message.
pub fn about<E: Display>(path: &Path) -> impl Fn(E) -> String {
    move |problem| format!("{}: {problem}", path.display())
}
