//! What the ids of a file stand for, where another file beside it says.

use std::fs;
use std::path::Path;

use super::file::Index;
use crate::atomic::folder_of;
use crate::error::{Error, Result};
use crate::pickle::{self, Node};
use crate::text::subwords::Subwords;
use crate::text::vocabulary::Vocabulary;
use crate::text::vocabulary::lists::dictionary_in;

pub(crate) const NANOGPT_ALPHABET: &str = "meta.pkl";

pub(crate) enum Alphabet {
    /// fairseq's, whose ids are those of this vocabulary.
    Dictionary(Box<Vocabulary>),
    Pieces(Subwords),
}

impl Alphabet {
    /// The alphabet of the file of ids at `path`, if it has its own.
    pub fn beside(path: &Path) -> Result<Option<Alphabet>> {
        let folder = folder_of(path);
        if Index::beside(path)?.is_some_and(|index| index.is_fairseqs()) {
            // The files of a translation are named as `train.en-de.en.bin` is.
            let language = path.file_stem().and_then(|stem| Path::new(stem).extension()?.to_str());
            let missing = || Error::file(path, "was written by fairseq-preprocess, and its dict.txt is not beside it");
            let dictionary = Vocabulary::open(dictionary_in(folder, language).ok_or_else(missing)?, None)?;
            return Ok(Some(Alphabet::Dictionary(Box::new(dictionary))));
        }
        let meta = folder.join(NANOGPT_ALPHABET);
        Ok(if meta.exists() { read_nanogpt_alphabet(&meta)?.map(Alphabet::Pieces) } else { None })
    }
}

/// Reads the table `itos` from ids to characters. A file without one gives `None`.
pub(in crate::text) fn read_nanogpt_alphabet(path: &Path) -> Result<Option<Subwords>> {
    let mut nodes = Vec::new();
    let bytes = fs::read(path).map_err(Error::io(path))?;
    let root = pickle::parse(&mut &bytes[..], &mut nodes).map_err(|problem| Error::file(path, problem))?;
    let pairs = |id: usize| match &nodes[id] {
        Node::Dict(items) => items.as_chunks::<2>().0,
        _ => &[],
    };
    let is_table = |&&[key, _]: &&[usize; 2]| matches!(&nodes[key], Node::Str(name) if &**name == "itos");
    let Some(&[_, table]) = pairs(root).iter().find(is_table) else { return Ok(None) };
    let letter = |(place, &[id, letter]): (i128, &[usize; 2])| match (&nodes[id], &nodes[letter]) {
        (Node::Int(id), Node::Str(letter)) if *id == place => Some(letter.to_string()),
        _ => None,
    };
    let letters: Option<Vec<String>> = (0..).zip(pairs(table)).map(letter).collect();
    let letters =
        letters.ok_or_else(|| Error::file(path, "has an itos that does not list strings in the order of ids"))?;
    Subwords::of_alphabet(&letters).map(Some).map_err(|problem| Error::file(path, problem))
}
