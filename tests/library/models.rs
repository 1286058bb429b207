//! A model has no traps: it is initialised, keeps its states, can be shared, and gives no score that is not a number.

use std::ops::ControlFlow;
use std::thread;

use gcnn::data::{Dataset, PrepareOptions, TextFormat, Vocabulary};
use gcnn::train::{Recipe, Run};
use gcnn::{Config, Device, Error, Generator, Model, Options, Precision, Preset, Sampling, Scoring, TextToScore};

use crate::corpus::{Corpus, lines, options};

const EMBEDDING: &str = "decoder.embed_tokens.weight";

fn dataset(corpus: &Corpus) -> Dataset {
    Dataset::temporary(&PrepareOptions::for_path(corpus.path("text")).unwrap(), |_| {}).unwrap()
}

fn new_model(dataset: &Dataset) -> Model {
    Model::new(Config::preset("tiny").unwrap(), dataset.vocabulary().clone(), &options()).unwrap()
}

#[test]
fn a_new_model_has_weights_and_a_run_draws_them_from_its_seed() {
    let corpus = Corpus::new();
    let dataset = dataset(&corpus);
    let embedding = new_model(&dataset).engine().parameter(EMBEDDING).unwrap();
    // The padding's row is zero.
    assert_eq!(embedding.values().iter().filter(|&&value| value == 0.0).count(), embedding.shape()[1]);

    let mut recipe = Recipe::for_preset("tiny").unwrap();
    recipe.seed = 7;
    let train = |out: &str, seed_by_hand: Option<u64>| {
        let mut model = new_model(&dataset);
        if let Some(seed) = seed_by_hand {
            model.engine().initialize(seed, recipe.dropout).unwrap();
        }
        let run = Run::create(corpus.path(out)).unwrap();
        run.train(&mut model, &dataset, &recipe, |_| ControlFlow::Continue(())).unwrap();
        corpus.saved(out)
    };
    let by_the_run = train("new", None);
    assert!(by_the_run == train("same", Some(7)));
    assert!(by_the_run != train("other", Some(8)));
}

#[test]
fn a_state_lasts_until_the_parameters_change() {
    let mut model = new_model(&dataset(&Corpus::new()));
    let state = model.start().unwrap();
    let before = model.distribution(&state).unwrap();
    let embedding = model.engine().parameter(EMBEDDING).unwrap();
    assert_eq!(model.distribution(&state).unwrap(), before);

    model.engine().set_parameter(EMBEDDING, &embedding).unwrap();
    assert!(model.distribution(&state).unwrap_err().to_string().contains("before the parameters changed"));
}

#[test]
fn threads_that_share_a_model_get_what_each_would_alone() {
    let model = new_model(&dataset(&Corpus::new()));
    let start = model.start().unwrap();
    let work = |number: usize| {
        let mut scoring = Scoring::default();
        scoring.batch_tokens = 16;
        let mut sampling = Sampling::default();
        sampling.seed = number as u64;
        let text = lines(10 * number..10 * number + 30);
        let state = model.read(&start, &[Vocabulary::UNK + 1 + number as u32]).unwrap();
        let scores = model.score(text.lines(), &scoring).unwrap();
        (scores, model.generate("the", &sampling).unwrap(), model.top_k([&state], 3).unwrap())
    };
    let together = thread::scope(|scope| [0, 1, 2, 3].map(|n| scope.spawn(move || work(n))).map(|t| t.join().unwrap()));
    assert_eq!(together, [0, 1, 2, 3].map(work));
}

#[test]
fn scores_that_are_not_finite_are_an_error() {
    let corpus = Corpus::new();
    let mut model = new_model(&dataset(&corpus));
    let sound = model.engine().parameter(EMBEDDING).unwrap();
    let embedding = gcnn::Array::new(sound.shape(), vec![f32::NAN; sound.values().len()]).unwrap();
    model.engine().set_parameter(EMBEDDING, &embedding).unwrap();

    let path = corpus.path("text/valid.txt");
    let scoring = Scoring::default();
    assert!(matches!(model.score(["the s1"], &scoring), Err(Error::NotFinite)));
    assert!(matches!(model.evaluate_text(&path, &scoring), Err(Error::NotFinite)));
    assert!(matches!(model.generate("the", &Sampling::default()), Err(Error::NotFinite)));
    let start = model.start().unwrap();
    assert!(matches!(model.score_next([(&start, "the")]), Err(Error::NotFinite)));
    assert!(matches!(model.top_k([&start], 1), Err(Error::NotFinite)));
    assert!(matches!(model.distribution(&start), Err(Error::NotFinite)));
    let text = TextToScore::open(&path, &TextFormat::Detect, model.vocabulary()).unwrap();
    let results: Vec<_> = model.score_text(text, &scoring).unwrap().collect();
    assert!(matches!(results[..], [Err(Error::NotFinite)]), "{results:?}");
}

#[test]
fn a_caller_learns_why_the_cpu_was_chosen() {
    let dataset = dataset(&Corpus::new());
    let mut options = Options::default();
    // No GPU computes in f32.
    options.precision = Precision::F32;
    let fallback = |options: &Options| {
        Model::new(Config::preset("tiny").unwrap(), dataset.vocabulary().clone(), options).unwrap().device().fallback
    };
    assert!(fallback(&options).is_some_and(|reason| !reason.is_empty()));
    options.device = Device::Cpu;
    assert_eq!(fallback(&options), None);
}

#[test]
fn presets_can_be_listed_and_tokens_drawn_one_at_a_time() {
    assert!(Preset::all().iter().any(|preset| preset.name == "gcnn-14" && preset.vocab_size() == 267_735));
    let model = new_model(&dataset(&Corpus::new()));
    let sampling = Sampling::default();
    let drawn: Vec<u32> = Generator::new(&model, "the", &sampling).unwrap().map(|token| token.unwrap().0).collect();
    assert_eq!(drawn, model.generate("the", &sampling).unwrap().ids);
}
