//! The JSON files whose `version` says how the rest is to be understood.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};

use crate::error::{Error, Result};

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

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    crate::atomic::replace(path, |out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        writeln!(out)
    })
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
