//! A small corpus to train on, and what a run's folder holds afterwards.

use std::collections::BTreeMap;
use std::process::Child;
use std::time::Duration;
use std::{fs, thread};

use serde_json::Value;

use crate::scratch::Scratch;

/// An epoch of `text` is 8 steps.
pub const QUICK: &str =
    "--preset small --embed 8 --layers [(16,3)]*2 --window 16 --batch-tokens 64 --log-every 1 --threads 1 --json";

/// With a folder `text` of 100 training lines and 20 for validation.
pub fn scratch() -> Scratch {
    let line = |index: usize| format!("the s{} v{} o{}\n", index % 7, index % 7, index * index % 5);
    let scratch = Scratch::new();
    scratch.write("text/train.txt", (0..100).map(line).collect::<String>());
    scratch.write("text/valid.txt", (100..120).map(line).collect::<String>());
    scratch
}

pub fn metrics(scratch: &Scratch, run: &str) -> Vec<Value> {
    let text = String::from_utf8(scratch.read(&format!("{run}/metrics.jsonl"))).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Each file's bytes and time of change.
pub fn snapshot(scratch: &Scratch, folder: &str) -> BTreeMap<String, (Vec<u8>, std::time::SystemTime)> {
    let file = |entry: fs::DirEntry| {
        let changed = entry.metadata().unwrap().modified().unwrap();
        (entry.file_name().into_string().unwrap(), (fs::read(entry.path()).unwrap(), changed))
    };
    fs::read_dir(scratch.path(folder)).unwrap().flatten().map(file).collect()
}

#[track_caller]
pub fn assert_same_run(scratch: &Scratch, [first, second]: [&str; 2]) {
    let [first, second] = [first, second].map(|run| {
        let mut lines = metrics(scratch, run);
        lines.iter_mut().for_each(|line| line["tokens_per_second"] = Value::Null);
        let holds_times = |name: &str| ["metrics.jsonl", "result.json"].contains(&name) || name.contains("tfevents");
        let mut files = snapshot(scratch, run);
        files.retain(|name, _| !holds_times(name));
        let plot = String::from_utf8(files.remove("loss.svg").unwrap().0).unwrap().replace(&format!("Run {run}"), "");
        (lines, (plot, files.into_iter().map(|(name, (bytes, _))| (name, bytes)).collect::<Vec<_>>()))
    });
    assert_eq!(first.0, second.0);
    assert!(first.1 == second.1, "the files differ");
}

/// Waits until `run` has logged a step. `process` must not end first.
#[cfg_attr(not(unix), allow(dead_code, reason = "only tests that send signals wait"))]
pub fn await_a_step(scratch: &Scratch, run: &str, process: &mut Child) {
    while fs::metadata(scratch.path(&format!("{run}/metrics.jsonl"))).map_or(0, |file| file.len()) == 0 {
        assert_eq!(process.try_wait().unwrap(), None);
        thread::sleep(Duration::from_millis(1));
    }
}
