//! safetensors files of f32, written one tensor at a time, read in place, and guarded by a checksum in their metadata.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use bytemuck::pod_collect_to_vec;
use half::{bf16, f16};
use memmap2::{Mmap, MmapMut};
use safetensors::tensor::{Dtype, Metadata, SafeTensors, TensorInfo};
use serde_json::{Map, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::atomic::Staged;
use crate::backend::StoredWeights;
use crate::error::{Error, Result};
use crate::tensor::Array;

/// The strings that a file holds beside its tensors.
pub(crate) type Notes = BTreeMap<String, String>;

/// Tensors' names and shapes, as [`Network::parameters`](crate::Network::parameters) gives them.
pub(crate) type Shapes = [(String, Vec<usize>)];

/// What the names of gcnn's notes start with.
const NOTE_PREFIX: &str = "gcnn_";
/// The note that holds the checksum. Its name is its version.
const CHECKSUM: &str = "gcnn_checksum_1";

/// Threads hash blocks of this size, so that checking a file takes about as long as touching its pages.
const BLOCK_BYTES: usize = 1 << 20;

/// A file whose checksum matches, or that another program wrote.
pub(crate) struct TensorFile {
    path: PathBuf,
    map: Mmap,
    data_start: usize,
    header: Metadata,
    pub notes: Notes,
    /// A file that another program wrote has none.
    pub checksum: Option<String>,
}

impl TensorFile {
    /// Replaces `path` atomically. `read` is asked for each of `tensors` in turn, so only one is in memory at a time.
    pub fn write(
        path: &Path,
        tensors: &Shapes,
        notes: &Notes,
        mut read: impl FnMut(&str) -> Result<Array>,
    ) -> Result<()> {
        let staged = Staged::new(path)?;
        // The checksum is known only at the end, so the header is first written with zeros in its place.
        let draft = header(tensors, notes, &"0".repeat(16));
        staged.write(|out| out.write_all(&draft))?;
        let mut hashes = BTreeMap::new();
        for (name, shape) in tensors {
            let array = read(name)?;
            assert_eq!(&array.shape, shape, "the shape of {name}");
            let bytes = bytemuck::cast_slice(&array.values);
            hashes.insert(name.clone(), hash(bytes));
            staged.write(|out| out.write_all(bytes))?;
        }
        staged.file().rewind().map_err(Error::io(path))?;
        let finished = header(tensors, notes, &checksum(&hashes, notes));
        staged.write(|out| out.write_all(&finished))?;
        staged.commit()
    }

    /// Maps a file that is needed only for a moment.
    pub fn open(path: &Path) -> Result<TensorFile> {
        // SAFETY: gcnn replaces such a file and never writes into one, and nobody else may while it is mapped.
        TensorFile::check(path, |file| unsafe { Mmap::map(&file) })
    }

    /// Copies a file into memory, so that nothing that happens to it later matters.
    pub fn read(path: &Path) -> Result<TensorFile> {
        TensorFile::check(path, |mut file| {
            let mut copy = MmapMut::map_anon(file.metadata()?.len() as usize)?;
            // With small pages, their faults would take longer than the copying.
            #[cfg(target_os = "linux")]
            let _ = copy.advise(memmap2::Advice::HugePage);
            file.read_exact(&mut copy)?;
            copy.make_read_only()
        })
    }

    fn check(path: &Path, bytes: impl FnOnce(File) -> io::Result<Mmap>) -> Result<TensorFile> {
        let map = File::open(path).and_then(bytes).map_err(Error::io(path))?;
        let (length, header) = SafeTensors::read_metadata(&map)
            .map_err(|cause| Error::file(path, format!("is truncated or damaged: {cause}")))?;
        let mut notes: Notes = header.metadata().clone().into_iter().flatten().collect();
        let stored = notes.remove(CHECKSUM);
        let data_start = size_of::<u64>() + length;
        let file = TensorFile { path: path.to_owned(), map, data_start, header, notes, checksum: stored.clone() };
        // Other programs write no checksum, and none of our notes.
        if stored.is_none() && file.notes.keys().any(|key| key.starts_with(NOTE_PREFIX)) {
            return Err(Error::file(path, format!("is damaged or was edited: it has lost its {CHECKSUM}")));
        }
        if let Some(stored) = stored {
            let tensors = file.header.tensors().into_iter();
            let hashes = tensors.map(|(name, info)| (name, hash(file.bytes(info.data_offsets)))).collect();
            if checksum(&hashes, &file.notes) != stored {
                return Err(Error::file(path, "is damaged or was edited: its checksum does not match"));
            }
        }
        Ok(file)
    }

    /// The checksum or, of another program's file, one of all its bytes.
    pub fn identity(&self) -> String {
        self.checksum.clone().unwrap_or_else(|| format!("{:016x}", hash(&self.map)))
    }

    /// Refuses a file that does not hold exactly these tensors.
    pub fn check_shapes(&self, tensors: &Shapes) -> Result<()> {
        let found = self.header.tensors().into_iter().map(|(name, info)| (name, info.shape.clone())).collect();
        compare_shapes(found, tensors).map_err(|problem| Error::file(&self.path, problem))
    }

    /// A tensor's values, which are copied only if the file does not align them, or another program wrote 16 bits.
    pub fn values(&self, name: &str) -> Result<Cow<'_, [f32]>> {
        let info = self.header.info(name).ok_or_else(|| Error::file(&self.path, format!("has no tensor {name}")))?;
        let bytes = self.bytes(info.data_offsets);
        let halves = bytes.as_chunks().0.iter().copied();
        Ok(match info.dtype {
            Dtype::F32 => {
                bytemuck::try_cast_slice(bytes).map_or_else(|_| pod_collect_to_vec(bytes).into(), Cow::Borrowed)
            }
            Dtype::F16 => halves.map(|half| f16::from_le_bytes(half).to_f32()).collect(),
            Dtype::BF16 => halves.map(|half| bf16::from_le_bytes(half).to_f32()).collect(),
            other => return Err(Error::file(&self.path, format!("holds {name} as {other}, not as F32, F16 or BF16"))),
        })
    }

    /// Whether every tensor can be read in place.
    pub fn is_aligned(&self) -> bool {
        let is_in_place = |info: &TensorInfo| {
            info.dtype == Dtype::F32 && bytemuck::try_cast_slice::<u8, f32>(self.bytes(info.data_offsets)).is_ok()
        };
        self.header.tensors().into_values().all(is_in_place)
    }

    fn bytes(&self, (start, end): (usize, usize)) -> &[u8] {
        &self.map[self.data_start..][start..end]
    }
}

/// This is only for a file that [is aligned](TensorFile::is_aligned), and whose shapes were checked.
impl StoredWeights for TensorFile {
    fn tensor(&self, name: &str) -> &[f32] {
        let info = self.header.info(name).expect("the file has each of the network's parameters");
        bytemuck::cast_slice(self.bytes(info.data_offsets))
    }
}

/// Names the first difference between the tensors `found` in a file and those that a model needs.
pub(super) fn compare_shapes(mut found: BTreeMap<String, Vec<usize>>, needed: &Shapes) -> Result<(), String> {
    for (name, shape) in needed {
        let found = found.remove(name).ok_or_else(|| format!("has no tensor {name}"))?;
        if found != *shape {
            return Err(format!("holds {name} with the shape {found:?}, but the model needs {shape:?}"));
        }
    }
    match found.keys().next() {
        Some(name) => Err(format!("holds the tensor {name:?}, which the model does not have")),
        None => Ok(()),
    }
}

/// The start of a file: the header's length, then the header, padded so that the data is aligned.
fn header(tensors: &Shapes, notes: &Notes, checksum: &str) -> Vec<u8> {
    let mut notes = json!(notes);
    notes[CHECKSUM] = checksum.into();
    let mut entries = Map::from_iter([("__metadata__".to_owned(), notes)]);
    let mut start = 0;
    for (name, shape) in tensors {
        let end = start + shape.iter().product::<usize>() * size_of::<f32>();
        entries.insert(name.clone(), json!({"dtype": "F32", "shape": shape, "data_offsets": [start, end]}));
        start = end;
    }
    let mut json = json!(entries).to_string().into_bytes();
    json.resize(json.len().next_multiple_of(8), b' ');
    let length = (json.len() as u64).to_le_bytes();
    [&length[..], &json].concat()
}

fn hash(bytes: &[u8]) -> u64 {
    let blocks: Vec<u64> = crate::threads::map(bytes.chunks(BLOCK_BYTES), xxh3_64);
    xxh3_64(bytemuck::cast_slice(&blocks))
}

fn checksum(hashes: &BTreeMap<String, u64>, notes: &Notes) -> String {
    format!("{:016x}", xxh3_64(json!([hashes, notes]).to_string().as_bytes()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn every_truncation_and_every_changed_bit_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let shapes = [("b".to_owned(), vec![2, 3]), ("a".to_owned(), vec![2, 3])];
        let values = |name: &str| (0..6).map(|index| (index + name.as_bytes()[0]).into()).collect::<Vec<f32>>();
        let notes = Notes::from([("gcnn_step".into(), "7".into())]);
        TensorFile::write(&path, &shapes, &notes, |name| Array::new(&[2, 3], values(name))).unwrap();
        let whole = fs::read(&path).unwrap();
        let by_the_library = SafeTensors::deserialize(&whole).unwrap();
        assert_eq!(by_the_library.tensor("a").unwrap().data(), bytemuck::cast_slice::<f32, u8>(&values("a")));

        let read = |bytes: &[u8]| {
            fs::write(&path, bytes).unwrap();
            let file = TensorFile::open(&path)?;
            file.check_shapes(&shapes)?;
            Ok::<_, Error>((
                file.values("a")?.to_vec(),
                file.values("b")?.to_vec(),
                file.notes.get("gcnn_step").cloned(),
            ))
        };
        let expected = (values("a"), values("b"), Some("7".to_owned()));
        assert_eq!(read(&whole).unwrap(), expected);
        for at in 0..whole.len() {
            assert!(read(&whole[..at]).is_err(), "cut at {at}");
            let mut changed = whole.clone();
            changed[at] ^= 1 << (at % 8);
            assert!(read(&changed).is_err(), "changed at {at}");
        }
    }
}
