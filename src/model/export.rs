//! Writes a model as a checkpoint of fairseq's `fconv_lm`.
//!
//! fairseq normalises every convolution and linear map, and never ties this model's softmax. A model without
//! normalisation or with a tie still has the same function there, so it is rewritten and not refused.

use std::fs;
use std::path::{Path, PathBuf};

use super::torch::{CheckpointWriter, Object};
use super::{Config, Description, Layers, TensorFile};
use crate::atomic::Staged;
use crate::data::Mode;
use crate::error::{Error, Result};
use crate::tape::Gate;
use crate::tensor::{Field, Weights, transpose};

const CHECKPOINT: &str = "checkpoint.pt";
const DICTIONARY: &str = "dict.txt";

/// Writes the model in the folder `model` to `checkpoint.pt` and `dict.txt` in `out`, which must have neither. A model
/// of subwords also gets its tokenizer's file, which fairseq does not read. Returns the files.
///
/// ```
/// use gcnn::data::Vocabulary;
///
/// # let scratch = tempfile::tempdir().unwrap();
/// # let (model, out) = (scratch.path().join("model"), scratch.path().join("out"));
/// let vocabulary = Vocabulary::open("tests/fixtures/fairseq/adaptive/dict.txt", None)?;
/// gcnn::import_fairseq("tests/fixtures/fairseq/adaptive/checkpoint.pt", vocabulary, &model)?;
/// assert!(gcnn::export_fairseq(&model, &out)?.contains(&out.join("checkpoint.pt")));
/// # Ok::<(), gcnn::Error>(())
/// ```
pub fn export_fairseq(model: impl AsRef<Path>, out: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    export(model.as_ref(), out.as_ref())
}

fn export(model: &Path, out: &Path) -> Result<Vec<PathBuf>> {
    let description = Description::open(model)?;
    if let Some(feature) = beyond_fairseq(&description.config) {
        return Err(Error::file(model, format!("cannot be exported: fairseq's fconv_lm has no {feature}")));
    }
    let weights = description.open_weights(model)?;
    let vocabulary = &description.vocabulary;
    let mut small_files = vec![(DICTIONARY, vocabulary.fairseq_dictionary()?.into_bytes())];
    small_files.extend(vocabulary.subwords_file());
    let (mut staged, paths) = stage_new_files(out, &small_files, CHECKPOINT)?;
    let checkpoint = out.join(CHECKPOINT);
    let file = staged.push_mut(Staged::new(&checkpoint)?);
    write_checkpoint(&description, &weights, CheckpointWriter::new(file.file()), &checkpoint)?;
    // No file has its name before all are whole.
    file.sync()?;
    staged.into_iter().try_for_each(Staged::commit)?;
    Ok(paths)
}

/// Stages `small_files` in `out`, which must have none of them and no file `weights`. Also returns the paths of all.
pub(super) fn stage_new_files(
    out: &Path,
    small_files: &[(&str, Vec<u8>)],
    weights: &str,
) -> Result<(Vec<Staged>, Vec<PathBuf>)> {
    let names = small_files.iter().map(|&(name, _)| name).chain([weights]);
    let paths: Vec<PathBuf> = names.map(|name| out.join(name)).collect();
    if let Some(taken) = paths.iter().find(|path| path.exists()) {
        return Err(Error::file(taken, "exists already; choose another folder or remove it"));
    }
    fs::create_dir_all(out).map_err(Error::io(out))?;
    let staged = small_files.iter().map(|(name, bytes)| Staged::holding(&out.join(name), |file| file.write_all(bytes)));
    Ok((staged.collect::<Result<_>>()?, paths))
}

/// Names the first part of `config` that fairseq cannot compute.
fn beyond_fairseq(config: &Config) -> Option<String> {
    match &config.layers {
        Layers::Lstm(_) => Some("LSTM layers".into()),
        Layers::Gcnn(layers) if layers.iter().any(|layer| layer.inner.is_some()) => Some("projected blocks".into()),
        Layers::Gcnn(_) if config.gate != Gate::Glu => Some(format!("{:?} gate, only glu", config.gate).to_lowercase()),
        Layers::Gcnn(_) if config.tied && !config.cutoffs.is_empty() => Some("tied adaptive softmax like this".into()),
        Layers::Gcnn(_) => None,
    }
}

fn write_checkpoint(
    description: &Description,
    source: &TensorFile,
    mut writer: CheckpointWriter<&fs::File>,
    path: &Path,
) -> Result<()> {
    let config = &description.config;
    let mut tensors = Vec::new();
    let mut add = |name: String, shape: &[usize], values: &[f32]| {
        tensors.push((name, writer.tensor(shape, values).map_err(Error::io(path))?));
        Result::<()>::Ok(())
    };
    // Without these numbers, fairseq would take the tensors for those of its first release.
    add("decoder.version".into(), &[1], &[2.0])?;
    if !config.cutoffs.is_empty() {
        add("decoder.adaptive_softmax.version".into(), &[1], &[1.0])?;
    }
    let own = description.network()?;
    let theirs = Config { weight_norm: true, tied: false, ..config.clone() }.network(description.vocabulary.len())?;
    for weights in &theirs.weights {
        // Only a tied softmax has no namesake.
        let origin = own.weights.iter().find(|own| own.name == weights.name).unwrap_or(&own.weights[own.softmax.head]);
        let read = |field| source.values(&origin.tensor_name(field));
        let mut matrix = read(Field::Matrix)?;
        if weights.normalized {
            let gains = if origin.normalized { read(Field::Gain)? } else { row_norms(weights, &matrix).into() };
            let gains = give_zero_rows_a_direction(weights, matrix.to_mut(), &gains);
            add(weights.tensor_name(Field::Gain), &weights.file_shape(Field::Gain), &gains)?;
        }
        add(weights.tensor_name(Field::Matrix), &weights.file_shape(Field::Matrix), &matrix)?;
        if weights.biased {
            add(weights.tensor_name(Field::Bias), &weights.file_shape(Field::Bias), &read(Field::Bias)?)?;
        }
    }
    writer.finish(&checkpoint(description, tensors)).map_err(Error::io(path))
}

/// `matrix` is in its file's layout.
fn row_norms(weights: &Weights, matrix: &[f32]) -> Vec<f32> {
    if weights.is_transposed_in_files(Field::Matrix) {
        return weights.row_norms(&transpose(matrix, weights.outputs()));
    }
    weights.row_norms(matrix)
}

/// PyTorch would divide a row of zeros by its norm, so each gets a 1, and a gain of zero. Returns all gains.
fn give_zero_rows_a_direction(weights: &Weights, matrix: &mut [f32], gains: &[f32]) -> Vec<f32> {
    let row_stride = if weights.is_transposed_in_files(Field::Matrix) { 1 } else { weights.row_len() };
    let mut gains = gains.to_vec();
    for (row, norm) in row_norms(weights, matrix).into_iter().enumerate() {
        if norm == 0.0 {
            matrix[row * row_stride] = 1.0;
            gains[row] = 0.0;
        }
    }
    gains
}

/// The settings are those of `fairseq-train`. The dictionary is in the working directory, unless `data` is overridden.
fn checkpoint(description: &Description, tensors: Vec<(String, Object)>) -> Object {
    let Config { embed, layers, cutoffs, .. } = &description.config;
    let text = |text: &str| Object::Text(text.to_owned());
    let cutoffs: Vec<String> = cutoffs.iter().map(usize::to_string).collect();
    let (criterion, criterion_class, cutoffs) = match &cutoffs[..] {
        [] => ("cross_entropy", "CrossEntropyCriterion", Object::None),
        _ => ("adaptive_loss", "AdaptiveLoss", text(&cutoffs.join(","))),
    };
    let settings = named([
        ("arch", text("fconv_lm")),
        ("task", text("language_modeling")),
        ("data", text(".")),
        ("criterion", text(criterion)),
        ("optimizer", text("nag")),
        ("lr_scheduler", text("fixed")),
        ("sample_break_mode", text(if description.mode == Mode::Sentence { "eos" } else { "none" })),
        ("tokens_per_sample", Object::Int(1024)),
        ("decoder_embed_dim", Object::Int(*embed)),
        ("decoder_layers", text(&layers.to_string())),
        ("decoder_attention", text("False")),
        ("adaptive_softmax_cutoff", cutoffs),
        ("adaptive_softmax_dropout", Object::Float(0.0)),
        ("dropout", Object::Float(0.1)),
        ("add_bos_token", Object::Bool(false)),
    ]);
    let history = named([
        ("criterion_name", text(criterion_class)),
        ("optimizer_name", text("FairseqNAG")),
        ("lr_scheduler_state", Object::Dict(Vec::new())),
        ("num_updates", Object::Int(0)),
    ]);
    let position = named([("epoch", Object::Int(1)), ("iterations_in_epoch", Object::Int(0))]);
    Object::Dict(named([
        ("args", Object::Namespace(settings)),
        ("model", Object::Dict(tensors)),
        ("optimizer_history", Object::List(vec![Object::Dict(history)])),
        ("extra_state", Object::Dict(named([("train_iterator", Object::Dict(position))]))),
    ]))
}

fn named<const N: usize>(items: [(&str, Object); N]) -> Vec<(String, Object)> {
    items.map(|(name, value)| (name.to_owned(), value)).into()
}
