//! The scorer behind `gcnn.decoders`.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;

use crate::interpreter::compute;
use crate::model::{Model, OnDevice};

#[pyclass(frozen, module = "gcnn._native")]
pub struct WordScorer(OnDevice<Mutex<gcnn::WordScorer>>);

/// The words of a hypothesis so far.
#[pyclass(frozen, module = "gcnn._native")]
pub struct Prefix(OnDevice<gcnn::Prefix>);

#[pymethods]
impl WordScorer {
    #[new]
    fn new(py: Python, model: &Model) -> PyResult<WordScorer> {
        let shared = model.0.get()?.clone();
        Ok(WordScorer(model.0.sibling(Mutex::new(compute(py, || gcnn::WordScorer::new(shared))?))))
    }

    fn start(&self, py: Python) -> PyResult<Prefix> {
        Ok(Prefix(self.0.sibling(self.with_scorer(py, |scorer| Ok(scorer.start()))?)))
    }

    fn word(&self, py: Python, prefix: &Prefix, word: &str) -> PyResult<(f32, Prefix)> {
        let prefix = prefix.0.get()?;
        let (logprob, longer) = self.with_scorer(py, |scorer| scorer.word(prefix, word))?;
        Ok((logprob, Prefix(self.0.sibling(longer))))
    }

    fn end(&self, py: Python, prefix: &Prefix) -> PyResult<f32> {
        let prefix = prefix.0.get()?;
        self.with_scorer(py, |scorer| scorer.end(prefix))
    }

    fn unfinished(&self, py: Python, prefix: &Prefix, letters: &str) -> PyResult<f32> {
        let prefix = prefix.0.get()?;
        self.with_scorer(py, |scorer| scorer.unfinished_after(prefix, letters))
    }

    fn set_labels(&self, py: Python, labels: Vec<String>) -> PyResult<()> {
        self.with_scorer(py, |scorer| scorer.set_labels(&labels))
    }

    fn knows(&self, py: Python, word: &str) -> PyResult<bool> {
        self.with_scorer(py, |scorer| Ok(scorer.knows(word)))
    }

    fn reads_letter_by_letter(&self, py: Python, letters: &str) -> PyResult<bool> {
        self.with_scorer(py, |scorer| Ok(scorer.reads_letter_by_letter(letters)))
    }

    #[staticmethod]
    fn count_words(text: &str) -> usize {
        gcnn::WordScorer::count_words(text)
    }
}

impl WordScorer {
    /// The scorer's lock is taken only without the interpreter's, so the two can never wait for each other.
    fn with_scorer<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut gcnn::WordScorer) -> gcnn::Result<T> + Send,
    ) -> PyResult<T> {
        let scorer = self.0.get()?;
        compute(py, || work(&mut scorer.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}
