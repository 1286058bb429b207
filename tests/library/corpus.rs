//! A small corpus in a scratch folder, and quick jobs on it.

use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;

use gcnn::train::{Event, Job, Outcome, StepMetrics};
use gcnn::{Device, Model, Options, Precision, Result};
use tempfile::TempDir;

/// Holds the folders `text`, with validation text, and `bare`, without. An epoch is 8 steps.
pub struct Corpus(TempDir);

pub fn options() -> Options {
    let mut options = Options::default();
    options.device = Device::Cpu;
    options.threads = Some(1);
    options
}

pub fn lines(numbers: std::ops::Range<usize>) -> String {
    numbers.map(|index| format!("the s{} v{} o{}\n", index % 7, index % 7, index * index % 5)).collect()
}

impl Corpus {
    pub fn new() -> Corpus {
        let corpus = Corpus(tempfile::tempdir().unwrap());
        corpus.write("text/train.txt", lines(0..100));
        corpus.write("text/valid.txt", lines(100..120));
        corpus.write("bare/train.txt", lines(0..100));
        corpus
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn remove(&self, run: &str, names: &[&str]) {
        for name in names {
            fs::remove_file(self.path(run).join(name)).unwrap();
        }
    }

    /// A job that names only its data and its folder.
    pub fn plain_job(&self, data: &str, out: &str) -> Job {
        let mut job = Job::new(self.path(data));
        job.out = Some(self.path(out));
        job.options = options();
        job
    }

    pub fn job(&self, data: &str, out: &str, steps: u64) -> Job {
        let mut job = self.plain_job(data, out);
        job.options.precision = Precision::F32;
        job.shape.preset = Some(gcnn::Preset::named("small").unwrap());
        job.shape.embed = Some(8);
        job.shape.layers = Some("[(16,3)]*2".parse().unwrap());
        job.recipe.window = Some(16);
        job.recipe.batch_tokens = Some(64);
        job.recipe.momentum = Some(0.9);
        job.recipe.steps = Some(steps);
        job
    }

    pub fn resume(&self, data: &str, out: &str) -> Job {
        let mut job = self.plain_job(data, out);
        job.resume = true;
        job
    }

    /// The bytes of a run's model and of its checkpoint.
    pub fn saved(&self, run: &str) -> [Vec<u8>; 2] {
        ["model.safetensors", "checkpoint.safetensors"].map(|name| fs::read(self.path(run).join(name)).unwrap())
    }

    pub fn perplexity(&self, run: &str, text: &str) -> f64 {
        let model = Model::load(self.path(run), &options()).unwrap();
        model.evaluate_text(self.path(text), &Default::default()).unwrap().perplexity
    }
}

pub fn run(job: &Job) -> Result<Outcome> {
    watch(job).0
}

pub fn watch(job: &Job) -> (Result<Outcome>, Vec<Event>) {
    let mut events = Vec::new();
    let outcome = job.run(|event| {
        events.push(*event);
        ControlFlow::Continue(())
    });
    (outcome, events)
}

pub fn steps(events: &[Event]) -> Vec<StepMetrics> {
    events.iter().filter_map(|event| if let Event::Stepped(step) = event { Some(*step) } else { None }).collect()
}
