//! Writes a model as a folder for Hugging Face's transformers, with the Python code that runs it there.
//!
//! The weights and the vocabulary are in gcnn's own formats, and gcnn's `config.json` is one key of the other. So gcnn
//! opens the folder too, also after transformers has saved it again.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::export::stage_new_files;
use super::folder::{CONFIG, MODEL_TYPE, WEIGHTS};
use super::{Description, Layers, TensorFile};
use crate::atomic::Staged;
use crate::data::{Mode, Vocabulary};
use crate::error::{Error, Result};
use crate::tensor::Array;

const CODE: [(&str, &str); 3] = [
    ("plain.py", include_str!("../../python/gcnn/torch/_plain.py")),
    ("modeling_gcnn.py", include_str!("transformers/modeling_gcnn.py")),
    ("tokenization_gcnn.py", include_str!("transformers/tokenization_gcnn.py")),
];

/// Writes the model in the folder `model` to `out`, for `AutoModelForCausalLM` and `AutoTokenizer` to load with
/// `trust_remote_code`. It replaces no file. Returns the files, among which is a model card.
///
/// ```
/// use gcnn::{Model, Options, data::Vocabulary};
///
/// # let scratch = tempfile::tempdir().unwrap();
/// # let (model, out) = (scratch.path().join("model"), scratch.path().join("out"));
/// let vocabulary = Vocabulary::open("tests/fixtures/fairseq/adaptive/dict.txt", None)?;
/// gcnn::import_fairseq("tests/fixtures/fairseq/adaptive/checkpoint.pt", vocabulary, &model)?;
/// assert!(gcnn::export_transformers(&model, &out)?.contains(&out.join("README.md")));
/// assert_eq!(Model::load(&out, &Options::default())?.config().cutoffs, [41, 110]);
/// # Ok::<(), gcnn::Error>(())
/// ```
pub fn export_transformers(model: impl AsRef<Path>, out: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    export(model.as_ref(), out.as_ref())
}

fn export(model: &Path, out: &Path) -> Result<Vec<PathBuf>> {
    let description = Description::open(model)?;
    let source = description.open_weights(model)?;
    let mut vocabulary = Vec::new();
    description.vocabulary.write(&mut vocabulary).map_err(Error::io(out))?;
    let json = |value: Value| format!("{value:#}\n").into_bytes();
    let mut small_files = Vec::from(CODE.map(|(name, code)| (name, code.into())));
    small_files.extend([
        ("README.md", card(&description)?.into_bytes()),
        (Vocabulary::FILE_NAME, vocabulary),
        ("tokenizer_config.json", json(tokenizer_config(&description.vocabulary))),
        ("generation_config.json", json(generation_config(&description.vocabulary))),
        // This one comes last, so a folder that has it is complete.
        (CONFIG, json(config(&description))),
    ]);
    let (staged, paths) = stage_new_files(out, &small_files, WEIGHTS)?;

    let mut notes = description.notes();
    notes.insert("format".into(), "pt".into());
    let tensors = description.network()?.parameters();
    TensorFile::write(&out.join(WEIGHTS), &tensors, &notes, |name| {
        let (_, shape) = tensors.iter().find(|(other, _)| other == name).expect("the writer asks only for these");
        Array::new(shape, source.values(name)?.into_owned())
    })?;
    staged.into_iter().try_for_each(Staged::commit)?;
    Ok(paths)
}

fn config(description: &Description) -> Value {
    json!({
        "model_type": MODEL_TYPE,
        "architectures": ["GcnnForCausalLM"],
        "auto_map": {"AutoConfig": "modeling_gcnn.GcnnConfig", "AutoModelForCausalLM": "modeling_gcnn.GcnnForCausalLM"},
        "dtype": "float32",
        "dropout": 0.0,
        "vocab_size": description.vocabulary.len(),
        "bos_token_id": Vocabulary::EOS,
        "eos_token_id": Vocabulary::EOS,
        "pad_token_id": Vocabulary::PAD,
        "spelled_shape": description.spelled_shape(),
        MODEL_TYPE: description.config_file(),
    })
}

fn generation_config(vocabulary: &Vocabulary) -> Value {
    json!({
        "bos_token_id": Vocabulary::EOS,
        "eos_token_id": Vocabulary::EOS,
        "pad_token_id": Vocabulary::PAD,
        "suppress_tokens": vocabulary.never_sampled(),
    })
}

fn tokenizer_config(vocabulary: &Vocabulary) -> Value {
    json!({
        "tokenizer_class": "GcnnTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_gcnn.GcnnTokenizer", null]},
        "punctuation": vocabulary.punctuation(),
    })
}

/// The card holds only what gcnn itself has worded: no path, no name and none of the training text.
fn card(description: &Description) -> Result<String> {
    let Description { config, vocabulary, mode } = description;
    let network = description.network()?;
    let kind = match &config.layers {
        Layers::Lstm(_) => "An LSTM language model",
        Layers::Gcnn(layers) if layers.iter().any(|layer| layer.remembers) => {
            "A gated convolutional language model with a scan in its gates"
        }
        Layers::Gcnn(_) => "A gated convolutional language model",
    };
    let needs_sentencepiece = vocabulary.subwords_file().is_some_and(|(name, _)| name.ends_with(".model"));
    Ok(format!(
        include_str!("transformers/card.md"),
        kind = kind,
        version = env!("CARGO_PKG_VERSION"),
        parameters = network.parameter_count(),
        layers = config.layers,
        context = network.context().map_or("unlimited".into(), |tokens| format!("{tokens} tokens")),
        vocab_size = vocabulary.len(),
        tokenizer = vocabulary.tokenizer(),
        mode = if *mode == Mode::Sentence { "each line by itself" } else { "running text" },
        packages = if needs_sentencepiece { "torch transformers sentencepiece" } else { "torch transformers" },
    ))
}
