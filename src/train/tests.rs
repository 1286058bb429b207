use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use serde_json::Value;

use super::checkpoint::CHECKPOINT;
use super::fit::{Needs, check_fit};
use super::parts::Divider;
use super::policy::MOST_BAD_STEPS_IN_A_ROW;
use super::*;
use crate::backend::Room;
use crate::data::{Batch, Batches, Cursor, Dataset, Mode, NO_TARGET, SplitName, Vocabulary};
use crate::random::Rng;
use crate::{Config, Device, Error, Layers, Model, Options, Precision, Remedy, Result, Scoring};

/// Random words, so a model soon overfits and validation stops improving. An epoch is about 5 steps.
fn dataset(validates: bool) -> Dataset {
    let mut rng = Rng::new(7);
    let mut text = |lines| -> String {
        let mut line = || (0..3 + rng.below(9)).map(|_| format!("w{} ", rng.below(12))).collect::<String>() + "\n";
        (0..lines).map(|_| line()).collect()
    };
    Dataset::from_text(&text(25), Some(text(10).as_str()).filter(|_| validates)).unwrap()
}

fn options() -> Options {
    Options { device: Device::Cpu, precision: Precision::F32, threads: Some(1), ..Options::default() }
}

fn model(dataset: &Dataset, layers: Layers) -> Model {
    let config = Config { embed: 8, layers, ..Config::preset("tiny").unwrap() };
    let mut model = Model::new(config, dataset.vocabulary().clone(), &options()).unwrap();
    model.engine().initialize(1, 0.1).unwrap();
    model
}

fn gcnn() -> Layers {
    "[(16,3)]*2".parse().unwrap()
}

fn lstm() -> Layers {
    Layers::Lstm(vec![16])
}

fn recipe(mode: Mode) -> Recipe {
    Recipe {
        mode,
        window: 16,
        batch_tokens: 48,
        epochs: Some(6),
        clip: 1.0,
        dropout: 0.1,
        log_every: 1,
        ..Recipe::default()
    }
}

fn train(folder: &Path, model: &mut Model, dataset: &Dataset, recipe: &Recipe) -> Result<(Summary, Vec<Event>)> {
    let mut events = Vec::new();
    let summary = Run::resume(folder)?.train(model, dataset, recipe, |event| {
        events.push(*event);
        ControlFlow::Continue(())
    })?;
    Ok((summary, events))
}

fn steps(events: &[Event]) -> Vec<StepMetrics> {
    events.iter().filter_map(|event| if let Event::Stepped(step) = event { Some(*step) } else { None }).collect()
}

fn validations(events: &[Event]) -> Vec<Validation> {
    events.iter().filter_map(|event| if let Event::Validated(found) = event { Some(*found) } else { None }).collect()
}

/// All of a run but its speeds.
fn contents(folder: &Path) -> (Vec<Value>, [Vec<u8>; 3]) {
    let metrics = fs::read_to_string(folder.join("metrics.jsonl")).unwrap();
    let mut records: Vec<Value> = metrics.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    records.iter_mut().for_each(|record| record["tokens_per_second"] = Value::Null);
    (records, [CHECKPOINT, "model.safetensors", "loss.svg"].map(|name| fs::read(folder.join(name)).unwrap()))
}

#[test]
fn the_rate_of_arithmetic_is_that_of_the_tokens() {
    let folder = tempfile::tempdir().unwrap();
    let dataset = dataset(false);
    let recipe = Recipe { log_every: 4, ..recipe(Mode::Stream) };
    let (_, events) = train(folder.path(), &mut model(&dataset, lstm()), &dataset, &recipe).unwrap();
    // Four gates of 16 on 8 inputs and 16 states, back to the embedding's width, then 16 words.
    let multiply_adds = f64::from(4 * 16 * (8 + 16) + 16 * 8 + 8 * 16);
    for step in steps(&events) {
        assert!((step.tflops * 1e12 / step.tokens_per_second - 3.0 * 2.0 * multiply_adds).abs() < 1e-3, "{step:?}");
    }
}

#[test]
fn a_step_in_flight_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let dataset = dataset(false);
    let recipe = recipe(Mode::Sentence);
    let mut trained = model(&dataset, gcnn());
    let mut plain = model(&dataset, gcnn());
    let (summary, events) = train(folder.path(), &mut trained, &dataset, &recipe).unwrap();

    let batches = Batches::new(dataset.train(), recipe.order(plain.engine().network()), 48, recipe.seed).unwrap();
    let mut cursor = Cursor::default();
    let mut batch = Batch::new();
    let mut expected = Vec::new();
    while cursor.epoch < 6 {
        cursor = batches.fill(cursor, &mut batch).unwrap();
        let report = plain.engine().step(&batch, &recipe.step(recipe.lr)).unwrap();
        expected.push((expected.len() as u64 + 1, report.loss, report.grad_norm));
    }
    assert_eq!(steps(&events).iter().map(|step| (step.step, step.loss, step.grad_norm)).collect::<Vec<_>>(), expected);
    assert_eq!((summary.model_step, summary.valid_perplexity), (expected.len() as u64, None));
    let mut saved = Model::load(folder.path(), &options()).unwrap();
    for (name, _) in plain.engine().network().parameters() {
        assert_eq!(saved.engine().parameter(&name).unwrap(), plain.engine().parameter(&name).unwrap(), "{name}");
    }
}

fn assert_that_interruptions_change_nothing(layers: &Layers, recipe: &Recipe) {
    let scratch = tempfile::tempdir().unwrap();
    let dataset = dataset(true);
    let [whole, broken] = ["whole/run", "broken/run"].map(|name| scratch.path().join(name));
    train(&whole, &mut model(&dataset, layers.clone()), &dataset, recipe).unwrap();
    let mut sessions = 0;
    loop {
        sessions += 1;
        let stop = |event: &Event| match event {
            Event::Stepped(_) => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        };
        let summary = Run::resume(&broken).unwrap().train(&mut model(&dataset, layers.clone()), &dataset, recipe, stop);
        if summary.unwrap().ending != Ending::Interrupted {
            break;
        }
    }
    assert!(sessions > 8, "{sessions}");
    assert!(contents(&whole) == contents(&broken), "{layers}, {recipe:?}");
}

#[test]
fn an_interrupted_run_ends_with_the_same_bits() {
    let cosine = Recipe { schedule: Schedule::Cosine, warmup: 4, valid_every: Some(7), ..recipe(Mode::Sentence) };
    assert_that_interruptions_change_nothing(&gcnn(), &recipe(Mode::Stream));
    assert_that_interruptions_change_nothing(&gcnn(), &cosine);
    assert_that_interruptions_change_nothing(&lstm(), &recipe(Mode::Sentence));
}

#[test]
fn an_interrupted_run_keeps_its_lanes() {
    assert_that_interruptions_change_nothing(&lstm(), &recipe(Mode::Stream));
}

#[test]
fn a_lane_carries_its_state_through_an_epoch_and_no_further() {
    let folder = tempfile::tempdir().unwrap();
    let dataset = dataset(false);
    let mut model = model(&dataset, lstm());
    let tokens = dataset.train().tokens();
    let one_lane =
        Recipe { window: 1, batch_tokens: 1, epochs: Some(2), lr: 0.0, dropout: 0.0, ..recipe(Mode::Stream) };
    let losses = steps(&train(folder.path(), &mut model, &dataset, &one_lane).unwrap().1);
    let ids = dataset.train().ids(0..tokens).unwrap();
    let mut whole = Batch::new();
    whole.push(&[&[Vocabulary::EOS], &ids[..ids.len() - 1]].concat(), ids).unwrap();
    let logprobs = model.engine().score(&whole).unwrap();
    assert_eq!(losses.len(), 2 * logprobs.len());
    for (step, &logprob) in losses.iter().zip(logprobs.iter().cycle()) {
        assert!((step.loss + f64::from(logprob)).abs() < 1e-5, "{step:?}, {logprob}");
    }
}

#[test]
fn the_best_model_is_kept_while_the_rate_halves_and_patience_runs_out() {
    let folder = tempfile::tempdir().unwrap();
    let dataset = dataset(true);
    let recipe = Recipe { epochs: Some(100), patience: Some(3), ..recipe(Mode::Stream) };
    let (summary, events) = train(folder.path(), &mut model(&dataset, gcnn()), &dataset, &recipe).unwrap();
    let steps = steps(&events);
    let validations = validations(&events);
    let best = validations.iter().min_by(|a, b| a.valid_loss.total_cmp(&b.valid_loss)).unwrap();
    assert_eq!((summary.ending, validations.len() as u64), (Ending::NoImprovement, best.epoch + 3));
    assert_eq!((summary.model_step, summary.valid_perplexity), (best.step, Some(best.valid_perplexity)));
    assert_eq!(steps.last().unwrap().lr, steps[best.step as usize].lr / 4.0);

    let saved = Model::load(folder.path(), &options()).unwrap();
    let scoring = Scoring { mode: saved.mode(), ..Scoring::default() };
    assert_eq!(saved.evaluate(dataset.split(SplitName::Valid).unwrap(), &scoring).unwrap().loss, best.valid_loss);
}

#[test]
fn the_validation_at_a_runs_end_does_not_steer_its_extension() {
    let scratch = tempfile::tempdir().unwrap();
    let dataset = dataset(true);
    let losses = |name: &str, ends: &[u64]| -> Vec<(f64, f32)> {
        let session = |&end: &u64| {
            let recipe = Recipe { epochs: None, steps: Some(end), ..recipe(Mode::Stream) };
            steps(&train(&scratch.path().join(name), &mut model(&dataset, gcnn()), &dataset, &recipe).unwrap().1)
        };
        ends.iter().flat_map(session).map(|step| (step.loss, step.lr)).collect()
    };
    assert_eq!(losses("extended", &[3, 17, 18, 19, 24]), losses("whole", &[24]));
}

#[test]
fn a_run_that_was_killed_in_its_first_save_gets_its_model() {
    let folder = tempfile::tempdir().unwrap();
    let dataset = dataset(true);
    let recipe = Recipe { steps: Some(2), ..recipe(Mode::Stream) };
    let (first, _) = train(folder.path(), &mut model(&dataset, gcnn()), &dataset, &recipe).unwrap();
    let whole = contents(folder.path());
    for name in ["config.json", "model.safetensors"] {
        fs::remove_file(folder.path().join(name)).unwrap();
    }
    let (second, events) = train(folder.path(), &mut model(&dataset, gcnn()), &dataset, &recipe).unwrap();
    assert_eq!((second, events), (Summary { resumed_from: Some(2), ..first }, vec![]));
    assert!(contents(folder.path()) == whole);
}

#[test]
fn weights_that_are_not_finite_stop_training_and_are_never_saved() {
    let scratch = tempfile::tempdir().unwrap();
    let dataset = dataset(false);
    let mut model = model(&dataset, gcnn());
    let mut table = model.engine().parameter("decoder.embed_tokens.weight").unwrap();
    table.values.fill(f32::NAN);
    model.engine().set_parameter("decoder.embed_tokens.weight", &table).unwrap();

    let long = Recipe { valid_every: Some(100), ..recipe(Mode::Stream) };
    let error = train(&scratch.path().join("long"), &mut model, &dataset, &long).unwrap_err();
    assert!(matches!(error, Error::Diverged { step: 16, saved_step: None, .. }), "{error}");
    let short = Recipe { steps: Some(3), ..long };
    let error = train(&scratch.path().join("short"), &mut model, &dataset, &short).unwrap_err();
    assert!(matches!(error, Error::Diverged { step: 3, .. }), "{error}");
    assert!(["long", "short"].iter().all(|run| !scratch.path().join(run).join(CHECKPOINT).exists()));
}

#[test]
fn a_run_of_skipped_steps_stops_training_between_two_milestones() {
    let folder = tempfile::tempdir().unwrap();
    let dataset = dataset(false);
    let sound = Recipe { epochs: None, steps: Some(32), valid_every: Some(100), ..recipe(Mode::Stream) };
    train(folder.path(), &mut model(&dataset, gcnn()), &dataset, &sound).unwrap();
    let overflowing = Recipe { steps: Some(100), lr: f32::MAX, clip: 0.0, weight_decay: 1.0, ..sound };
    let error = train(folder.path(), &mut model(&dataset, gcnn()), &dataset, &overflowing).unwrap_err();
    assert!(matches!(error, Error::Diverged { step: 50..60, saved_step: Some(32), .. }), "{error}");
    assert!(error.to_string().contains(&format!("for {MOST_BAD_STEPS_IN_A_ROW} steps in a row")), "{error}");
}

#[test]
fn a_folder_takes_one_run_at_a_time_and_an_unused_one_vanishes() {
    let scratch = tempfile::tempdir().unwrap();
    let parent = scratch.path().join("runs");
    let first = Run::create_numbered(&parent).unwrap();
    let second = Run::create_numbered(&parent).unwrap();
    assert_eq!([first.folder(), second.folder()], [parent.join("1"), parent.join("2")]);
    assert!(Run::resume(first.folder()).unwrap_err().to_string().contains("another job is training into it"));
    drop((second, first));
    assert!(!parent.exists());
}

#[test]
fn accumulated_passes_follow_one_pass() {
    let dataset = dataset(true);
    // The last has lines that are longer than a batch, which start with rows that are only context.
    let short = Recipe { batch_tokens: 5, steps: Some(12), ..recipe(Mode::Sentence) };
    for recipe in [recipe(Mode::Stream), recipe(Mode::Sentence), short] {
        for layers in [gcnn(), lstm()] {
            let run = |accumulate| {
                let recipe = Recipe { accumulate, epochs: Some(2), lr: 0.3, momentum: 0.5, ..recipe };
                let folder = tempfile::tempdir().unwrap();
                let mut model = model(&dataset, layers.clone());
                steps(&train(folder.path(), &mut model, &dataset, &recipe).unwrap().1)
            };
            let whole = run(1);
            for parts in [2, 7, usize::MAX].map(run) {
                assert_eq!(parts.len(), whole.len());
                for (part, whole) in parts.iter().zip(&whole) {
                    let error = (part.loss - whole.loss).abs() + (part.grad_norm - whole.grad_norm).abs();
                    assert!(error < 1e-4, "{layers}, {recipe:?}: {part:?} against {whole:?}");
                }
            }
        }
    }
}

#[test]
fn every_target_is_in_one_part_and_every_lane_stays_with_its_rank() {
    let dataset = dataset(false);
    let scored = |batch: &Batch| -> Vec<(u64, u32)> {
        let rows = batch.segments.iter().flat_map(|segment| (segment.position..).zip(segment.rows.clone()));
        rows.map(|(position, row)| (position, batch.targets[row])).filter(|row| row.1 != NO_TARGET).collect()
    };
    for (layers, mode) in
        [(gcnn(), Mode::Stream), (gcnn(), Mode::Sentence), (lstm(), Mode::Stream), (lstm(), Mode::Sentence)]
    {
        let mut model = model(&dataset, layers);
        let network = model.engine().network();
        let order = Recipe { window: 7, ..recipe(mode) }.order(network);
        let batches = Batches::new(dataset.train(), order, 48, 1).unwrap();
        for (ranks, accumulate) in [(2, 1), (3, 2), (4, 5), (60, 2)] {
            let divider = Divider::new(network, &batches, order, ranks, accumulate).unwrap();
            let mut cursor = Cursor::default();
            let mut batch = Batch::new();
            let mut part = Batch::new();
            while cursor.epoch == 0 {
                cursor = batches.fill(cursor, &mut batch).unwrap();
                let mut found = Vec::new();
                for rank in 0..ranks {
                    let mut segments = Vec::new();
                    for pass in 0..divider.passes(&batch) {
                        segments.extend(divider.fill(&batch, rank, pass, &mut part));
                        found.extend(scored(&part));
                    }
                    if network.has_time_steps() && mode == Mode::Stream {
                        assert_eq!(segments, Vec::from_iter(divider.lanes_of(rank, batch.segments.len())));
                    }
                }
                assert_eq!(found, scored(&batch), "{order:?}, {divider:?}");
            }
        }
    }
}

#[test]
fn shares_of_a_validation_add_up_to_the_whole() {
    let dataset = dataset(true);
    let model = model(&dataset, "[(16,5)]*3".parse().unwrap());
    let split = dataset.split(SplitName::Valid).unwrap();
    for mode in [Mode::Sentence, Mode::Stream] {
        let scoring = Scoring { mode, ..Scoring::default() };
        let whole = model.evaluate(split, &scoring).unwrap();
        let evaluate = |lines| model.evaluate_lines(split, lines, &scoring, &mut |_| ControlFlow::Continue(()));
        let shares = [0..1, 1..6, 6..10].map(|lines| evaluate(lines).unwrap().unwrap());
        assert_eq!(shares.iter().map(|share| share.tokens).sum::<u64>(), whole.tokens);
        let sum: f64 = shares.iter().map(|share| share.loss * share.tokens as f64).sum();
        assert!((sum - whole.loss * whole.tokens as f64).abs() < 1e-4, "{mode}");
    }
}

#[test]
fn the_memory_that_is_foreseen_is_what_training_takes_and_the_advice_fits() {
    let dataset = Dataset::from_text(&"a b c d e f g\n".repeat(1024), None).unwrap();
    let recipe = Recipe { batch_tokens: 8192, steps: Some(2), ..recipe(Mode::Stream) };
    for layers in ["[(160,3)]*4".parse().unwrap(), Layers::Lstm(vec![160, 160])] {
        let mut room = Room::of(&options()).unwrap();
        let mut model = model(&dataset, layers);
        let network = model.engine().network().clone();
        let foreseen = Needs::new(&room, &network, &dataset, &recipe, 1).unwrap().bytes(1);
        train(tempfile::tempdir().unwrap().path(), &mut model, &dataset, &recipe).unwrap();
        let taken = model.engine().peak_bytes();
        assert!((0.8..1.25).contains(&(foreseen as f64 / taken as f64)), "{foreseen} against {taken}");

        room.free_bytes = foreseen / 2;
        let error = check_fit(&room, &network, &dataset, &recipe, 1).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { remedy: Remedy::Accumulate(4), .. }), "{error}");
        check_fit(&room, &network, &dataset, &Recipe { accumulate: 4, ..recipe }, 1).unwrap();
        check_fit(&room, &network, &dataset, &recipe, 4).unwrap();
    }
}

#[test]
fn validation_takes_batches_that_fit_where_training_does() {
    let network = model(&dataset(false), "[(16,6)]".parse().unwrap()).network();
    let tokens = |mode, batch_tokens, accumulate, ranks| {
        validation::batch_tokens(&network, &Recipe { batch_tokens, accumulate, ..recipe(mode) }, ranks)
    };
    assert_eq!([tokens(Mode::Stream, 4096, 1, 1), tokens(Mode::Stream, 4096, 2, 2)], [4096, 1024]);
    // A line of one token takes six rows on a GPU.
    assert_eq!(tokens(Mode::Sentence, 6000, 1, 1), 1000);
    assert_eq!([tokens(Mode::Stream, 1, 1, 1), tokens(Mode::Stream, 1 << 20, 1, 1)], [256, 16_000]);
}
