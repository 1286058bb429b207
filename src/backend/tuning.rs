//! A tuning table: the kernels that were fastest on one card, as `gcnn tune` found them. `docs/tuning.md` describes
//! the file.
//!
//! A table holds choices and no times. Plans are a function of it and of shapes, so the same table gives the same bits.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::atomic;
use crate::error::{Error, Result};
use crate::tape::Network;

const FORMAT: &str = "gcnn tuning table";
const VERSION: u64 = 1;
/// A model's table for one size of batch takes about 10 KB.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// An entry serves batches that are up to this many times larger or smaller than the one that it was timed on.
const REACH: f64 = 1.5;

/// What a batch is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// Forward with dropout, backward and the update
    Train,
    /// The forward pass alone
    Score,
}

/// A model of GPU, with the family of kernels that runs on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// The name that the driver gives it.
    pub name: String,
    /// The compute capability, as in `sm_90`.
    pub architecture: String,
    /// Its number of streaming multiprocessors.
    pub sm_count: usize,
    /// `hopper` or `portable`.
    pub kernels: String,
    /// All of its memory.
    pub memory_bytes: usize,
}

/// A build of gcnn, such as the one that made a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Build {
    /// The crate's version.
    pub version: String,
    /// The commit, if it was built in a checkout.
    pub commit: Option<String>,
    /// A hash of the kernels' sources and of the compiler's version.
    pub kernels: String,
}

/// What sets one launch's work apart from another's. Layers of the same size share a key.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LaunchKey {
    /// What its batch is run for.
    pub task: Task,
    /// The kernel's name without its variant.
    pub kernel: String,
    /// The weights' true output channels.
    pub outputs: usize,
    /// The weights' input channels.
    pub inputs: usize,
    /// The weights' taps.
    pub taps: usize,
    /// The rows that the launch has room for.
    pub rows: usize,
}

/// One way to run a launch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    /// The tile, or the form of a narrow tail.
    pub variant: String,
    /// How many blocks share each reduction.
    pub splits: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LaunchEntry {
    #[serde(flatten)]
    pub key: LaunchKey,
    #[serde(flatten)]
    pub choice: Choice,
}

/// The choices that concern a whole plan. `None` leaves one to the backend's formula.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PlanEntry {
    pub task: Task,
    pub tokens: usize,
    pub fuse_blocks: Option<bool>,
    pub branches: Option<bool>,
}

/// The kernels that were fastest on one card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    /// The card that they were timed on.
    pub card: Card,
    /// The program that timed them.
    pub build: Build,
    pub(crate) plans: Vec<PlanEntry>,
    pub(crate) launches: Vec<LaunchEntry>,
}

/// What a user should know of the table that an engine follows.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TuningInfo {
    /// The table's hash.
    pub hash: String,
    /// Whether it has an entry for any of the network's weights.
    pub knows_model: bool,
    /// Whether it was timed on this build's kernels.
    pub is_current: bool,
}

impl TuningInfo {
    pub(crate) fn new(table: &Tuning, network: &Network) -> TuningInfo {
        let is_in_model = |key: &LaunchKey| {
            let sizes = (key.outputs, key.inputs, key.taps);
            network.weights.iter().any(|weights| (weights.outputs(), weights.inputs, weights.taps) == sizes)
        };
        TuningInfo {
            hash: table.hash(),
            knows_model: table.launches.iter().any(|entry| is_in_model(&entry.key)),
            is_current: table.build.kernels == Build::current().kernels,
        }
    }
}

impl Card {
    /// Memory is left out, since drivers keep different amounts for themselves.
    pub(crate) fn is_like(&self, other: &Card) -> bool {
        *self == Card { memory_bytes: self.memory_bytes, ..other.clone() }
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // These may come from a file, and are shown on terminals.
        let [name, kernels] = [&self.name, &self.kernels].map(|text| text.escape_debug());
        write!(f, "{name} ({} SMs, {kernels} kernels)", self.sm_count)
    }
}

impl Build {
    /// The architectures of the CUDA kernels in this build, such as `sm_80, sm_90a`. It is empty if there are none.
    pub const ARCHITECTURES: &str = super::cuda::ARCHITECTURES;

    /// Describes this build.
    pub fn current() -> Build {
        Build {
            version: env!("CARGO_PKG_VERSION").into(),
            commit: Some(env!("GCNN_COMMIT")).filter(|commit| !commit.is_empty()).map(str::to_owned),
            kernels: env!("GCNN_KERNELS_HASH").into(),
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.splits {
            1 => f.write_str(&self.variant),
            splits => write!(f, "{} split {splits} ways", self.variant),
        }
    }
}

impl Tuning {
    /// A table that leaves everything to the formula.
    pub fn new(card: Card) -> Tuning {
        Tuning { card, build: Build::current(), plans: Vec::new(), launches: Vec::new() }
    }

    /// Reads a table, and refuses one that is damaged.
    pub fn open(path: &Path) -> Result<Tuning> {
        let json = read_at_most(path, MAX_FILE_BYTES + 1)?;
        if json.len() as u64 > MAX_FILE_BYTES {
            return Err(Error::file(path, format!("is not a tuning table: it is over {} MiB", MAX_FILE_BYTES >> 20)));
        }
        Tuning::parse(&json).map_err(|problem| Error::file(path, problem))
    }

    /// The error completes a sentence whose subject is the file.
    pub(crate) fn parse(json: &[u8]) -> Result<Tuning, String> {
        let file: Value =
            serde_json::from_slice(json).map_err(|cause| format!("is damaged, or is not a tuning table: {cause}"))?;
        if file["format"] != FORMAT {
            return Err("is damaged, or is not a tuning table: it does not name that format".into());
        }
        if let Some(version) = file["version"].as_u64().filter(|&version| version != VERSION) {
            return Err(format!("is a tuning table of version {version}, and this gcnn reads version {VERSION}"));
        }
        let table = Tuning::deserialize(&file).map_err(|cause| format!("is a damaged tuning table: {cause}"))?;
        if table.to_json() != file {
            return Err("is a damaged tuning table: its content does not match its hash".into());
        }
        Ok(table)
    }

    /// Refuses, before the long work, a path that cannot be written or whose file is something other than a table.
    pub fn check_destination(path: &Path) -> Result<()> {
        const HEAD_BYTES: u64 = 256;
        if path.exists() {
            let head = read_at_most(path, HEAD_BYTES)?;
            if !head.is_empty() && !String::from_utf8_lossy(&head).contains(FORMAT) {
                return Err(Error::file(path, "exists and is not a tuning table, so it is not replaced"));
            }
        }
        atomic::Staged::new(path).map(drop)
    }

    /// Replaces `path` with the table.
    pub fn save(&self, path: &Path) -> Result<()> {
        atomic::replace(path, |out| {
            serde_json::to_writer_pretty(&mut *out, &self.to_json())?;
            writeln!(out)
        })
    }

    pub(crate) fn to_json(&self) -> Value {
        let Tuning { card, build, plans, launches } = self;
        json!({
            "format": FORMAT, "version": VERSION, "hash": self.hash(),
            "card": card, "build": build, "plans": plans, "launches": launches,
        })
    }

    /// Stands for the content, however the file is indented or encoded.
    pub fn hash(&self) -> String {
        format!("{:016x}", xxh3_64(json!(self).to_string().as_bytes()))
    }

    /// The choice for the nearest number of rows.
    pub(crate) fn choice(&self, key: &LaunchKey) -> Option<&Choice> {
        let same_work = |entry: &&LaunchEntry| {
            let other = &entry.key;
            (other.task, other.outputs, other.inputs, other.taps) == (key.task, key.outputs, key.inputs, key.taps)
                && other.kernel == key.kernel
        };
        let entries = self.launches.iter().filter(same_work);
        nearest(entries.map(|entry| (entry.key.rows, &entry.choice)), key.rows)
    }

    /// The entry for the nearest number of tokens.
    pub(crate) fn plan(&self, task: Task, tokens: usize) -> Option<&PlanEntry> {
        let entries = self.plans.iter().filter(|entry| entry.task == task);
        nearest(entries.map(|entry| (entry.tokens, entry)), tokens)
    }
}

fn read_at_most(path: &Path, bytes: u64) -> Result<Vec<u8>> {
    let file = File::open(path).map_err(Error::io(path))?;
    let mut text = Vec::new();
    DecodeReaderBytes::new(file).take(bytes).read_to_end(&mut text).map_err(Error::io(path))?;
    Ok(text)
}

/// The entry whose size is nearest to `wanted`, if any is within [`REACH`].
fn nearest<T>(entries: impl Iterator<Item = (usize, T)>, wanted: usize) -> Option<T> {
    let ratios = entries.map(|(size, entry)| (size.max(wanted) as f64 / size.min(wanted) as f64, entry));
    let within_reach = ratios.filter(|&(ratio, _)| ratio <= REACH);
    within_reach.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, entry)| entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(rows: usize) -> LaunchKey {
        LaunchKey { task: Task::Train, kernel: "conv_dgrad".into(), outputs: 1700, inputs: 850, taps: 4, rows }
    }

    fn table() -> Tuning {
        let entry =
            |rows, splits| LaunchEntry { key: key(rows), choice: Choice { variant: "sm90_128x224".into(), splits } };
        Tuning {
            plans: vec![PlanEntry { task: Task::Score, tokens: 600, fuse_blocks: Some(true), branches: None }],
            launches: vec![entry(1000, 1), entry(2000, 2)],
            ..Tuning::new(crate::backend::cuda::h100())
        }
    }

    #[test]
    fn an_entry_serves_the_same_work_at_nearby_sizes() {
        let table = table();
        let splits = |key: LaunchKey| table.choice(&key).map(|choice| choice.splits);
        let by_rows = [666, 667, 1414, 1415, 3000, 3001].map(|rows| splits(key(rows)));
        assert_eq!(by_rows, [None, Some(1), Some(1), Some(2), Some(2), None]);
        assert_eq!(splits(LaunchKey { task: Task::Score, ..key(1000) }), None);
        assert_eq!(splits(LaunchKey { kernel: "conv_wgrad".into(), ..key(1000) }), None);
        assert_eq!(splits(LaunchKey { taps: 3, ..key(1000) }), None);
        assert!(table.plan(Task::Score, 500).is_some() && table.plan(Task::Train, 600).is_none());
    }

    #[test]
    fn a_table_survives_an_editor_that_changes_only_its_encoding() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("table.json");
        table().save(&path).unwrap();
        let text = format!("\u{feff}{}", std::fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
        for bytes in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
            std::fs::write(&path, bytes).unwrap();
            assert_eq!(Tuning::open(&path).unwrap(), table());
        }
    }

    #[test]
    fn any_changed_byte_and_any_truncation_is_refused() {
        let json = table().to_json().to_string().into_bytes();
        assert_eq!(Tuning::parse(&json), Ok(table()));
        for index in 0..json.len() {
            let mut changed = json.clone();
            changed[index] ^= 1;
            for damaged in [&changed[..], &json[..index]] {
                let problem = Tuning::parse(damaged).expect_err(&String::from_utf8_lossy(damaged));
                assert!(problem.contains("tuning table"), "{problem}");
            }
        }
    }

    #[test]
    fn a_later_version_is_named() {
        let mut later = table().to_json();
        later["version"] = 2.into();
        assert!(Tuning::parse(later.to_string().as_bytes()).unwrap_err().contains("of version 2"));
    }
}
