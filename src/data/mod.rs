//! Corpora as token shards and batches, and the vocabularies that encode them. Nothing here knows of tensors.

mod batch;
mod batches;
mod block;
mod corpus;
mod dataset;
mod encode;
mod folder;
mod grammar;
mod held_out;
mod id_corpus;
mod permutation;
mod prepare;
mod progress;
mod shard;
mod text_options;

pub use batch::Batch;
pub(crate) use batch::{NO_TARGET, Segment};
pub use batches::Mode;
pub(crate) use batches::{Batches, Cursor, Order};
pub use dataset::{Dataset, SplitName};
pub(crate) use folder::Folder;
pub use folder::{name_files, text_files};
pub use prepare::PrepareOptions;
pub use progress::{Flow, Progress};
pub(crate) use shard::SourceText;
pub use shard::Split;
pub use text_options::{TextOptions, TokenizerChoice};

pub use crate::text::{TextFormat, Tokenizer, Unit, Vocabulary, read_texts};
