//! Reading text, tokenizers, vocabularies and spelling. Nothing here knows of tensors.
//!
//! On its way in, a file passes through [`source`] (compression and encodings), [`lines`] and [`reader`] (JSON Lines
//! and ids), and comes out as [`Piece`]s, which a [`Vocabulary`] turns into ids.

mod id_files;
mod lines;
mod look_ahead;
mod piece;
mod reader;
mod record;
mod size;
mod source;
mod spelling;
mod subwords;
mod tokenizer;
mod vocabulary;
mod word_table;

pub(crate) use id_files::is_fairseq_data;
pub(crate) use lines::{LineReader, STDIN};
pub(crate) use look_ahead::LookAhead;
pub(crate) use piece::{Piece, has_words};
pub use reader::TextFormat;
pub(crate) use reader::{Entry, TextReader};
pub(crate) use record::Record;
pub(crate) use size::TextSize;
pub(crate) use source::without_compression_suffix;
pub(crate) use subwords::Subwords;
pub(crate) use subwords::learn::{SAMPLE_BYTES, learn_bpe};
pub(crate) use tokenizer::{LINE_END, MARKERS, composed};
pub use tokenizer::{Tokenizer, Unit};
pub use vocabulary::Vocabulary;
pub(crate) use word_table::WordTable;
