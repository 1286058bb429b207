//! The main job, `gcnn tune`, and the commands that follow its table, as real processes on the first GPU.
//!
//! Run them with `cargo test --test tuning -- --ignored`.

#[expect(dead_code, reason = "the command line's own tests use the rest")]
#[path = "cli/scratch.rs"]
mod scratch;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use scratch::{Outcome, Scratch, assert_close, fixture};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

/// Its last layer is wide enough to give the tail Hopper's own kernels.
const SHAPE: &str = "--preset small --embed 32 --layers [(32,3),(320,1)] --cutoffs 24";
const RECIPE: &str = "--batch-tokens 128 --window 32 --lr 0.5 --momentum 0.5 --clip 1 --log-every 1 --json";

fn on_gpu(scratch: &Scratch, arguments: &str) -> Command {
    let mut command = scratch.command(arguments);
    match env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(devices) => command.env("CUDA_VISIBLE_DEVICES", devices),
        None => command.env_remove("CUDA_VISIBLE_DEVICES"),
    };
    command
}

fn run(scratch: &Scratch, arguments: &str) -> Outcome {
    on_gpu(scratch, arguments).output().unwrap().into()
}

/// The first lines of Penn Treebank if `GCNN_SHARED` has it, and otherwise a fixture's text.
fn corpus() -> Scratch {
    let treebank = env::var_os("GCNN_SHARED").map(|shared| Path::new(&shared).join("data/ptb"));
    let scratch = Scratch::new();
    for (split, lines) in [("train", 40), ("valid", 4), ("test", 8)] {
        let name = format!("{split}.txt");
        let source: PathBuf = treebank.as_ref().map_or(fixture("fairseq/adaptive/text.txt"), |ptb| ptb.join(&name));
        let text = fs::read_to_string(source).unwrap();
        scratch.write(&format!("text/{name}"), text.split_inclusive('\n').take(lines).collect::<String>());
    }
    scratch.run("prepare --train text/train.txt --valid text/valid.txt --out data").succeeded();
    scratch
}

/// Writes `table` with each launch changed, and with the hash that its new content has.
fn write_changed(scratch: &Scratch, name: &str, mut table: Value, change: impl Fn(&mut Value)) {
    change(&mut table);
    let content: Value =
        ["card", "build", "plans", "launches"].into_iter().map(|key| (key, table[key].clone())).collect();
    table["hash"] = format!("{:016x}", xxh3_64(content.to_string().as_bytes())).into();
    scratch.write(name, table.to_string());
}

fn pick_everywhere(table: &mut Value, variant: &str) {
    let launches = table["launches"].as_array_mut().unwrap().iter_mut();
    for launch in launches.filter(|launch| !launch["kernel"].as_str().unwrap().contains("tail")) {
        launch["variant"] = variant.into();
    }
}

fn losses(scratch: &Scratch, run: &str) -> Value {
    let metrics = String::from_utf8(scratch.read(&format!("{run}/metrics.jsonl"))).unwrap();
    let lines = metrics.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter_map(|line| line.get("loss").or(line.get("valid_loss")).cloned()).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn the_default_recipe_trains_evaluates_and_scores_as_on_the_cpu() {
    let scratch = corpus();
    let train = "train text --epochs 4 --log-every 1";
    scratch.run(&format!("{train} --out cpu")).succeeded();
    assert!(run(&scratch, &format!("{train} --out gpu --device cuda")).succeeded().stderr.contains("muon"));
    the_runs_agree(&scratch, "--device cuda");
}

/// Tuning is the slow part, so one table serves all that is asked of it.
#[test]
#[ignore = "needs a GPU"]
fn a_tuned_job_agrees_with_the_cpu_and_keeps_its_table() {
    let scratch = corpus();
    scratch.run(&format!("train data --out cpu {SHAPE} {RECIPE} --steps 4")).succeeded();
    let tuned = run(&scratch, "tune cpu --batch 4 --length 32 --device cuda --out table.json --json").record();
    let table = scratch.json("table.json");
    assert_eq!((&table["hash"], &table["card"]["name"]), (&tuned["hash"], &tuned["device_name"]));
    assert_eq!((&table["version"], &table["build"]["commit"]), (&json!(1), &tuned["commit"]));
    every_variant_was_tried(&tuned);

    the_job_agrees_with_the_cpu(&scratch, "table.json");
    a_run_keeps_its_table(&scratch, &table);
    the_plan_follows_the_table(&scratch, &table);
    a_wrong_table_is_refused(&scratch, &table);
}

fn every_variant_was_tried(tuned: &Value) {
    let is_hopper = tuned["kernels"] == "hopper";
    for findings in tuned["findings"].as_array().unwrap() {
        let launches = findings["launches"].as_array().unwrap();
        assert!(launches.len() >= 6, "{findings}");
        for launch in launches {
            let trials = launch["trials"].as_array().unwrap();
            assert!(trials.iter().all(|trial| trial["error"].as_f64().is_some_and(|error| error > 0.0 && error < 0.1)));
            let variants: std::collections::BTreeSet<_> =
                trials.iter().map(|trial| trial["variant"].as_str()).collect();
            let kernel = launch["kernel"].as_str().unwrap();
            // A product has at least the portable tiles, and on Hopper some of its own. A narrow tail has one of each.
            let family = |prefix: &str| variants.iter().filter(|name| name.unwrap().starts_with(prefix)).count();
            let least = if kernel.contains("tail") { 1 } else { 3 };
            assert!(family("sm80") >= least && (!is_hopper || family("sm90") >= least), "{launch}");
        }
    }
}

fn the_job_agrees_with_the_cpu(scratch: &Scratch, table: &str) {
    let tuned = format!("--device cuda --tuning {table}");
    run(scratch, &format!("train data --out gpu {SHAPE} {RECIPE} --steps 4 {tuned}")).succeeded();
    the_runs_agree(scratch, &tuned);
}

fn the_runs_agree(scratch: &Scratch, device: &str) {
    assert_close(&losses(scratch, "gpu"), &losses(scratch, "cpu"), 0.01);

    // The batches are small, so that several are in flight.
    let eval = "text/test.txt --batch-tokens 100 --json";
    let on_the_gpu = run(scratch, &format!("eval gpu {eval} {device}")).record();
    assert_close(&on_the_gpu["loss"], &scratch.run(&format!("eval cpu {eval}")).record()["loss"], 0.01);
    let scores = |outcome: Outcome| outcome.records().iter().map(|line| line["token_logprobs"].clone()).collect();
    let on_the_gpu: Value = scores(run(scratch, &format!("score gpu {eval} {device}")));
    assert_close(&on_the_gpu, &scores(scratch.run(&format!("score cpu {eval}"))), 0.1);
}

fn a_run_keeps_its_table(scratch: &Scratch, table: &Value) {
    let train = |flags: &str| run(scratch, &format!("train data {SHAPE} {RECIPE} --device cuda {flags}"));
    let hash = table["hash"].as_str().unwrap();
    train("--out broken --steps 2 --tuning table.json").succeeded();
    assert!(String::from_utf8_lossy(&scratch.read("broken/checkpoint.safetensors")).contains(hash));

    write_changed(scratch, "other.json", table.clone(), |table| table["plans"] = json!([]));
    train("--out broken --steps 4 --resume --tuning other.json").refused(hash);
    train("--out broken --steps 4 --resume").succeeded();
    assert!(String::from_utf8_lossy(&scratch.read("broken/checkpoint.safetensors")).contains(hash));
    let last = |run: &str| losses(scratch, run).as_array().unwrap().last().cloned();
    assert_eq!(last("broken"), last("gpu"));
    // A table never ties a run to a card.
    scratch.run(&format!("train data {RECIPE} --out broken --steps 5 --resume")).succeeded();
}

fn the_plan_follows_the_table(scratch: &Scratch, table: &Value) {
    let variant = if table["card"]["kernels"] == "hopper" { "sm90_256x256_multicast" } else { "sm80_128x64" };
    write_changed(scratch, "picked.json", table.clone(), |table| pick_everywhere(table, variant));
    let bench = "bench score cpu --batch 4 --length 32 --tuning picked.json --json";
    let planned = scratch.run(&format!("{bench} --plan")).record();
    let profiled = run(scratch, &format!("{bench} --profile --repeats 2 --warmup 0")).record();
    for launches in [&planned["plan"], &profiled["profile"]] {
        let products = launches.as_array().unwrap().iter().map(|launch| launch["kernel"].as_str().unwrap());
        let products: Vec<&str> = products.filter(|kernel| kernel.starts_with("conv")).collect();
        assert!(products.len() >= 4 && products.iter().all(|kernel| kernel.ends_with(variant)), "{products:?}");
    }
    assert_eq!(profiled["tuning"], scratch.json("picked.json")["hash"]);
    assert!(profiled["pipelined_seconds"].as_f64().unwrap() > 0.0);
}

fn a_wrong_table_is_refused(scratch: &Scratch, table: &Value) {
    write_changed(scratch, "card.json", table.clone(), |table| table["card"]["name"] = "NVIDIA B200".into());
    scratch.write("edited.json", table.to_string().replacen("\"splits\":1", "\"splits\":2", 1));
    for command in ["train data --out refused", "eval gpu text/test.txt", "score gpu text/test.txt", "bench score gpu"]
    {
        run(scratch, &format!("{command} --tuning card.json")).refused("card.json: is a tuning table for another card");
        run(scratch, &format!("{command} --tuning edited.json")).refused("edited.json: is a damaged tuning table");
        scratch.run(&format!("{command} --tuning table.json")).refused("table.json: is a tuning table for a GPU");
    }
    assert!(!scratch.path("refused").exists());
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_are_judged_against_the_cards_own_peak() {
    let scratch = Scratch::new();
    for kernel in ["lstm --rows 2 --steps 2 --width 16", "muon --width 16"] {
        let record = run(&scratch, &format!("bench kernel {kernel} --repeats 1 --warmup 0 --json")).record();
        assert_eq!((&record["device"], &record["ok"]), (&"cuda:0".into(), &true.into()));
        assert!(record["share_of_peak"].as_f64().unwrap().is_normal(), "{record}");
    }
}

/// The toolkit's stub is a `libcuda.so` with no driver behind it, for which any other library can stand.
#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs a GPU"]
fn a_stub_on_the_library_path_does_not_hide_the_driver() {
    let scratch = Scratch::new();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so") || word.contains("/libc-")).unwrap();
    std::os::unix::fs::symlink(libc, scratch.path("libcuda.so")).unwrap();
    let path = format!("{}:{}", scratch.path("").display(), env::var("LD_LIBRARY_PATH").unwrap_or_default());
    let mut bench = on_gpu(&scratch, "bench score tiny --batch 1 --length 4 --repeats 1 --warmup 0 --json");
    let outcome: Outcome = bench.env("LD_LIBRARY_PATH", path).output().unwrap().into();
    assert_eq!(outcome.record()["device"], "cuda:0");
}
