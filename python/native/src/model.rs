//! A loaded model, and its states.

use std::ops::Deref;
use std::path::PathBuf;
use std::process;
use std::sync::Arc;

use gcnn::data::{Mode, SplitName};
use gcnn::{Array, Description, Device, Generation, Line, Next, Sampling, Scoring, TextToEvaluate};
use numpy::{PyArray1, PyArrayDyn, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use serde_json::json;

use crate::cli::device::DeviceArgs;
use crate::cli::prepare::FormatArgs;
use crate::errors::exception;
use crate::interpreter::{compute, compute_with_pauses, load_numpy};
use crate::settings::{Settings, choice};

/// Python's signal handlers run after each time that about this much text has been scored.
const BYTES_BETWEEN_PAUSES: usize = 1 << 19;

type Floats<'py> = Bound<'py, PyArray1<f32>>;
type Ids<'py> = Bound<'py, PyArray1<u32>>;
/// A text's log-probability, its tokens' ones, their ids, its unknown words and its bytes.
type Score<'py> = (f64, Floats<'py>, Ids<'py>, usize, u64);
/// Its words, each with its place and its log-probability, and whether each token was the likeliest.
type Details = (Vec<(String, usize, usize, f64)>, Vec<bool>);

/// What follows a state.
#[derive(FromPyObject)]
enum Token {
    Id(u32),
    Text(PyBackedStr),
}

impl Token {
    fn as_next(&self) -> Next<'_> {
        match self {
            Token::Id(id) => Next::Id(*id),
            Token::Text(text) => Next::Text(text),
        }
    }
}

/// Something that holds a device's memory. A forked process can neither use nor free a GPU's.
pub struct OnDevice<T> {
    value: Option<T>,
    /// The process that has the GPU, if the device is one.
    owner: Option<u32>,
}

impl<T> OnDevice<T> {
    /// Puts `value` on the same device.
    pub fn sibling<U>(&self, value: U) -> OnDevice<U> {
        OnDevice { value: Some(value), owner: self.owner }
    }

    pub fn get(&self) -> PyResult<&T> {
        let refusal = "CUDA cannot be used after a fork: start workers with 'spawn', or load with device='cpu'";
        self.value.as_ref().filter(|_| !self.is_lost()).ok_or_else(|| PyRuntimeError::new_err(refusal))
    }

    fn is_lost(&self) -> bool {
        self.owner.is_some_and(|owner| owner != process::id())
    }
}

impl<T> Drop for OnDevice<T> {
    fn drop(&mut self) {
        if self.is_lost() {
            std::mem::forget(self.value.take());
        }
    }
}

#[pyclass(frozen, module = "gcnn._native")]
pub struct Model(pub OnDevice<Arc<gcnn::Model>>);

/// What a model has read so far. It never changes, so one state can be advanced in any number of ways.
#[pyclass(frozen, module = "gcnn")]
pub struct State(OnDevice<gcnn::State>);

#[pymethods]
impl Model {
    #[new]
    fn load(py: Python, folder: PathBuf, settings: &str) -> PyResult<Model> {
        let options = Settings::parse(settings)?.into_flags::<DeviceArgs>()?.options();
        compute(py, || {
            let model = gcnn::Model::load(folder, &options)?;
            let owner = (model.device().device != Device::Cpu.to_string()).then(process::id);
            Ok(Model(OnDevice { value: Some(Arc::new(model)), owner }))
        })
    }

    /// Returns JSON.
    fn describe(&self, py: Python) -> PyResult<String> {
        let model = self.0.get()?;
        compute(py, || {
            let network = model.network();
            let facts = json!({
                "device": model.device(),
                "mode": model.mode(),
                "context": network.context(),
                "parameters": network.parameter_count(),
                "tokenizer": model.vocabulary().tokenizer().unit,
                "vocab_size": model.vocabulary().len(),
                "checksum": model.loaded_checksum(),
            });
            Ok(facts.to_string())
        })
    }

    fn save(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        let model = self.0.get()?;
        compute(py, || model.save(folder))
    }

    fn words(&self) -> PyResult<Vec<&str>> {
        let vocabulary = self.0.get()?.vocabulary();
        Ok((0..).map_while(|id| vocabulary.word(id)).collect())
    }

    fn encode(&self, py: Python, line: &str) -> PyResult<Vec<u32>> {
        let vocabulary = self.0.get()?.vocabulary();
        compute(py, || Ok(vocabulary.encode(line)))
    }

    fn decode(&self, py: Python, ids: Vec<u32>) -> PyResult<String> {
        let vocabulary = self.0.get()?.vocabulary();
        compute(py, || Ok(vocabulary.decode(&ids)))
    }

    /// `how` is the mode, the charge for unknown words and the size of a batch. The details are empty unless asked for.
    fn score<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<PyBackedStr>,
        contexts: Vec<PyBackedStr>,
        how: (PyBackedStr, PyBackedStr, Option<usize>),
        switches: [bool; 4],
    ) -> PyResult<(Vec<Score<'py>>, Vec<Details>)> {
        load_numpy(py)?;
        let model = self.0.get()?;
        let [eos, exact_context, words, likeliest] = switches;
        let mut scoring = scoring(Some(&how.0), how.2)?;
        scoring.oov = choice("oov", &how.1)?;
        scoring.words = words;
        scoring.likeliest = likeliest;
        let line = |(index, text)| {
            let mut line = Line::from(text);
            line.context = contexts.get(index).map_or("", Deref::deref);
            line.eos = eos;
            line.joins_exactly = exact_context;
            line
        };
        let scores = compute_with_pauses(py, |pauses| {
            let mut bytes = 0;
            // After an interruption the remaining lines are left out, and the exception takes the result's place.
            let goes_on = |line: &Line| {
                bytes += line.text.len() + 1;
                let is_due = bytes > BYTES_BETWEEN_PAUSES;
                bytes %= BYTES_BETWEEN_PAUSES;
                !is_due || pauses.check().is_continue()
            };
            model.score(texts.iter().enumerate().map(line).take_while(goes_on), &scoring)
        })?;
        let in_python = |score: &gcnn::Score| {
            let logprobs = PyArray1::from_slice(py, &score.token_logprobs);
            (score.logprob(), logprobs, PyArray1::from_slice(py, &score.ids), score.oov, score.bytes)
        };
        let details = |score: &gcnn::Score| {
            let words = score.word_logprobs.iter().map(|word| (word.word.clone(), word.start, word.end, word.logprob));
            (words.collect(), score.likeliest.clone())
        };
        let details = if words || likeliest { scores.iter().map(details).collect() } else { Vec::new() };
        Ok((scores.iter().map(in_python).collect(), details))
    }

    /// Returns JSON.
    fn evaluate(&self, py: Python, path: PathBuf, settings: &str) -> PyResult<String> {
        let model = self.0.get()?;
        let mut settings = Settings::parse(settings)?;
        let split = settings.take::<String>("split")?.map(|name| choice::<SplitName>("split", &name)).transpose()?;
        let scoring = scoring(settings.take::<String>("mode")?.as_deref(), settings.take("batch_tokens")?)?;
        let format = settings.into_flags::<FormatArgs>()?.format().map_err(exception)?;
        compute_with_pauses(py, |pauses| {
            let text = TextToEvaluate::open(path, split, &format, model.vocabulary())?;
            let warnings = json!(text.warnings());
            let mut record = json!(model.evaluate_with_progress(text, &scoring, |_| pauses.check())?);
            record["warnings"] = warnings;
            Ok(record.to_string())
        })
    }

    fn generate<'py>(
        &self,
        py: Python<'py>,
        prompts: Vec<String>,
        stops: Vec<String>,
        settings: &str,
    ) -> PyResult<Vec<(String, Floats<'py>, Ids<'py>)>> {
        load_numpy(py)?;
        let model = self.0.get()?;
        let mut settings = Settings::parse(settings)?;
        let mut sampling = Sampling::default();
        sampling.tokens = settings.take("tokens")?.unwrap_or(sampling.tokens);
        sampling.temperature = settings.take("temperature")?.unwrap_or(sampling.temperature);
        sampling.top_k = settings.take("top_k")?;
        sampling.top_p = settings.take("top_p")?.unwrap_or(sampling.top_p);
        sampling.seed = settings.take("seed")?.unwrap_or(sampling.seed);
        sampling.mode = settings.take("mode")?;
        settings.finish()?;
        let generated = compute_with_pauses(py, |pauses| {
            let mut generation = Generation::new(model, &prompts, &stops, &sampling)?;
            while generation.step()? && pauses.check().is_continue() {}
            Ok(generation.finish())
        })?;
        let in_python = |gcnn::Generated { text, token_logprobs, ids, .. }| {
            (text, PyArray1::from_vec(py, token_logprobs), PyArray1::from_vec(py, ids))
        };
        Ok(generated.into_iter().map(in_python).collect())
    }

    fn start(&self, py: Python, prompt: &str) -> PyResult<State> {
        let model = self.0.get()?;
        let state = compute(py, || model.read(&model.start()?, &model.vocabulary().encode_prompt(prompt).0))?;
        Ok(State(self.0.sibling(state)))
    }

    fn advance(&self, py: Python, states: Vec<Py<State>>, tokens: Vec<Token>) -> PyResult<Vec<State>> {
        let model = self.0.get()?;
        let states = opened(&states)?;
        let advanced = compute(py, || model.advance(states.into_iter().zip(tokens.iter().map(Token::as_next))))?;
        Ok(advanced.into_iter().map(|state| State(self.0.sibling(state))).collect())
    }

    fn score_next<'py>(&self, py: Python<'py>, states: Vec<Py<State>>, tokens: Vec<Token>) -> PyResult<Floats<'py>> {
        load_numpy(py)?;
        let model = self.0.get()?;
        let states = opened(&states)?;
        Ok(PyArray1::from_vec(
            py,
            compute(py, || model.score_next(states.into_iter().zip(tokens.iter().map(Token::as_next))))?,
        ))
    }

    fn top_k(&self, py: Python, states: Vec<Py<State>>, k: usize) -> PyResult<Vec<Vec<(u32, f32)>>> {
        let model = self.0.get()?;
        let states = opened(&states)?;
        compute(py, || model.top_k(states, k))
    }

    fn distribution<'py>(&self, py: Python<'py>, state: &State) -> PyResult<Floats<'py>> {
        load_numpy(py)?;
        let model = self.0.get()?;
        let state = state.0.get()?;
        Ok(PyArray1::from_vec(py, compute(py, || model.distribution(state))?))
    }
}

#[pymethods]
impl State {
    /// A state never changes, so it is its own copy.
    fn __copy__(this: Py<State>) -> Py<State> {
        this
    }

    fn __deepcopy__(this: Py<State>, _memo: Py<PyAny>) -> Py<State> {
        this
    }
}

fn opened(states: &[Py<State>]) -> PyResult<Vec<&gcnn::State>> {
    states.iter().map(|state| state.get().0.get()).collect()
}

fn scoring(mode: Option<&str>, batch_tokens: Option<usize>) -> PyResult<Scoring> {
    let mut scoring = Scoring::default();
    scoring.mode = mode.map_or(Ok(Mode::Auto), |mode| choice("mode", mode))?;
    scoring.batch_tokens = batch_tokens.unwrap_or(scoring.batch_tokens);
    scoring.check().map_err(exception)?;
    Ok(scoring)
}

type NamedArrays<'py> = Vec<(String, Bound<'py, PyArrayDyn<f32>>)>;

/// Returns a model's shape as JSON with its layers spelled out, its vocabulary's size, and its file's tensors.
#[pyfunction]
pub fn read_parameters(py: Python<'_>, folder: PathBuf) -> PyResult<(String, usize, NamedArrays<'_>)> {
    load_numpy(py)?;
    let (description, parameters) = compute(py, || {
        let description = Description::open(&folder)?;
        let parameters = description.read_parameters(&folder)?;
        Ok((description, parameters))
    })?;
    let in_python =
        |(name, array): (String, Array)| Ok((name, PyArray1::from_slice(py, array.values()).reshape(array.shape())?));
    let arrays = parameters.into_iter().map(in_python).collect::<PyResult<_>>()?;
    Ok((description.spelled_shape().to_string(), description.vocabulary.len(), arrays))
}

/// Saves to `folder` the model that has the description in `source`, and these tensors.
#[pyfunction]
pub fn write_parameters(py: Python<'_>, source: PathBuf, arrays: NamedArrays<'_>, folder: PathBuf) -> PyResult<()> {
    let copy = |(name, array): (String, Bound<PyArrayDyn<f32>>)| {
        let values = array.try_readonly()?.as_array().iter().copied().collect();
        Ok((name, Array::new(array.shape(), values).map_err(exception)?))
    };
    let parameters = arrays.into_iter().map(copy).collect::<PyResult<_>>()?;
    compute(py, || Description::open(source)?.save_with(folder, parameters))
}
