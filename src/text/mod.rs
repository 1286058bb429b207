//! Reading text, tokenizers, vocabularies and spelling. Nothing here knows of tensors.
//!
//! On its way in, a file passes through [`source`] (compression and encodings), [`lines`] and [`reader`] (records),
//! and comes out as [`Piece`]s, which a [`Vocabulary`] turns into ids. A file of ids has a way of its own, in [`ids`].

mod ids;
mod lines;
mod look_ahead;
mod piece;
mod reader;
mod record;
mod script;
mod size;
mod source;
mod spelling;
mod subwords;
mod tables;
mod tokenizer;
mod vocabulary;
mod word_table;

pub(crate) use ids::{Alphabet, IdReader, NANOGPT_ALPHABET, holds_ids};
pub(crate) use lines::{LineReader, STDIN};
pub(crate) use look_ahead::LookAhead;
pub(crate) use piece::{Piece, has_words};
pub(crate) use reader::{Entry, Skipped, TextReader};
pub use reader::{TextFormat, read_texts};
pub(crate) use record::{Fields, Record};
pub(crate) use script::{is_unspaced, spoken_words};
pub(crate) use size::TextSize;
pub(crate) use source::without_compression_suffix;
pub(crate) use subwords::Subwords;
pub(crate) use subwords::learn::{SAMPLE_BYTES, learn_bpe};
pub(crate) use tokenizer::{LINE_END, MARKERS, composed, is_punctuation};
pub use tokenizer::{Tokenizer, Unit};
pub use vocabulary::Vocabulary;
pub(crate) use vocabulary::{Case, Encoded, spelling_of_markers};
pub(crate) use word_table::WordTable;
