use serde_json::{Value, json};

use crate::scratch::{Scratch, assert_close};

const GENERATE: &str = "generate model --precision f32";

#[test]
fn its_log_probabilities_are_the_models_own() {
    let scratch = Scratch::with_model();
    let long = "solu tamo limo ".repeat(10);
    for (prompt, flags) in
        [("", ""), ("zzz solu", "--temperature 2 --top-p 0.9"), (&long, "--top-k 5"), ("solu\n\n", "")]
    {
        let generated = scratch.run(&format!("{GENERATE} --prompt '{prompt}' --tokens 60 {flags} --json")).record();
        assert_eq!(generated["token_logprobs"].as_array().unwrap().len(), 60);
        let request = json!({"context": prompt, "text": generated["text"]}).to_string();
        let scored = scratch.feed("score model --precision f32 --mode stream --no-eos", request).record();
        assert_eq!(scored["words"], generated["words"]);
        assert_close(&generated["token_logprobs"], &scored["token_logprobs"], 1e-4);
    }
}

#[test]
fn in_sentence_mode_each_line_starts_afresh() {
    let scratch = Scratch::with_model();
    let generated = scratch.run(&format!("{GENERATE} --prompt 'solu\n' --mode sentence --tokens 200 --json")).record();
    let scores = scratch.feed("score model --precision f32 --json", generated["text"].as_str().unwrap()).records();
    let logprobs = scores.iter().flat_map(|score| score["token_logprobs"].as_array().unwrap().clone());
    assert!(scores.len() > 2);
    assert_close(&generated["token_logprobs"], &logprobs.take(200).collect(), 1e-4);
}

#[test]
fn the_seed_decides_the_text_unless_sampling_is_greedy() {
    let scratch = Scratch::with_model();
    let text = |flags: &str| scratch.run(&format!("{GENERATE} --tokens 100 {flags}")).succeeded().stdout;
    let record = scratch.run(&format!("{GENERATE} --tokens 100 --seed 5 --json")).record();
    assert_eq!(text("--seed 5"), format!("{}\n", record["text"].as_str().unwrap()));
    assert_ne!(text("--seed 5"), text("--seed 6"));
    for greedy in ["--temperature 0 --seed 6", "--top-k 1", "--top-p 1e-9", "--temperature 1e-30"] {
        assert_eq!(text(greedy), text("--temperature 0"), "{greedy}");
    }
    assert_eq!(text("--top-k 99999999999").split_whitespace().next(), text("--top-k 208").split_whitespace().next());
    assert_eq!(scratch.run("generate model --tokens 0 --json").record()["text"], "");
}

#[test]
fn markers_and_fillers_are_never_sampled() {
    let generated = Scratch::with_model().run(&format!("{GENERATE} --temperature 1000 --tokens 2000 --json")).record();
    let mut words: Vec<&str> = generated["words"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    words.sort_unstable();
    words.dedup();
    words.retain(|&word| word != "</s>");
    assert!(words.len() > 190 && !words.iter().any(|word| word.starts_with('<') || word.starts_with("madeupword")));
}

/// `script` is the one way to give a program a terminal without a dependency.
#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs util-linux's script"]
fn a_terminal_gets_control_characters_as_text_and_a_pipe_gets_them_as_they_are() {
    let scratch = Scratch::new();
    scratch.write("text/train.txt", "\x1b[2J \u{9b}1m\n".repeat(9));
    scratch.run("train text --out run --embed 4 --layers [(4,2)] --steps 1").succeeded();
    assert!(scratch.run("generate run").succeeded().stdout.contains("\x1b[2J"));
    for arguments in ["generate run", "generate run --json", "score run text/train.txt --ids"] {
        let command = format!("'{}' {arguments} --device cpu 2>/dev/null", env!("CARGO_BIN_EXE_gcnn"));
        let mut script = std::process::Command::new("script");
        let shown = script.args(["-qec", &command, "/dev/null"]).current_dir(scratch.path("")).output().unwrap();
        let shown = String::from_utf8(shown.stdout).unwrap();
        assert!(shown.contains(r"\u001b[2J") && !shown.contains(['\x1b', '\u{9b}']), "{shown:?}");
    }
}

#[test]
fn impossible_settings_are_refused() {
    let scratch = Scratch::with_model();
    for temperature in ["-0.5", "nan", "inf"] {
        scratch.run(&format!("{GENERATE} --temperature {temperature}")).refused("temperature must be 0 or more");
    }
    for top_p in ["0", "-1", "1.01", "nan"] {
        scratch.run(&format!("{GENERATE} --top-p {top_p}")).refused("top-p must be above 0 and at most 1");
    }
    scratch.run("generate model --top-k 0").refused("top-k must be at least 1");
    scratch.run("generate model --tokens -3").misused("--tokens");
}
