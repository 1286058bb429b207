//! A run's scalars as TensorBoard reads them: TFRecord frames around `tensorflow.Event` protocol buffers.
//!
//! Each start of a run writes a file with the next number, which takes over the steps that stay, and deletes the one
//! before. So the folder has each step once, and a TensorBoard that is watching, which never rereads a file, follows.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use crate::atomic;
use crate::error::{Error, Result};

/// TensorBoard reads the files that have "tfevents" in their names, in the order of the names.
const NAME_PREFIX: &str = "events.out.tfevents.gcnn.";

/// Fields of `Event`, `SessionLog`, `Summary` and `Summary.Value`, each as its key: its number × 8 + its wire type.
mod key {
    pub const WALL_TIME: u8 = 1 << 3 | 1;
    pub const STEP: u8 = 2 << 3;
    pub const FILE_VERSION: u8 = 3 << 3 | 2;
    pub const SUMMARY: u8 = 5 << 3 | 2;
    pub const SESSION_LOG: u8 = 7 << 3 | 2;
    pub const STATUS: u8 = 1 << 3;
    pub const VALUE: u8 = 1 << 3 | 2;
    pub const TAG: u8 = 1 << 3 | 2;
    pub const SIMPLE_VALUE: u8 = 2 << 3 | 5;
}

/// The status that makes a reader forget what earlier files said.
const START: u8 = 1;

pub(super) struct EventFile {
    file: File,
    path: PathBuf,
}

fn numbered_files(folder: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let entries = folder.read_dir().map_err(Error::io(folder))?.flatten();
    let numbered = entries.filter_map(|entry| {
        let number: u32 = entry.file_name().to_str()?.strip_prefix(NAME_PREFIX)?.parse().ok()?;
        Some((u64::from(number), entry.path()))
    });
    Ok(numbered.collect())
}

pub(super) fn remove_files(folder: &Path) -> Result<()> {
    numbered_files(folder)?.iter().try_for_each(|(_, path)| fs::remove_file(path).map_err(Error::io(path)))
}

impl EventFile {
    /// Goes on after `step`. Later events are of steps that will be taken again, so they go.
    pub fn open_after(folder: &Path, step: u64) -> Result<EventFile> {
        let path_of = |number: u64| folder.join(format!("{NAME_PREFIX}{number:06}"));
        let earlier = numbered_files(folder)?;
        let (number, old) = match earlier.iter().max() {
            Some((number, path)) => (*number, fs::read(path).map_err(Error::io(path))?),
            None => (0, Vec::new()),
        };
        let version = record(0, &field(key::FILE_VERSION, b"brain.Event:2"));
        let opening = [version, record(0, &field(key::SESSION_LOG, &[key::STATUS, START]))].concat();
        let kept = records(&old).take_while(|&(at, _)| at <= step).filter(|&(at, _)| at > 0);

        let path = path_of(number + 1);
        atomic::replace(&path, |out| {
            [&opening[..]].into_iter().chain(kept.map(|(_, bytes)| bytes)).try_for_each(|bytes| out.write_all(bytes))
        })?;
        earlier.iter().try_for_each(|(_, path)| fs::remove_file(path).map_err(Error::io(path)))?;
        Ok(EventFile { file: File::options().append(true).open(&path).map_err(Error::io(&path))?, path })
    }

    /// Appends named values. Steps start at 1 and never fall.
    pub fn log(&mut self, step: u64, scalars: &[(&str, f64)]) -> Result<()> {
        let values = scalars.iter().flat_map(|&(tag, value)| {
            let value = [&field(key::TAG, tag.as_bytes())[..], &[key::SIMPLE_VALUE], &(value as f32).to_le_bytes()];
            field(key::VALUE, &value.concat())
        });
        let summary = field(key::SUMMARY, &values.collect::<Vec<u8>>());
        self.file.write_all(&record(step, &summary)).map_err(Error::io(&self.path))
    }

    pub fn sync(&self) -> Result<()> {
        crate::atomic::sync(&self.file, &self.path)
    }
}

/// A framed event: the time now, `step`, and one more field.
fn record(step: u64, content: &[u8]) -> Vec<u8> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    frame(&[&[key::WALL_TIME][..], &now.to_le_bytes(), &[key::STEP], &varint(step), content].concat())
}

fn frame(event: &[u8]) -> Vec<u8> {
    let masked_crc = |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (event.len() as u64).to_le_bytes();
    [&length[..], &masked_crc(&length), event, &masked_crc(event)].concat()
}

/// The step and the bytes of each [`record`] in `file`, up to the first that is torn or damaged.
fn records(mut file: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    std::iter::from_fn(move || {
        let length = usize::try_from(u64::from_le_bytes(*file.first_chunk()?)).ok()?;
        let event = file.get(12..)?.get(..length)?;
        let whole = file.split_off(..length + 16).filter(|&whole| whole == frame(event))?;
        let digits = event.get(1 + size_of::<f64>()..)?.strip_prefix(&[key::STEP])?;
        let digits = &digits[..=digits.iter().position(|&byte| byte < 0x80)?];
        Some((digits.iter().rfold(0, |high, &byte| high << 7 | u64::from(byte & 0x7f)), whole))
    })
}

/// A string or a nested message.
fn field(key: u8, content: &[u8]) -> Vec<u8> {
    [&[key][..], &varint(content.len() as u64), content].concat()
}

/// Seven bits a byte, the lowest first. The top bit says that more follow.
fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opening_keeps_the_whole_events_up_to_the_step_in_one_file() {
        let folder = tempfile::tempdir().unwrap();
        let mut first = EventFile::open_after(folder.path(), 0).unwrap();
        [1, 127, 128, 128, 1 << 40].into_iter().for_each(|step| first.log(step, &[("loss", 0.5)]).unwrap());
        let whole = fs::read(&first.path).unwrap();
        drop(first);
        let mut altered = whole.clone();
        altered[whole.len() - 5] ^= 1;
        for (bytes, step, expected) in [
            (&whole[..], u64::MAX, &[1, 127, 128, 128, 1 << 40][..]),
            (&whole, 128, &[1, 127, 128, 128]),
            (&whole, 127, &[1, 127]),
            (&whole, 0, &[]),
            (&whole[..whole.len() - 1], u64::MAX, &[1, 127, 128, 128]),
            (&altered, u64::MAX, &[1, 127, 128, 128]),
            (&[0xff; 40], u64::MAX, &[]),
        ] {
            let older = EventFile::open_after(folder.path(), 0).unwrap().path;
            fs::write(&older, bytes).unwrap();
            let newer = EventFile::open_after(folder.path(), step).unwrap();
            let steps: Vec<u64> = records(&fs::read(&newer.path).unwrap()).map(|(step, _)| step).collect();
            assert_eq!(steps, [&[0, 0], expected].concat());
            assert!(newer.path > older && folder.path().read_dir().unwrap().count() == 1);
        }
    }
}
