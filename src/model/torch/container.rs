//! The two layouts of `torch.save`: where the pickle is, and where each storage's bytes are.
//!
//! - Zip, since PyTorch 1.6: `<root>/data.pkl` and `<root>/data/<key>`, all uncompressed.
//! - Legacy: five pickles (magic number, version, system, the object, the storages' keys), then for each key a 64-bit
//!   count of elements and the elements.

use std::collections::HashMap;
use std::io::Cursor;
use std::ops::Range;

use zip::{CompressionMethod, ZipArchive};

use super::value::Value;
use crate::pickle::{self, Id, Node, Problem};

/// Each storage's bytes in the file, by key.
pub(super) type Storages = HashMap<String, Range<usize>>;

const LEGACY_MAGIC: i128 = 0x1950_a86a_20f9_469c_fc6c;

/// Keys are decimal indices or addresses. A bound keeps hashing one for every tensor cheap.
const MAX_KEY_BYTES: usize = 64;

/// A pickle's reference to a storage.
pub(super) struct Storage<'a> {
    /// The kind of storage, such as `FloatStorage`.
    pub class: &'a str,
    pub key: &'a str,
    /// Where it starts, in elements. Before PyTorch 0.4.1 a storage could be a view of another.
    pub offset: usize,
}

impl<'a> Storage<'a> {
    /// Reads the persistent id `("storage", class, key, device, count[, None | (key, offset, count)])`.
    pub fn new(value: Value<'a>) -> Option<Storage<'a>> {
        let Node::Persistent(id) = value.node() else { return None };
        let field = |index| value.at(*id).element(index);
        if field(0)?.as_str()? != "storage" {
            return None;
        }
        let class = field(1)?.as_global()?.rsplit('.').next()?;
        let key = field(2)?.as_str().filter(|key| key.len() <= MAX_KEY_BYTES)?;
        let offset = match field(5) {
            Some(view) if !view.is_none() => view.element(1)?.as_int()?,
            _ => 0,
        };
        Some(Storage { class, key, offset })
    }
}

/// Adds the file's objects to `nodes`, and returns the one that was saved.
pub(super) fn parse(file: &[u8], nodes: &mut Vec<Node>) -> Result<(Id, Storages), Problem> {
    if file.starts_with(b"PK\x03\x04") { parse_zip(file, nodes) } else { parse_legacy(file, nodes) }
}

fn parse_zip(file: &[u8], nodes: &mut Vec<Node>) -> Result<(Id, Storages), Problem> {
    let damaged = |cause| format!("the checkpoint is damaged or cut short ({cause})");
    let mut archive = ZipArchive::new(Cursor::new(file)).map_err(damaged)?;
    let mut pickle = None;
    let mut storages = Storages::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(damaged)?;
        let name = entry.name().map_err(damaged)?;
        let Some((_root, name)) = name.split_once('/') else { continue };
        let range = || {
            if entry.compression() != CompressionMethod::Stored {
                return Err(format!("{name:?} is compressed, which torch.save never does"));
            }
            let start = entry.data_start().and_then(|start| usize::try_from(start).ok());
            let size = usize::try_from(entry.compressed_size()).ok();
            let range = start.zip(size).and_then(|(start, size)| Some(start..start.checked_add(size)?));
            let range =
                range.filter(|range| range.end <= file.len()).ok_or_else(|| format!("{name:?} is cut short"))?;
            // PyTorch writes 0 when it has been told to save time by computing no checksums.
            if entry.crc32() != 0 && entry.crc32() != crc32fast::hash(&file[range.clone()]) {
                return Err(format!("the checkpoint is damaged: {name:?} does not match its checksum"));
            }
            Ok(range)
        };
        if let Some(key) = name.strip_prefix("data/") {
            storages.insert(key.to_owned(), range()?);
        } else if name == "data.pkl" {
            pickle = Some(range()?);
        } else if name == "byteorder" && &file[range()?] != b"little" {
            return Err("the checkpoint is not little-endian".into());
        }
    }
    let pickle = pickle.ok_or("not a PyTorch checkpoint: the archive has no data.pkl")?;
    let root = pickle::parse(&mut &file[pickle], nodes)?;
    Ok((root, storages))
}

fn parse_legacy(file: &[u8], nodes: &mut Vec<Node>) -> Result<(Id, Storages), Problem> {
    let mut rest = file;
    let magic = pickle::parse(&mut rest, nodes);
    if !magic.is_ok_and(|magic| matches!(nodes[magic], Node::Int(LEGACY_MAGIC))) {
        return Err("not a PyTorch checkpoint".into());
    }
    let mut next = || pickle::parse(&mut rest, nodes);
    let _version = next()?;
    let _system = next()?;
    let root = next()?;
    let keys = next()?;

    let references = (0..nodes.len()).filter_map(|id| Storage::new(Value::new(nodes, id)));
    let classes: HashMap<_, _> = references.map(|storage| (storage.key, storage.class)).collect();
    let mut storages = Storages::new();
    for key in Value::new(nodes, keys).as_list().ok_or("the list of storages is malformed")? {
        let known = key.as_str().and_then(|key| classes.get_key_value(key));
        let (&key, &class) = known.ok_or("the file lists a storage that nothing refers to")?;
        let element_bytes = element_bytes(class).ok_or_else(|| format!("{class:?} is an unknown kind of storage"))?;
        let count = pickle::unsigned(&mut rest, 8)?;
        let start = file.len() - rest.len();
        let bytes = pickle::take(&mut rest, count.saturating_mul(element_bytes))?;
        storages.insert(key.to_owned(), start..start + bytes.len());
    }
    Ok((root, storages))
}

fn element_bytes(class: &str) -> Option<u64> {
    Some(match class.strip_suffix("Storage")? {
        "Bool" | "Byte" | "Char" | "QInt8" | "QUInt8" | "QUInt4x2" | "QUInt2x4" | "Untyped" | "_Untyped" => 1,
        "Half" | "BFloat16" | "Short" => 2,
        "Float" | "Int" | "QInt32" => 4,
        "Double" | "Long" | "ComplexFloat" => 8,
        "ComplexDouble" => 16,
        _ => return None,
    })
}
