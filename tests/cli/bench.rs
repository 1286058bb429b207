use serde_json::{Value, json};

use crate::runs::{QUICK, scratch};
use crate::scratch::{Outcome, Scratch};

const ONCE: &str = "--repeats 1 --warmup 0 --threads 1";
const SHAPE: &str = "--embed 8 --layers [(16,3)] --vocab-size 50 --batch 3 --length 7";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn rates_follow_from_the_time_and_the_profile_needs_the_same_work() {
    // The entry, the layer, and the two maps of a full softmax.
    let forward = 2.0 * 21.0 * f64::from(8 * 16 + 3 * 16 * 32 + 16 * 8 + 8 * 50);
    for (bench, flops) in [("score", forward), ("train", 3.0 * forward)] {
        let record = Scratch::new().run(&format!("bench {bench} {SHAPE} {ONCE} --profile --json")).record();
        let seconds = number(&record["seconds"]);
        assert_eq!(
            [&record["bench"], &record["repeats"], &record["device"]],
            [&json!(bench), &json!(1), &json!("cpu")]
        );
        assert!((number(&record["tokens_per_second"]) * seconds - 21.0).abs() < 1e-6);
        assert!((number(&record["tflops"]) * 1e12 * seconds - flops).abs() < 1e-3);
        assert!(number(&record["share_of_peak"]) > 0.0);
        assert!(number(&record["peak_bytes"]) > 4.0 * number(&record["parameters"]));
        assert_eq!(record["version"], env!("CARGO_PKG_VERSION"));
        let total =
            |key: &str| record["profile"].as_array().unwrap().iter().map(|launch| number(&launch[key])).sum::<f64>();
        assert!((total("share") - 1.0).abs() < 1e-9);
        assert_eq!(total("flops"), flops);

        let text = Scratch::new().run(&format!("bench {bench} {SHAPE} {ONCE} --profile")).succeeded().stdout;
        assert!(text.contains("tokens/s") && text.contains("100.0%"), "{text}");
    }
}

#[test]
fn the_cpu_computes_in_the_precision_and_variant_that_are_asked_for() {
    for precision in ["f32", "bf16", "int16"] {
        let flags = format!("--variant plain --precision {precision} --json");
        let record = Scratch::new().run(&format!("bench train {SHAPE} {ONCE} {flags}")).record();
        assert_eq!([&record["kernels"], &record["precision"]], ["plain", precision]);
    }
    let record = Scratch::new().run(&format!("bench score {SHAPE} {ONCE} --json")).record();
    let fastest = match record["kernels"].as_str().unwrap() {
        "amx" => "bf16",
        kernels if kernels.starts_with("avx") => "int16",
        _ => "f32",
    };
    assert_eq!(record["precision"], fastest);
    let record = Scratch::new().run(&format!("bench score {SHAPE} {ONCE} --precision int8 --json")).record();
    assert_eq!(record["precision"], "int8");
    Scratch::new().run(&format!("bench train {SHAPE} {ONCE} --precision int8")).refused("int8 is only for scoring");
}

#[test]
fn the_peak_is_two_finite_rates_of_the_cpu() {
    let record = Scratch::new().run("bench peak --seconds 0 --threads 1 --json").record();
    assert!(number(&record["tflops"]).is_normal() && number(&record["bytes_per_second"]).is_normal(), "{record}");
    assert_eq!([&record["device"], &record["threads"]], [&json!("cpu"), &json!(1)]);
}

#[test]
fn latency_has_a_row_for_each_model_and_case() {
    let scratch = scratch();
    scratch.run(&format!("train text --out cat&dog --steps 1 {QUICK}")).succeeded();
    let rows = |flags: &str| {
        let records = scratch.run(&format!("bench latency cat&dog {flags} {ONCE} --json")).records();
        assert!(records.iter().all(|row| row["p99_seconds"].is_null() && row["interval"].is_null()));
        records
            .iter()
            .map(|row| format!("{} {}x{}", row["case"].as_str().unwrap(), row["batch"], row["length"]))
            .collect::<Vec<_>>()
    };
    let all = rows("--out plots");
    assert_eq!(all[..5], ["throughput 750x20", "responsiveness 1x15000", "sentence 1x21", "token 1x1", "sweep 1x5"]);
    assert_eq!(rows("--length 9,3 --batch 2"), ["sweep 2x3", "sweep 2x9"]);
    assert_eq!(rows("--cases token --length 4"), ["token 1x1", "sweep 1x4"]);
    let [svg, tables] =
        ["svg", "md"].map(|kind| String::from_utf8(scratch.read(&format!("plots/latency.{kind}"))).unwrap());
    assert!(svg.contains("cat&amp;dog") && svg.matches("<circle").count() == 5);
    assert!(tables.contains("| cat&dog, 1 × 21 "), "{tables}");

    scratch.run("bench report plots/latency.jsonl --out again").succeeded();
    assert_eq!(scratch.read("again/latency.svg"), svg.as_bytes());
    assert_eq!(scratch.read("again/report.md"), tables.as_bytes());
}

#[test]
fn the_lead_is_over_the_lstm_and_has_an_interval() {
    let arguments = "bench latency tiny lstm-small --cases sentence --vocab-size 20 --repeats 100 --threads 1 --json";
    let [gcnn, lstm] = Scratch::new().run(arguments).records().try_into().unwrap();
    assert_eq!((&gcnn["leads"][0]["over"], &lstm["leads"]), (&json!("lstm-small"), &json!([])));
    for (estimate, key) in [(&gcnn, "seconds"), (&lstm, "seconds"), (&gcnn["leads"][0], "ratio")] {
        assert!(
            (number(&estimate["interval"][0])..=number(&estimate["interval"][1])).contains(&number(&estimate[key]))
        );
    }
    assert!(gcnn["p99_seconds"].is_number());

    let flags = format!("--layers [P(16,3,8)] --embed 8 --vocab-size 50 --cases sentence {ONCE} --json");
    assert_eq!(
        Scratch::new().run(&format!("bench latency {flags}")).record()["shape"]["layers"]["gcnn"],
        "[P(16,3,8)]"
    );
}

#[test]
fn a_report_shows_no_lead_where_the_interval_holds_one() {
    let scratch = Scratch::new();
    let record = |implementation: &str, length: usize, lead: Value| {
        let record = json!({"bench": "latency", "case": "sweep", "model": "<m>", "implementation": implementation,
            "batch": 1, "length": length, "seconds": 0.002, "interval": [0.001, 0.003], "device_name": "A Chip",
            "leads": [lead]});
        format!("{record}\r\n")
    };
    let lead =
        |ratio, low, verdict| json!({"over": "lstm", "ratio": ratio, "interval": [low, 4.0], "verdict": verdict});
    let ours = [record("gcnn", 5, lead(3.61, 0.9, "same")), record("gcnn", 9, lead(2.5, 2.0, "faster"))];
    let theirs = [5, 9].map(|length| record("pytorch", length, Value::Null));
    scratch.write("saved.jsonl", format!("\u{feff}{}{}{{\"bench\": 1}}", ours.concat(), theirs.concat()));
    let text = scratch.run("bench report saved.jsonl --out paper").succeeded().stdout;
    assert!(text.contains("no lead (0.90–4.00) over lstm") && !text.contains("3.61"), "{text}");
    assert!(text.contains("2.50× (2.00–4.00) over lstm") && text.contains("1.00–3.00 ms"), "{text}");
    let svg = String::from_utf8(scratch.read("paper/latency.svg")).unwrap();
    assert!(svg.matches("<polygon").count() == 2 && svg.contains("A Chip") && !svg.contains("<m>"), "{svg}");
    // The second colour is for a second model.
    assert!(svg.contains("#0072B2") && !svg.contains("#D55E00"));
}

#[test]
fn training_takes_the_optimiser_of_its_preset_or_run() {
    let scratch = scratch();
    scratch.run(&format!("train text --out mine --steps 1 --optimizer adamw {QUICK}")).succeeded();
    for (subject, optimizer) in
        [("--preset ptb-fast", "muon"), ("small", "nesterov"), ("mine", "adamw"), ("mine --optimizer muon", "muon")]
    {
        let record = scratch.run(&format!("bench train {subject} --batch 1 --length 3 {ONCE} --json")).record();
        assert_eq!(record["optimizer"], optimizer);
    }
}

#[test]
fn a_missing_python_is_named() {
    let scratch = Scratch::new();
    let mut bench = scratch.command(&format!("bench score {SHAPE} --beside pytorch"));
    let outcome: Outcome = bench.env("GCNN_PYTHON", "no-such-python").output().unwrap().into();
    assert_eq!(outcome.refused("no-such-python cannot run the peer").stdout, "");
}

#[test]
fn bad_input_is_refused_before_any_measurement() {
    let scratch = Scratch::new();
    scratch.write("torn.jsonl", "\n{\"bench\": \"lat");
    scratch.write("other.jsonl", "{\"bench\": \"train\"}\n");
    for (arguments, cause) in [
        ("train --batch 99999999999 --length 99999999999", "--batch must be such that it holds 1 to"),
        ("train --vocab-size 0", "vocabulary"),
        ("score --vocab-size 100 --cutoffs 200", "past the vocabulary"),
        ("score --device cuda", ""),
        ("latency gcnn-8b gcnn-15", "gcnn-15"),
        ("latency --length 5,9999999", "--batch must be such that it holds 1 to"),
        ("latency --vocab-size 4", "--vocab-size"),
        ("report missing.jsonl", "missing.jsonl"),
        ("report torn.jsonl", "line 2"),
        ("report other.jsonl", "no record that holds a time"),
        ("latency --out other.jsonl", "other.jsonl"),
    ] {
        assert_eq!(scratch.run(&format!("bench {arguments}")).refused(cause).stdout, "");
    }
    for flag in ["--batch 0", "--repeats 0", "--seconds inf"] {
        scratch.run(&format!("bench score {flag}")).misused(flag.split(' ').next().unwrap());
    }
}

#[test]
fn a_record_names_the_build_the_shape_that_ran_and_the_spread() {
    let scratch = scratch();
    scratch.run(&format!("train text --out mine --steps 1 {QUICK}")).succeeded();
    let record = |subject: &str| {
        let flags = "--batch 2 --length 3 --repeats 4 --warmup 0 --json";
        scratch.run(&format!("bench train {subject} {flags}")).record()
    };
    let changed = record("--embed 8 --layers [(16,3)] --vocab-size 50 --gate gtu");
    assert_eq!(changed["model"], "embedding 8, layers [(16,3)], cutoffs none, gate gtu");
    assert_eq!((&changed["preset"], &changed["shape"]["embed"]), (&Value::Null, &json!(8)));
    assert!(number(&changed["spread"]) > 0.0 && changed["device_name"].is_string());
    assert_eq!(changed["commit"].as_str().unwrap_or_default(), env!("GCNN_COMMIT"));

    assert_eq!([&record("tiny")["model"], &record("--preset tiny")["model"]], ["tiny", "tiny"]);
    let saved = record("mine");
    assert_eq!(saved["model"], "mine");
    assert_eq!(saved["parameters"], scratch.run("info mine --json").record()["parameters"]);
    assert_ne!(record("mine --embed 5")["model"], "mine");
}

#[test]
fn a_plan_names_its_card_and_obeys_or_refuses_each_device_flag() {
    let scratch = Scratch::new();
    let plan = |flags: &str| scratch.run(&format!("bench train gcnn-8 --plan {flags}"));
    let launches = |record: &Value, key: &str| -> Vec<String> {
        record["plan"].as_array().unwrap().iter().map(|launch| launch[key].to_string()).collect()
    };
    let hopper = plan("--json").record();
    assert_eq!(
        (&hopper["kernels"], &hopper["fits"], &hopper["bench"]),
        (&json!("hopper"), &json!(true), &json!("train"))
    );
    assert!(hopper["device_name"].as_str().unwrap().contains("H100") && plan("").succeeded().stdout.contains("H100"));
    assert_eq!(launches(&hopper, "dependent")[..2], ["false", "true"]);
    assert!(launches(&hopper, "kernel").concat().contains("sm90"));
    assert!(!launches(&hopper, "kernel").concat().contains("multicast"));

    let portable = plan("--kernels portable --json").record();
    assert!(!launches(&portable, "kernel").concat().contains("sm90"));
    assert!(launches(&portable, "dependent").iter().all(|dependent| dependent == "false"));
    let forced = plan("--variant sm90_256x256_multicast --json").record();
    assert!(launches(&forced, "kernel").concat().contains("conv_wgrad_sm90_256x256_multicast"));

    plan("--device cpu").refused("the cpu has none");
    plan("--precision f32").refused("not in f32");
    plan("--device cuda").refused("");
    plan("--kernels portable --variant sm90_128x64").refused("no kernel variant");
    assert_eq!(plan("--batch 4000 --length 1000 --json").record()["fits"], false);
    assert!(plan("--batch 4000 --length 1000").succeeded().stdout.contains("does not fit"));
}

#[test]
fn two_builds_are_compared_as_programs_or_as_their_records() {
    let scratch = Scratch::new();
    let gcnn = env!("CARGO_BIN_EXE_gcnn");
    let both = format!("bench compare '{gcnn}' '{gcnn}' --rounds 2 --json -- score {SHAPE} {ONCE}");
    let same = scratch.run(&both).record();
    assert_eq!([&same["old"]["records"], &same["new"]["records"], &same["case"]["length"]], [2, 2, 7]);

    let record = |rows: usize, seconds: f64| {
        let interval = [0.95 * seconds, 1.05 * seconds];
        json!({"bench": "kernel", "rows": rows, "seconds": seconds, "interval": interval, "commit": "abc\u{1b}"})
            .to_string()
    };
    scratch.write("old.jsonl", format!("\u{feff}{}\r\n{}\r\n", record(1, 1.0), record(2, 1.0)));
    scratch.write("new.jsonl", format!("{}\n{}\n", record(1, 1.02), record(2, 1.5)));
    let verdicts = scratch.run("bench compare old.jsonl new.jsonl --json").records();
    assert_eq!([&verdicts[0]["verdict"], &verdicts[1]["verdict"]], ["same", "slower"]);
    let text = scratch.run("bench compare old.jsonl new.jsonl").succeeded().stdout;
    assert!(text.matches("SLOWER").count() == 1 && text.contains("1.50×") && !text.contains('\u{1b}'), "{text}");

    scratch.write("empty.jsonl", "");
    scratch.run("bench compare old.jsonl empty.jsonl").refused("empty.jsonl: gave no record");
    scratch.run(&format!("bench compare '{gcnn}' new.jsonl")).refused("a program needs");
    scratch.run(&format!("bench compare ./absent '{gcnn}' -- peak")).refused("absent");
}

#[test]
fn tuning_needs_a_gpu_and_replaces_only_a_table() {
    let scratch = Scratch::new();
    scratch.write("notes.txt", "mine");
    scratch.run(&format!("tune {SHAPE} --out table.json")).refused("tuning needs a GPU");
    scratch.run(&format!("tune {SHAPE} --out notes.txt")).refused("notes.txt: exists and is not a tuning table");
    scratch.run(&format!("tune {SHAPE} --out absent/table.json")).refused("absent/table.json");
    scratch
        .run(&format!("bench score {SHAPE} --tuning notes.txt"))
        .refused("notes.txt: is damaged, or is not a tuning");
    scratch.run(&format!("bench score {SHAPE} --tuning table.json")).refused("table.json");
    assert_eq!(std::fs::read_dir(scratch.path("")).unwrap().count(), 1);
}
