//! Reads the latencies that the PyTorch peer has measured.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::Size;
use super::latency::Case;
use crate::data::LineReader;
use crate::error::{Error, Result};

/// One form of one model, in one case.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct PeerTime {
    /// The preset's name.
    pub model: String,
    /// What was scored.
    pub case: Case,
    /// The size of its batch.
    #[serde(flatten)]
    pub size: Size,
    /// Its mode, such as `eager` or `graph`, then after hyphens whatever else sets it apart.
    pub form: String,
    /// The device, as PyTorch names it.
    pub device: String,
    /// The median time.
    pub median_seconds: f64,
    /// The 99th percentile of the time.
    pub p99_seconds: f64,
}

/// All of the peer's latencies.
#[derive(Debug, Default)]
pub struct Peer(Vec<PeerTime>);

impl Peer {
    /// Passes over the lines of other benchmarks, and of forms that failed.
    pub fn open(path: &Path) -> Result<Peer> {
        let mut reader = LineReader::open(path)?;
        let mut times = Vec::new();
        while let Some(line) = reader.next_line()? {
            match parse(line) {
                Ok(time) => times.extend(time),
                Err(problem) => return Err(reader.error(format_args!("is not a result of the peer: {problem}"))),
            }
        }
        if times.is_empty() {
            return Err(Error::file(path, "holds no latency that the peer has measured"));
        }
        Ok(Peer(times))
    }

    /// Keeps the times from the same kind of device as `device`. Returns whether any are left.
    pub fn keep_like(&mut self, device: &str) -> bool {
        self.0.retain(|time| time.device.split(':').next() == device.split(':').next());
        !self.0.is_empty()
    }

    /// The fastest form, among those of `mode` if that is given.
    pub fn best(&self, model: &str, case: Case, size: Size, mode: Option<&str>) -> Option<&PeerTime> {
        let same = self.0.iter().filter(|time| (time.model.as_str(), time.case, time.size) == (model, case, size));
        let chosen = same.filter(|time| mode.is_none() || time.form.split('-').next() == mode);
        chosen.min_by(|a, b| a.median_seconds.total_cmp(&b.median_seconds))
    }
}

fn parse(line: &str) -> Result<Option<PeerTime>, Box<dyn std::error::Error>> {
    if line.trim().is_empty() {
        return Ok(None);
    }
    let record: Value = serde_json::from_str(line)?;
    if record["bench"] != "latency" || record.get("error").is_some() {
        return Ok(None);
    }
    let time = PeerTime::deserialize(record)?;
    if time.median_seconds > 0.0 { Ok(Some(time)) } else { Err("median_seconds is not above 0".into()) }
}
