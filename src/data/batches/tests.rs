use super::*;
use crate::data::{Dataset, NO_TARGET, PrepareOptions, Vocabulary};
use crate::random::Rng;

fn random_text(rng: &mut Rng, lines: u64, longest: u64) -> String {
    let mut text = String::from("first");
    for _ in 0..lines {
        for _ in 0..rng.below(longest) {
            text += &format!(" w{}", rng.below(50));
        }
        text.push('\n');
    }
    text
}

/// An epoch's batches. The cursor passes through JSON each time, as it would through a checkpoint.
fn epoch_of(batches: &Batches, epoch: u64) -> Vec<Batch> {
    let mut cursor = Cursor::start_of(epoch);
    let mut all = Vec::new();
    while cursor.epoch == epoch {
        assert_eq!(cursor.index, all.len() as u64);
        let mut batch = Batch::new();
        let next = batches.fill(cursor, &mut batch).unwrap();
        cursor = serde_json::from_str(&serde_json::to_string(&next).unwrap()).unwrap();
        all.push(batch);
    }
    assert_eq!(cursor, Cursor::start_of(epoch + 1));
    all
}

/// Calls `check` with the settings, the corpus as ids and an epoch, after checking what holds for every order.
fn for_random_epochs(order_of: fn(usize) -> Order, check: impl Fn(usize, usize, &[u32], &[Batch])) {
    let mut rng = Rng::new(7);
    for case in 0..200 {
        let lines = 1 + rng.below(30);
        let longest = 1 + rng.below(25);
        let text = random_text(&mut rng, lines, longest);
        let dataset = Dataset::from_text(&text, None).unwrap();
        let encode = |line| dataset.vocabulary().encode(line).into_iter().chain([Vocabulary::EOS]);
        let ids: Vec<u32> = text.lines().flat_map(encode).collect();
        let batch_tokens = if case % 10 == 0 { ids.len() } else { 1 + rng.below(60) as usize };
        let setting = 1 + rng.below(12) as usize;
        let batches = Batches::new(dataset.train(), order_of(setting), batch_tokens, case).unwrap();
        let epoch = epoch_of(&batches, case % 3);
        assert_eq!(batches.count(case % 3).unwrap(), epoch.len() as u64);
        assert_eq!(epoch.len() == 1, ids.len() <= batch_tokens);

        let mut times_scored = vec![0; ids.len()];
        for batch in &epoch {
            assert!((1..=batch_tokens).contains(&batch.target_count()));
            for segment in &batch.segments {
                for (position, row) in (segment.position as usize..).zip(segment.rows.clone()) {
                    assert_eq!(batch.inputs[row], position.checked_sub(1).map_or(Vocabulary::EOS, |at| ids[at]));
                    if batch.targets[row] != NO_TARGET {
                        assert_eq!(batch.targets[row], ids[position]);
                        times_scored[position] += 1;
                    }
                }
            }
        }
        assert!(times_scored.iter().all(|&times| times == 1));
        check(setting, batch_tokens, &ids, &epoch);
    }
}

#[test]
fn sentences_are_whole_unless_longer_than_a_batch() {
    for_random_epochs(
        |setting| Order::Sentences { context: setting - 1 },
        |setting, batch_tokens, ids, epoch| {
            for (batch, segment) in epoch.iter().flat_map(|batch| batch.segments.iter().map(move |one| (batch, one))) {
                let context = batch.targets[segment.rows.clone()].iter().filter(|&&id| id == NO_TARGET).count();
                let rows = segment.position as usize..segment.position as usize + segment.rows.len();
                let first = rows.start + context;
                let start = ids[..first].iter().rposition(|&id| id == Vocabulary::EOS).map_or(0, |at| at + 1);
                let end = first + ids[first..].iter().position(|&id| id == Vocabulary::EOS).unwrap() + 1;
                assert_eq!(context, (first - start).min(setting - 1));
                assert!(rows == (start..end) || (end - start > batch_tokens && rows.end <= end));
            }
        },
    );
}

#[test]
fn windows_are_full_but_for_the_last() {
    for_random_epochs(
        |window| Order::Windows { window },
        |window, batch_tokens, ids, epoch| {
            let window = window.min(batch_tokens);
            for segment in epoch.iter().flat_map(|batch| &batch.segments) {
                assert_eq!(segment.position as usize % window, 0);
                assert_eq!(segment.rows.len(), window.min(ids.len() - segment.position as usize));
            }
            assert!(epoch.iter().rev().skip(1).all(|batch| batch.segments.len() == batch_tokens / window));
        },
    );
}

#[test]
fn no_segment_reaches_from_one_record_into_the_next() {
    // Each record has one word of its own, several times and on two lines.
    let record = |index: usize| {
        let line = format!("w{index} ").repeat(1 + index % 9);
        format!("{}\n", serde_json::json!({"text": format!("{line}\n{line}")}))
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, (0..50).map(record).collect::<String>()).unwrap();
    let dataset = Dataset::temporary(&PrepareOptions::new([file.path()]), |_| {}).unwrap();
    for order in [Order::Windows { window: 16 }, Order::Lanes { window: 16 }] {
        let epoch = epoch_of(&Batches::new(dataset.train(), order, 64, 1).unwrap(), 0);
        assert_eq!(epoch.iter().map(Batch::target_count).sum::<usize>() as u64, dataset.train().tokens());
        let mut segments = 0;
        for (batch, segment) in epoch.iter().flat_map(|batch| batch.segments.iter().map(move |one| (batch, one))) {
            let mut ids = [&batch.inputs[segment.rows.clone()], &batch.targets[segment.rows.clone()]].concat();
            ids.retain(|&id| id != Vocabulary::EOS);
            assert!(ids.iter().all(|&id| id == ids[0]), "{ids:?}");
            segments += 1;
        }
        // A line break within a record cuts nothing.
        assert!(segments <= 50 + dataset.train().tokens() / 16);
    }
}

#[test]
fn lanes_continue_from_batch_to_batch() {
    for_random_epochs(
        |window| Order::Lanes { window },
        |window, batch_tokens, _, epoch| {
            for pair in epoch.windows(2) {
                assert_eq!(pair[0].segments.len(), batch_tokens / window.min(batch_tokens));
                assert!(pair[1].segments.len() <= pair[0].segments.len());
                for (before, after) in pair[0].segments.iter().zip(&pair[1].segments) {
                    assert_eq!(after.position, before.position + before.rows.len() as u64);
                }
            }
        },
    );
}

#[test]
fn the_shuffle_depends_on_seed_and_epoch_alone() {
    let dataset = Dataset::from_text(&random_text(&mut Rng::new(1), 100, 10), None).unwrap();
    for order in [Order::Sentences { context: 3 }, Order::Windows { window: 8 }] {
        let epoch = |seed, epoch| epoch_of(&Batches::new(dataset.train(), order, 32, seed).unwrap(), epoch);
        assert_eq!(epoch(1, 1), epoch(1, 1));
        assert_ne!(epoch(1, 1), epoch(2, 1));
        assert_ne!(epoch(1, 1), epoch(1, 2));
    }
}

#[test]
fn the_estimate_for_many_lines_is_close() {
    let dataset = Dataset::from_text(&random_text(&mut Rng::new(1), 2 * MOST_LINES_COUNTED, 6), None).unwrap();
    let batches = Batches::new(dataset.train(), Order::Sentences { context: 0 }, 100, 1).unwrap();
    let ratio = batches.count(0).unwrap() as f64 / epoch_of(&batches, 0).len() as f64;
    assert!((ratio - 1.0).abs() < 0.002, "{ratio}");
}

#[test]
fn bad_settings_and_cursors_are_refused() {
    let dataset = Dataset::from_text("a b\nc d\n", None).unwrap();
    let new = |order, batch_tokens| Batches::new(dataset.train(), order, batch_tokens, 0);
    assert!(new(Order::Windows { window: 0 }, 4).is_err() && new(Order::Lanes { window: 4 }, 0).is_err());
    let start = Cursor::default();
    for (order, cursor) in [
        (Order::Sentences { context: 1 }, Cursor { line: 2, ..start }),
        (Order::Sentences { context: 1 }, Cursor { offset: 3, ..start }),
        (Order::Windows { window: 2 }, Cursor { index: u64::MAX, ..start }),
        (Order::Lanes { window: 2 }, Cursor { index: 2, ..start }),
    ] {
        assert_eq!(new(order, 4).unwrap().fill(cursor, &mut Batch::new()).unwrap_err().to_string(), OUTSIDE);
    }
}
