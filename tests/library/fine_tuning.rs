//! Fine-tuning starts from the model's own settings, and never ends worse than it began.

use gcnn::data::Mode;
use gcnn::train::Job;

use crate::corpus::{Corpus, run};

/// With a run `base` that has a mode and a recipe of its own.
fn corpus() -> Corpus {
    let corpus = Corpus::new();
    let mut job = corpus.job("text", "base", 150);
    (job.recipe.mode, job.recipe.window) = (Some(Mode::Sentence), None);
    job.recipe.lr = Some(0.5);
    job.recipe.dropout = Some(0.05);
    run(&job).unwrap();
    corpus
}

fn fine_tune(corpus: &Corpus, data: &str, from: &str, out: &str) -> Job {
    let mut job = corpus.plain_job(data, out);
    job.init = Some(corpus.path(from));
    job
}

#[test]
fn it_takes_the_models_mode_and_recipe_at_a_tenth_of_the_rate_once() {
    let corpus = corpus();
    for (from, out) in [("base", "tuned"), ("tuned", "again")] {
        let mut job = fine_tune(&corpus, "text", from, out);
        let recipe = job.prepare(|_| {}).unwrap().recipe().clone();
        assert_eq!((recipe.mode, recipe.batch_tokens, recipe.momentum), (Mode::Sentence, 64, 0.9));
        assert_eq!((recipe.lr, recipe.dropout, recipe.steps), (0.05, 0.05, None));
        job.recipe.steps = Some(1);
        run(&job).unwrap();
    }
}

#[test]
fn the_start_stays_the_model_unless_a_step_improves_on_it() {
    let corpus = corpus();
    let weights = |run: &str| corpus.saved(run)[0].clone();
    for data in ["text", "bare"] {
        let out = format!("{data}-worse");
        let mut job = fine_tune(&corpus, data, "base", &out);
        // Each step only shrinks the weights.
        job.recipe.weight_decay = Some(0.5);
        job.recipe.clip = Some(1e-9);
        job.recipe.steps = Some(3);
        let summary = run(&job).unwrap().summary;
        assert_eq!((summary.steps, summary.model_step), (3, 0));
        assert!(weights(&out) == weights("base"), "{data}");
    }

    corpus.write("new/train.txt", "o1 v3 the s5\n".repeat(100));
    let summary = run(&fine_tune(&corpus, "new", "base", "better")).unwrap().summary;
    assert_eq!(summary.model_step, summary.steps);
    assert!(corpus.perplexity("better", "new/train.txt") < corpus.perplexity("base", "new/train.txt") / 2.0);
}
