//! Turns a checkpoint of fairseq's `fconv_lm` into a model.
//!
//! Only the list of layers is taken from the checkpoint's settings. The rest of the shape is read off its tensors,
//! since fairseq stores settings that it ignores: cutoffs under any loss but the adaptive one, or one at the
//! vocabulary's end.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::tensor_file::compare_shapes;
use super::torch::{Checkpoint, Tensor, Value};
use super::{Config, Description};
use crate::data::{Mode, Vocabulary};
use crate::error::{Error, Result};
use crate::tape::Gate;
use crate::tensor::Array;

/// Writes the `fconv_lm` model in `checkpoint` to the folder `out`, which must not hold a model yet.
///
/// Both of PyTorch's formats are read, in f32, f16 or bf16. Nothing in the file is run, and no device is needed.
///
/// ```
/// use gcnn::{Model, Options, data::Vocabulary};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let out = folder.path();
/// let vocabulary = Vocabulary::open("tests/fixtures/fairseq/adaptive/dict.txt", None)?;
/// gcnn::import_fairseq("tests/fixtures/fairseq/adaptive/checkpoint.pt", vocabulary, out)?;
/// let model = Model::load(out, &Options::default())?;
/// assert_eq!(model.config().cutoffs, [41, 110]);
/// # Ok::<(), gcnn::Error>(())
/// ```
pub fn import_fairseq(
    checkpoint: impl AsRef<Path>,
    vocabulary: impl Into<Arc<Vocabulary>>,
    out: impl AsRef<Path>,
) -> Result<()> {
    import(checkpoint.as_ref(), vocabulary.into(), out.as_ref())
}

fn import(path: &Path, vocabulary: Arc<Vocabulary>, out: &Path) -> Result<()> {
    Description::check_vacant(out)?;
    let checkpoint = Checkpoint::open(path)?;
    let source = Source::new(&checkpoint, path)?;
    let config = source.config(vocabulary.len())?;
    let is_by_sentence = source.setting("sample_break_mode").and_then(Value::as_str) == Some("eos");
    let mode = if is_by_sentence { Mode::Sentence } else { Mode::Stream };
    let description = Description { config, vocabulary, mode };

    let parameters = description.network().map_err(|problem| source.error(problem))?.parameters();
    compare_shapes(source.shapes(), &parameters).map_err(|problem| source.error(problem))?;
    for (name, _) in &parameters {
        if !source.read(name)?.values.iter().all(|value| value.is_finite()) {
            return Err(source.error(format!("holds values that are not finite in {name}")));
        }
    }
    description.save(out, |name| source.read(name))
}

struct Source<'a> {
    path: &'a Path,
    /// The mappings that hold settings, in the order in which they count.
    settings: Vec<Value<'a>>,
    tensors: BTreeMap<String, Tensor<'a>>,
}

impl<'a> Source<'a> {
    fn new(checkpoint: &'a Checkpoint, path: &'a Path) -> Result<Source<'a>> {
        let root = checkpoint.root();
        let group = |name| root.get("cfg")?.get(name);
        let settings = [root.get("args"), group("model"), group("task")].into_iter().flatten().collect();
        let mut source = Source { path, settings, tensors: BTreeMap::new() };
        let architecture = source.setting("arch").or(source.setting("_name")).and_then(Value::as_str);
        let (Some(architecture), Some(weights)) = (architecture, root.get("model")) else {
            return Err(source.error("is not a fairseq checkpoint: it needs a model, and its settings in cfg or args"));
        };
        if !architecture.starts_with("fconv_lm") {
            return Err(source.error(format!("has the architecture {architecture:?}; only fconv_lm can be imported")));
        }
        source.tensors =
            checkpoint.tensors(weights)?.into_iter().map(|tensor| (current_name(tensor.name), tensor)).collect();
        source.check_supported()?;
        Ok(source)
    }

    fn check_supported(&self) -> Result<()> {
        let has = |prefix: &str| self.tensors.keys().any(|name| name.starts_with(prefix));
        let is_adaptive = has("decoder.adaptive_softmax.");
        let residual_variance = self.setting("normalization_constant").and_then(Value::as_f64);
        let features = [
            (has("decoder.attention."), "attention"),
            (has("decoder.embed_positions."), "positional embeddings"),
            // A tied output layer is the only linear map that is not weight-normalised.
            (self.is_normalized() && self.tensors.contains_key("decoder.fc3.weight"), "tied embeddings"),
            (self.setting("add_bos_token").and_then(Value::as_bool) == Some(true), "fairseq's add_bos_token"),
            (residual_variance.is_some_and(|value| value != 0.5), "a normalization_constant other than 0.5"),
            (is_adaptive && !has("decoder.adaptive_softmax.tail."), "an adaptive softmax without a tail"),
            (
                is_adaptive && !has("decoder.adaptive_softmax.version"),
                "the first form of the adaptive softmax, which fairseq itself no longer reads",
            ),
        ];
        match features.into_iter().find(|&(is_used, _)| is_used) {
            Some((_, feature)) => Err(self.error(format!("cannot be imported: it uses {feature}"))),
            None => Ok(()),
        }
    }

    fn config(&self, vocab_size: usize) -> Result<Config> {
        let embedding = self.matrix_shape("decoder.embed_tokens.weight");
        let [words, embed] = embedding.ok_or_else(|| self.error("has no word embedding"))?;
        if words != vocab_size {
            return Err(self.error(format!(
                "has a vocabulary of {words} words, but the dictionary gives {vocab_size} (its lines and 4 markers)"
            )));
        }
        let layers = self.setting("decoder_layers").and_then(Value::as_str);
        let layers = layers.ok_or_else(|| self.error("has no decoder_layers among its settings"))?;
        let layers = layers.parse().map_err(|problem| self.error(problem))?;

        let tail_words = |tail| {
            let [words, _] = self.matrix_shape(&format!("decoder.adaptive_softmax.tail.{tail}.2.weight"))?;
            Some(words)
        };
        let tail_sizes: Vec<usize> = (0..).map_while(tail_words).collect();
        // The tails hold the end of the vocabulary, so their cutoffs are counted back from there.
        let mut cutoffs = vec![0; tail_sizes.len()];
        let mut end = vocab_size;
        for (cutoff, size) in cutoffs.iter_mut().zip(tail_sizes).rev() {
            end = end.saturating_sub(size);
            *cutoff = end;
        }
        Ok(Config { embed, layers, cutoffs, gate: Gate::Glu, weight_norm: self.is_normalized(), tied: false })
    }

    /// This is false for a checkpoint saved after fairseq folded the gains in for generation.
    fn is_normalized(&self) -> bool {
        self.tensors.contains_key("decoder.fc1.weight_v")
    }

    /// Each parameter's shape as [`Source::read`] gives it.
    fn shapes(&self) -> BTreeMap<String, Vec<usize>> {
        let is_parameter = |name: &str| !name.ends_with(".version") && !name.ends_with("._linearized_weight");
        let shape = |tensor: &Tensor| match self.normalized_per_tap(tensor.name) {
            Some([matrix, gains]) if gains.name == tensor.name => vec![1, 1, matrix.shape[2]],
            _ => tensor.shape.clone(),
        };
        let parameters = self.tensors.iter().filter(|(name, _)| is_parameter(name));
        parameters.map(|(name, tensor)| (name.clone(), shape(tensor))).collect()
    }

    fn read(&self, name: &str) -> Result<Array> {
        let Some([matrix, gains]) = self.normalized_per_tap(name) else {
            return Array::new(&self.tensors[name].shape, self.tensors[name].read()?);
        };
        // The gains are multiplied in, and each output gets the gain that leaves its weights as they are.
        let mut weights = matrix.read()?;
        let outputs = matrix.shape[2];
        for (tap, gain) in weights.chunks_mut(matrix.shape[1] * outputs).zip(gains.read()?) {
            let scale = gain / norm(tap.iter());
            for weight in tap {
                *weight *= scale;
            }
        }
        if name == matrix.name {
            return Array::new(&matrix.shape, weights);
        }
        let norms = (0..outputs).map(|output| norm(weights[output..].iter().step_by(outputs)));
        Array::new(&[1, 1, outputs], norms.collect())
    }

    /// If `name` is the matrix or the gains of a convolution with one gain per tap, returns both. That is how decoders
    /// of version 1 were normalised.
    fn normalized_per_tap(&self, name: &str) -> Option<[&Tensor<'a>; 2]> {
        let stem = name.strip_suffix("_v").or(name.strip_suffix("_g"))?;
        let matrix = self.tensors.get(format!("{stem}_v").as_str())?;
        let gains = self.tensors.get(format!("{stem}_g").as_str())?;
        let [taps, _, _] = matrix.shape[..] else { return None };
        (gains.shape == [taps, 1, 1]).then_some([matrix, gains])
    }

    fn matrix_shape(&self, name: &str) -> Option<[usize; 2]> {
        self.tensors.get(name)?.shape[..].try_into().ok()
    }

    fn setting(&self, name: &str) -> Option<Value<'a>> {
        self.settings.iter().find_map(|settings| settings.get(name).filter(|value| !value.is_none()))
    }

    fn error(&self, problem: impl ToString) -> Error {
        Error::file(self.path, problem)
    }
}

/// The checkpoints that wav2letter published number a tail's second matrix 1. fairseq now has a dropout there.
fn current_name(name: &str) -> String {
    match name.strip_suffix(".1.weight") {
        Some(tail) if tail.starts_with("decoder.adaptive_softmax.tail.") => format!("{tail}.2.weight"),
        _ => name.to_owned(),
    }
}

fn norm<'a>(values: impl Iterator<Item = &'a f32>) -> f32 {
    values.map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32
}
