//! A resumed run is the run that was started, and each setting is obeyed or refused.

use gcnn::data::{TextFormat, TokenizerChoice, Unit};
use gcnn::train::{Ending, Event};
use gcnn::{Conflict, Error, Precision};

use crate::corpus::{Corpus, lines, run, steps, watch};

/// What a run lacks if it is killed before its first save.
const SAVED_FILES: [&str; 4] = ["checkpoint.safetensors", "model.safetensors", "config.json", "vocabulary.json"];

#[test]
fn a_run_that_was_killed_before_its_first_checkpoint_starts_again_as_it_was() {
    let corpus = Corpus::new();
    let with_ids = lines(0..100).lines().map(|line| format!("id {line}\n")).collect::<String>();
    corpus.write("ids/train.txt", with_ids);
    let mut first = corpus.job("ids", "first", 9);
    first.text.format = TextFormat::WithIds;
    first.text.tokenizer = Some(TokenizerChoice::Unit(Unit::Chars));
    first.options.precision = Precision::Bf16;
    first.recipe.seed = Some(5);
    let mut second = corpus.plain_job("bare", "second");
    second.init = Some(corpus.path("first"));
    second.recipe.steps = Some(3);

    for (job, data, out) in [(first, "ids", "first"), (second, "bare", "second")] {
        run(&job).unwrap();
        let whole = corpus.saved(out);
        corpus.remove(out, &SAVED_FILES);
        run(&corpus.resume(data, out)).unwrap();
        assert!(corpus.saved(out) == whole, "{out}");
    }
}

#[test]
fn a_run_keeps_its_precision_unless_it_is_given_another() {
    let corpus = Corpus::new();
    for (out, precision, name) in [("f32", Precision::F32, "f32"), ("bf16", Precision::Bf16, "bf16")] {
        let mut job = corpus.job("text", out, 2);
        job.options.precision = precision;
        run(&job).unwrap();
        assert_eq!(corpus.resume("text", out).prepare(|_| {}).unwrap().device().precision, name);
    }
    let mut job = corpus.resume("text", "f32");
    job.options.precision = Precision::Bf16;
    assert_eq!(job.prepare(|_| {}).unwrap().device().precision, "bf16");
}

#[test]
fn a_rate_that_is_asked_for_is_used_but_a_repeated_request_changes_nothing() {
    let corpus = Corpus::new();
    // The better the model knows its training text, the worse it does on this.
    corpus.write("text/valid.txt", "o1 v3 the s5 s2 o0\n".repeat(5));
    let next_rate = |out: &str, first_lr: Option<f32>, second_lr: Option<f32>| {
        let mut job = corpus.job("text", out, 40);
        job.recipe.lr = first_lr;
        run(&job).unwrap();
        job.resume = true;
        job.recipe.steps = Some(41);
        job.recipe.lr = second_lr;
        let events = watch(&job).1;
        let rate = steps(&events)[0].lr;
        assert!(events.iter().any(|event| matches!(event, &Event::Started { lr, .. } if lr == rate)));
        rate
    };
    let halved = next_rate("omitted", None, None);
    assert!(halved < 0.5, "{halved}");
    assert_eq!(next_rate("repeated", Some(1.0), Some(1.0)), halved);
    assert_eq!(next_rate("asked", None, Some(1.0)), 1.0);
    assert_eq!(next_rate("changed", Some(1.0), Some(0.75)), 0.75);
}

#[test]
fn another_starting_model_and_missing_data_are_refused() {
    let corpus = Corpus::new();
    for (out, seed) in [("base", 1), ("other", 2)] {
        let mut job = corpus.job("text", out, 2);
        job.recipe.seed = Some(seed);
        run(&job).unwrap();
    }
    let mut job = corpus.resume("text", "tuned");
    job.init = Some(corpus.path("base"));
    job.recipe.steps = Some(2);
    run(&job).unwrap();

    let conflict = |job| match run(&job) {
        Err(Error::CannotResume { conflict, .. }) => Some(conflict),
        other => other.map(|_| None).unwrap(),
    };
    let from = |out: &str, init: &str| {
        let mut job = corpus.resume("text", out);
        job.init = Some(corpus.path(init));
        job
    };
    assert_eq!(conflict(from("tuned", "other")), Some(Conflict::Start(Some(corpus.path("base")))));
    assert_eq!(conflict(from("base", "other")), Some(Conflict::Start(None)));
    std::fs::rename(corpus.path("base"), corpus.path("moved")).unwrap();
    assert_eq!([conflict(from("tuned", "base")), conflict(from("tuned", "moved"))], [None, None]);

    let mut without_data = corpus.resume("text", "tuned");
    without_data.data = None;
    assert_eq!(conflict(without_data), Some(Conflict::NoData));
}

#[test]
fn a_finished_run_gets_its_model_back_or_says_that_it_is_lost() {
    let corpus = Corpus::new();
    run(&corpus.job("bare", "last", 9)).unwrap();
    let whole = corpus.saved("last");
    corpus.remove("last", &["model.safetensors"]);
    run(&corpus.resume("bare", "last")).unwrap();
    assert!(corpus.saved("last") == whole);

    corpus.write("text/valid.txt", "o1 v3 the s5 s2 o0\n".repeat(5));
    let best_step = run(&corpus.job("text", "best", 40)).unwrap().summary.model_step;
    assert!(best_step < 40);
    corpus.remove("best", &["model.safetensors"]);
    let (outcome, events) = watch(&corpus.resume("text", "best"));
    assert!(events.iter().any(|event| matches!(event, &Event::ModelLost { step, .. } if step == best_step)));
    let summary = outcome.unwrap().summary;
    assert_eq!((summary.ending, summary.model_step), (Ending::Completed, 40));
    let perplexity = corpus.perplexity("best", "text/valid.txt");
    assert!((summary.valid_perplexity.unwrap() / perplexity - 1.0).abs() < 0.05);

    corpus.write("best/model.safetensors", "half");
    assert!(matches!(run(&corpus.resume("text", "best")), Err(Error::File { .. })));
}

#[test]
fn a_model_that_has_lost_only_a_small_file_keeps_its_weights() {
    let corpus = Corpus::new();
    corpus.write("text/valid.txt", "o1 v3 the s5 s2 o0\n".repeat(5));
    let best_step = run(&corpus.job("text", "run", 40)).unwrap().summary.model_step;
    let whole = corpus.saved("run");
    for name in ["config.json", "vocabulary.json"] {
        corpus.remove("run", &[name]);
        assert_eq!(run(&corpus.resume("text", "run")).unwrap().summary.model_step, best_step);
        assert!(corpus.saved("run") == whole && corpus.path("run").join(name).exists(), "{name}");
    }
}

#[test]
fn an_extension_that_was_killed_before_its_first_checkpoint_is_taken_up_again() {
    let corpus = Corpus::new();
    run(&corpus.job("bare", "run", 10)).unwrap();
    let [model, checkpoint] = corpus.saved("run");
    let mut extension = corpus.resume("bare", "run");
    extension.recipe.steps = Some(20);
    extension.recipe.lr = Some(0.3);
    run(&extension).unwrap();
    let whole = corpus.saved("run");

    corpus.write("run/model.safetensors", model);
    corpus.write("run/checkpoint.safetensors", checkpoint);
    assert_eq!(run(&corpus.resume("bare", "run")).unwrap().summary.resumed_from, Some(10));
    assert!(corpus.saved("run") == whole);
}

#[test]
fn settings_for_text_may_be_repeated_one_by_one_but_not_given_to_a_fine_tuning() {
    let corpus = Corpus::new();
    let mut job = corpus.job("text", "run", 2);
    job.text.tokenizer = Some(TokenizerChoice::Unit(Unit::Chars));
    job.text.max_vocab = Some(12);
    run(&job).unwrap();
    let mut again = corpus.resume("text", "run");
    again.text.max_vocab = Some(12);
    run(&again).unwrap();

    let mut tuning = corpus.plain_job("text", "tuned");
    tuning.init = Some(corpus.path("run"));
    tuning.recipe.steps = Some(1);
    run(&tuning).unwrap();
    again.out = tuning.out;
    assert!(matches!(run(&again), Err(Error::Inapplicable { name: "max_vocab", .. })));
}

#[test]
fn a_limit_that_is_lowered_ends_the_run_with_a_validation() {
    let corpus = Corpus::new();
    let mut job = corpus.job("text", "run", 100);
    let stopped = job.run(|_| std::ops::ControlFlow::Break(())).unwrap().summary;
    assert_eq!((stopped.steps, stopped.valid_perplexity), (1, None));
    job.resume = true;
    job.recipe.steps = Some(1);
    let ended = run(&job).unwrap().summary;
    assert!(ended.ending == Ending::Completed && ended.valid_perplexity.is_some(), "{ended:?}");
}
