//! The JSON files whose `version` says how the rest is to be understood.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};

const CHECKSUM: &str = "checksum";

/// Parses the file at `path`, which must have a version from 1 to `version`. `T` must fit all of them.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path, version: u32) -> Result<T> {
    parse_json(path, &std::fs::read(path).map_err(Error::io(path))?, version)
}

/// As [`read_json`], for `json` that is a part of the file.
pub(crate) fn parse_json<T: DeserializeOwned>(path: &Path, json: &[u8], version: u32) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let damaged = |cause| Error::file(path, format!("is damaged: {cause}"));
    check_version(path, serde_json::from_slice::<Versioned>(json).map_err(damaged)?.version, version)?;
    serde_json::from_slice(json).map_err(damaged)
}

/// Writes an object, with a checksum of it under one more key.
pub(crate) fn write_json(path: &Path, object: &impl Serialize) -> Result<()> {
    // Going through text keeps an f32 as short as it is.
    let text = serde_json::to_string(object).map_err(|cause| Error::io(path)(cause.into()))?;
    let mut object: Value = serde_json::from_str(&text).map_err(|cause| Error::io(path)(cause.into()))?;
    object[CHECKSUM] = checksum(&object);
    crate::atomic::replace(path, |out| writeln!(out, "{object:#}"))
}

/// Returns what [`write_json`] was given, as JSON. Only versions before `first_checked` may lack a checksum.
pub(crate) fn read_checked(path: &Path, first_checked: u32) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).map_err(Error::io(path))?;
    let mut object: Value =
        serde_json::from_slice(&bytes).map_err(|cause| Error::file(path, format!("is damaged: {cause}")))?;
    let is_whole = match object.as_object_mut().and_then(|fields| fields.shift_remove(CHECKSUM)) {
        Some(stored) => stored == checksum(&object),
        None => object["version"].as_u64().is_none_or(|version| version < first_checked.into()),
    };
    if is_whole {
        Ok(object.to_string().into_bytes())
    } else {
        Err(Error::file(path, "is damaged or was edited: its checksum does not match"))
    }
}

/// It leaves out the version, so that an unknown one is refused as that.
fn checksum(object: &Value) -> Value {
    let fields = object.as_object().into_iter().flatten().filter(|(key, _)| *key != "version");
    format!("{:016x}", xxh3_64(json!(fields.collect::<Vec<_>>()).to_string().as_bytes())).into()
}

pub(crate) fn check_version(path: &Path, found: u32, known: u32) -> Result<()> {
    if !(1..=known).contains(&found) {
        let known = if known == 1 { "version 1".to_owned() } else { format!("versions 1 to {known}") };
        return Err(Error::file(path, format!("has format version {found}, and this gcnn reads {known}")));
    }
    Ok(())
}

/// Serialises a path even if it is not Unicode, which must not keep a run from being saved.
pub(crate) fn lossy_path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    path.to_string_lossy().serialize(serializer)
}

pub(crate) fn lossy_optional_path<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(serializer)
}
