//! No divergence, interruption or error loses work.

use std::fs;
use std::ops::ControlFlow;

use gcnn::data::{Dataset, PrepareOptions};
use gcnn::train::{Ending, Event};
use gcnn::{Error, Occupant};

use crate::corpus::{Corpus, lines, run, steps, watch};

#[test]
fn a_resume_that_diverges_leaves_the_run_as_it_was() {
    let corpus = Corpus::new();
    for data in ["bare", "text"] {
        let out = format!("{data}-run");
        run(&corpus.job(data, &out, 100)).unwrap();
        let files = || (corpus.saved(&out), fs::read(corpus.path(&out).join("recipe.json")).unwrap());
        let before = files();
        // The last diverges in the very update that ends the run, which no step's loss would show.
        for (lr, last_step) in [(50.0, 200), (1e30, 200), (1e4, 101)] {
            let mut job = corpus.resume(data, &out);
            job.recipe.lr = Some(lr);
            job.recipe.steps = Some(last_step);
            let error = run(&job).unwrap_err();
            assert!(matches!(error, Error::Diverged { lr: rate, saved_step: Some(100), .. } if rate == lr), "{error}");
            assert!(files() == before, "{data}, {lr}");
        }
    }
}

#[test]
fn a_new_run_that_is_worse_than_guessing_fails_early_and_saves_nothing() {
    let corpus = Corpus::new();
    let mut job = corpus.job("bare", "run", 100_000);
    job.recipe.lr = Some(100.0);
    let error = run(&job).unwrap_err();
    assert!(matches!(error, Error::Diverged { step: ..200, saved_step: None, .. }), "{error}");
    assert!(!corpus.path("run/model.safetensors").exists() && !corpus.path("run/checkpoint.safetensors").exists());
}

#[test]
fn a_model_that_learns_its_text_by_heart_has_not_diverged() {
    let corpus = Corpus::new();
    corpus.write("text/valid.txt", "o1 v3 the s5 s2 o0\n".repeat(5));
    let (outcome, events) = watch(&corpus.job("text", "run", 120));
    let last = events.iter().rev().find_map(|event| if let Event::Validated(last) = event { Some(last) } else { None });
    // There are 22 words.
    assert!(last.unwrap().valid_perplexity > 100.0, "{last:?}");
    assert_eq!(outcome.unwrap().summary.ending, Ending::Completed);
}

#[test]
fn a_stop_during_validation_saves_at_once_and_the_validation_is_made_up() {
    let corpus = Corpus::new();
    corpus.write("text/valid.txt", lines(100..400));
    run(&corpus.job("text", "whole", 16)).unwrap();
    let mut job = corpus.job("text", "broken", 16);
    job.resume = true;
    for step in [8, 16] {
        let mut last_step = 0;
        let mut batches = 0;
        let outcome = job.run(|event| {
            match event {
                Event::Stepped(stepped) => last_step = stepped.step,
                Event::Validating { .. } if last_step == step => batches += 1,
                _ => {}
            }
            if batches > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let summary = outcome.unwrap().summary;
        assert_eq!((summary.ending, summary.steps, batches), (Ending::Interrupted, step, 1));
    }
    assert_eq!(run(&job).unwrap().summary.ending, Ending::Completed);
    assert!(corpus.saved("whole") == corpus.saved("broken"));
}

#[test]
fn an_error_in_mid_run_saves_the_last_step_first() {
    let corpus = Corpus::new();
    run(&corpus.job("text", "whole", 20)).unwrap();
    // A folder in the curve's place makes the first validation's plot fail.
    let mut job = corpus.job("text", "broken", 20);
    let mut rescued = None;
    let failed = job.run(|event| {
        match event {
            Event::Started { .. } => fs::create_dir(corpus.path("broken/loss.svg")).unwrap(),
            Event::Rescued { step, .. } => rescued = Some(*step),
            _ => {}
        }
        ControlFlow::Continue(())
    });
    assert!(matches!(failed, Err(Error::Io { .. })), "{failed:?}");
    assert_eq!(rescued, Some(8));

    fs::remove_dir(corpus.path("broken/loss.svg")).unwrap();
    job.resume = true;
    assert_eq!(run(&job).unwrap().summary.resumed_from, Some(8));
    assert!(corpus.saved("whole") == corpus.saved("broken"));
}

/// A shard of this size is checked a block at a time, as training comes to each.
#[test]
fn a_damaged_block_of_a_large_shard_costs_no_step() {
    let corpus = Corpus::new();
    corpus.write("large.txt", format!("{}\n", "a b c d ".repeat(128)).repeat(33_000));
    Dataset::prepare(&PrepareOptions::new([corpus.path("large.txt")]), corpus.path("data"), |_| {}).unwrap();
    let mut shard = fs::read(corpus.path("data/train.shard")).unwrap();
    let middle = shard.len() / 2;
    shard[middle] ^= 1;
    corpus.write("data/train.shard", shard);

    let mut job = corpus.job("data", "run", 1_000_000);
    job.recipe.window = Some(64);
    let (failed, events) = watch(&job);
    assert!(matches!(&failed, Err(Error::File { path, .. }) if path.ends_with("train.shard")), "{failed:?}");
    let last_step = steps(&events).last().unwrap().step;
    assert!(matches!(events.last(), Some(&Event::Rescued { step, .. }) if step == last_step), "{:?}", events.last());
    assert!(corpus.perplexity("run", "bare/train.txt").is_finite());
}

#[cfg(unix)]
#[test]
fn a_shard_that_is_cut_short_during_training_is_named() {
    let corpus = Corpus::new();
    Dataset::prepare(&PrepareOptions::for_path(corpus.path("text")).unwrap(), corpus.path("data"), |_| {}).unwrap();
    let failed = corpus.job("data", "run", 100).run(|event| {
        if matches!(event, Event::Stepped(_)) {
            corpus.write("data/train.shard", "");
        }
        ControlFlow::Continue(())
    });
    assert!(matches!(&failed, Err(Error::File { path, .. }) if path.ends_with("train.shard")), "{failed:?}");
}

#[test]
fn another_programs_weights_are_not_written_over() {
    let corpus = Corpus::new();
    corpus.write("theirs/model.safetensors", "not ours");
    let mut job = corpus.job("text", "theirs", 2);
    for resume in [false, true] {
        job.resume = resume;
        let error = run(&job).unwrap_err();
        assert!(matches!(error, Error::Occupied { occupant: Occupant::File("model.safetensors"), .. }), "{error}");
    }
    run(&corpus.job("text", "ours", 2)).unwrap();
    let model = gcnn::Model::load(corpus.path("ours"), &job.options).unwrap();
    assert!(matches!(model.save(corpus.path("theirs")), Err(Error::Occupied { .. })));
    assert_eq!(fs::read(corpus.path("theirs/model.safetensors")).unwrap(), b"not ours");
}

#[test]
fn training_stops_when_the_rate_can_no_longer_matter() {
    let corpus = Corpus::new();
    let mut job = corpus.job("text", "run", 400);
    job.recipe.valid_every = Some(1);
    // Without a rate no validation improves on the first.
    job.recipe.lr = Some(0.0);
    let summary = run(&job).unwrap().summary;
    assert_eq!((summary.ending, summary.steps), (Ending::RateVanished, 21));

    job.resume = true;
    assert_eq!(run(&job).unwrap().summary.steps, 21);
    job.recipe.lr = Some(0.5);
    job.recipe.steps = Some(23);
    assert_eq!(steps(&watch(&job).1)[0].lr, 0.5);
}

#[test]
fn an_error_names_its_operation_and_what_was_expected_but_no_flag() {
    let corpus = Corpus::new();
    let mut job = corpus.job("text", "run", 2);
    job.recipe.batch_tokens = Some(0);
    let error = run(&job).unwrap_err();
    assert!(matches!(error, Error::Setting { name: "batch_tokens", .. }));
    assert_eq!(error.to_string(), "training: batch_tokens must be at least 1, not 0");
    assert!(!corpus.path("run").exists());
}

/// Each step only shrinks the weights, so the run sinks towards guessing.
#[test]
fn a_run_that_worsens_in_small_pieces_keeps_its_model_and_is_stopped() {
    let corpus = Corpus::new();
    run(&corpus.job("bare", "run", 128)).unwrap();
    let good = corpus.perplexity("run", "bare/train.txt");
    let mut job = corpus.resume("bare", "run");
    job.recipe.momentum = Some(0.0);
    job.recipe.clip = Some(1e-9);
    job.recipe.weight_decay = Some(0.02);
    let mut model_lagged = false;
    let error = (129..400).find_map(|last_step| {
        job.recipe.steps = Some(last_step);
        run(&job).map(|outcome| model_lagged |= outcome.summary.model_step < last_step).err()
    });
    assert!(matches!(error, Some(Error::Diverged { .. })) && model_lagged, "{error:?}");
    assert!(corpus.perplexity("run", "bare/train.txt") < 2.0 * good);

    // An interruption is no verdict: it drops the unsound step, and the run can go on.
    let before = corpus.saved("run");
    job.recipe.steps = Some(1000);
    let summary = job.run(|_| ControlFlow::Break(())).unwrap().summary;
    assert_eq!((summary.ending, Some(summary.steps)), (Ending::Interrupted, summary.resumed_from));
    assert!(corpus.saved("run") == before);
}
