use serde_json::{Value, json};

use crate::runs::{QUICK, scratch};
use crate::scratch::assert_close;

#[test]
fn seeds_share_a_row_and_only_the_settings_that_differ_are_shown() {
    let scratch = scratch();
    let train =
        |arguments: &str| scratch.run(&format!("train {arguments}")).record()["bits_per_byte"].as_f64().unwrap();
    let first = train(&format!("text --out glu-1 --epochs 3 {QUICK}"));
    let second = train("--like glu-1 --seed 2 --log-every 5 --out glu-2 --threads 1 --json");
    let relu = train("--like glu-1 --gate relu --out <relu> --threads 1 --json");
    train("--like glu-1 --lstm 8 --out lstm --threads 1 --json");

    let outcome = scratch.run("compare glu-1 <relu> glu-2 glu-1/ --json");
    assert_eq!(outcome.stderr, "");
    let [seeds, alone] = outcome.records().try_into().unwrap();
    assert_eq!([&seeds["runs"], &seeds["settings"]], [&json!(["glu-1", "glu-2"]), &json!({"gate": "glu"})]);
    assert_close(&seeds["spread"], &json!([first.min(second), first.max(second)]), 1e-12);
    assert_close(
        &json!([seeds["bits_per_byte"], alone["bits_per_byte"]]),
        &json!([(first + second) / 2.0, relu]),
        1e-12,
    );
    assert!(alone["spread"].is_null() && alone["seconds"].as_f64().unwrap() > 0.0);
    // An LSTM has no gate to differ in.
    assert_eq!(scratch.run("compare glu-1 lstm --json").records()[1]["settings"], json!({"layers": "LSTM[8]"}));

    for against in ["steps", "time"] {
        let table =
            scratch.run(&format!("compare glu-1 glu-2 <relu> --out plot.svg --against {against}")).succeeded().stdout;
        assert!(
            table.contains(&format!("{relu:.3}")) && table.lines().count() == 4 && !table.contains("lr"),
            "{table}"
        );
        let plot = String::from_utf8(scratch.read("plot.svg")).unwrap();
        assert!(plot.contains("gate relu") && plot.contains("bits per byte"));
        assert_eq!(plot.matches("<circle").count(), 2 * 3);
    }
}

#[test]
fn it_says_when_the_validation_text_differs_and_not_when_only_the_tokens_do() {
    let scratch = scratch();
    scratch.run(&format!("train text --out words --steps 2 {QUICK}")).succeeded();
    scratch.run(&format!("train text --out chars --steps 2 --tokenizer chars {QUICK}")).succeeded();
    scratch.edit("text/valid.txt", "s1 v1", "s2 v2");
    scratch.run(&format!("train text --out other --steps 2 --seed 2 {QUICK}")).succeeded();
    let outcome = scratch.run("compare words chars --json");
    assert_eq!(outcome.stderr, "");
    assert_eq!(outcome.records()[0]["settings"], json!({"tokenizer": "whitespace", "vocab_size": 22}));
    for pair in ["words other", "chars other"] {
        let outcome = scratch.run(&format!("compare {pair} --json"));
        assert!(outcome.stderr.contains("validated on different text") && outcome.records().len() == 2);
    }
    scratch.run("compare words text").refused("text: is not a run");
    scratch.run("compare words missing").refused("missing");
}

#[test]
fn a_run_records_how_it_was_made_and_how_it_ended() {
    let scratch = scratch();
    let trained = scratch.run(&format!("train text --out run --steps 8 --precision f32 {QUICK}")).record();
    let info = scratch.run("info run --json").record();
    assert_eq!([&info["version"], &info["precision"], &info["status"]], [env!("CARGO_PKG_VERSION"), "f32", "finished"]);
    assert!(info["data"].as_str().unwrap().ends_with("text") && info["device"].as_str().unwrap().ends_with("1 thread"));
    assert_close(&info["bits_per_byte"], &trained["bits_per_byte"], 1e-12);
    scratch.run("train text --out run --resume").succeeded();
    let seconds = scratch.run("info run --json").record()["seconds"].as_f64();
    assert!(seconds >= info["seconds"].as_f64(), "the time of every sitting counts");

    scratch.run("train --like run --out ruined --lr 1e38 --clip 0").refused("diverged");
    let ruined = &scratch.run("compare run ruined --json").records()[1];
    assert_eq!([&ruined["status"], &ruined["bits_per_byte"]], [&json!("diverged"), &Value::Null]);
    scratch.edit("run/result.json", "\"finished\"", "\"diverged\"");
    scratch.run("info run").refused("result.json: is damaged");
}
