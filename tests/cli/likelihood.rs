//! A score is the probability of the text, and figures compare across vocabularies.

use std::f64::consts::LN_2;

use serde_json::{Value, json};

use crate::scratch::{Scratch, assert_close};

const SMALL: &str =
    "--preset small --embed 16 --layers [(32,3)]*2 --window 32 --batch-tokens 256 --momentum 0.9 --threads 1 --json";

/// Sentences with a few common words and many rare ones, so that a model of words finds `<unk>` likely.
fn story() -> String {
    let who = ["Alice", "The café owner", "Her sister", "The night watchman"];
    let how = ["was very tired.", "was a dark horse.", "said it was late.", "met"];
    let name = |line: usize| {
        format!(" {}{}{}.", ["Mar", "Ol", "Fen", "Bri"][line % 4], ["an", "iv", "ett", "or", "ul"][line % 5], line)
    };
    (0..600)
        .map(|line| {
            format!(
                "{} {}{}\n",
                who[line % 4],
                how[line / 4 % 4],
                if line / 4 % 4 == 3 { name(line) } else { String::new() }
            )
        })
        .collect()
}

fn logprobs(scratch: &Scratch, arguments: &str, input: &str) -> Vec<f64> {
    let records = scratch.feed(&format!("score {arguments} --precision f32 --json"), input).records();
    records.iter().map(|record| record["logprob"].as_f64().unwrap()).collect()
}

#[test]
fn english_beats_junk_and_typos_with_any_tokenizer() {
    let scratch = Scratch::new();
    scratch.copy_fixture("tokenizers");
    scratch.write("story.txt", story());
    for tokenizer in ["whitespace", "words", "chars", "bpe", "word-piece.json", "unigram.model"] {
        scratch
            .run(&format!("train story.txt --tokenizer {tokenizer} --out {tokenizer}.run --steps 120 {SMALL}"))
            .succeeded();
        let model = format!("{tokenizer}.run");
        let lines =
            "Alice was very tired.\nAlice was very tierd.\nasdf qwer zxcv uiop hjkl\n人人生而自由在尊严和权利上\n";
        let scores = logprobs(&scratch, &model, lines);
        assert!(scores[1..].iter().all(|&other| other < scores[0]), "{tokenizer}: {scores:?}");

        let documents =
            [story()[..200].to_owned(), "xkqzj vbnwp ".repeat(30)].map(|text| format!("{}\n", json!({"text": text})));
        let [prose, junk] =
            scratch.feed(&format!("score {model} --brief"), documents.concat()).records().try_into().unwrap();
        assert!(
            2.0 * prose["bits_per_byte"].as_f64().unwrap() < junk["bits_per_byte"].as_f64().unwrap(),
            "{prose} {junk}"
        );
        assert!(prose.get("words").is_none() && prose.get("token_logprobs").is_none());

        if !tokenizer.contains('.') {
            let forms =
                scratch.feed(&format!("score {model} --json"), "The café né\nThe cafe\u{301} ne\u{301}\n").records();
            assert_eq!(forms[0], forms[1], "{tokenizer}");
        }
    }
}

#[test]
fn only_unknown_words_are_spelled_and_only_by_default() {
    let scratch = Scratch::with_model();
    let lines = "solu tamo\nsolu <unk> tamo\nsolu zzz tamo\nsolu zzzzzz tamo\n";
    let spelled = logprobs(&scratch, "model", lines);
    let unk = logprobs(&scratch, "model --oov unk", lines);
    assert_eq!(spelled[..2], unk[..2]);
    assert_eq!(unk[2..], [unk[1]; 2]);

    let mut options = gcnn::Options::default();
    options.device = gcnn::Device::Cpu;
    options.precision = gcnn::Precision::F32;
    let model = gcnn::Model::load(scratch.path("model"), &options).unwrap();
    let vocabulary = model.vocabulary();
    let spelling = f64::from(vocabulary.spelling_logprob("zzz"));
    assert!(spelling < -10.0 && spelled[3] < spelled[2]);
    assert_close(&spelled[2].into(), &(unk[2] + spelling).into(), 1e-5);
    assert_close(
        &model.score(["solu zzz tamo"], &Default::default()).unwrap()[0].logprob().into(),
        &spelled[2].into(),
        1e-4,
    );
    let growing = ["", "z", "zz", "zzz"].map(|prefix| vocabulary.unfinished_logprob(prefix));
    assert!(growing[0] == 0.0 && growing.is_sorted_by(|a, b| a > b) && f64::from(growing[3]) > spelling);

    // The model was trained in stream mode.
    let evaluation = model.evaluate_text(scratch.path("text.txt"), &Default::default()).unwrap();
    assert_close(&evaluation.perplexity.into(), &scratch.json("expected.json")["stream_perplexity"], 1e-3);
}

#[test]
fn bits_per_byte_and_word_perplexity_divide_the_score_of_the_text() {
    let scratch = Scratch::with_model();
    let text = String::from_utf8(scratch.read("text.txt")).unwrap();
    let total: f64 = logprobs(&scratch, "model --mode stream", &text).iter().sum();
    let words = text.split_whitespace().count() + text.lines().count();
    scratch.run("prepare --train text.txt --valid text.txt --vocab model --out data").succeeded();
    for source in ["text.txt", "data"] {
        let found = scratch.run(&format!("eval model {source} --precision f32 --json")).record();
        assert_close(&found["bits_per_byte"], &(-total / LN_2 / text.len() as f64).into(), 1e-5);
        assert_close(&found["word_perplexity"], &(-total / words as f64).exp().into(), 1e-3);
        assert!(found["word_perplexity"].as_f64() > found["perplexity"].as_f64());
    }
}

#[test]
fn dropping_words_lowers_perplexity_and_raises_bits_per_byte() {
    let scratch = Scratch::new();
    let line = |line: usize| format!("the word{} follows number{}\n", line % 40, line % 40);
    scratch.write("text/train.txt", (0..600).map(line).collect::<String>());
    scratch.write("text/valid.txt", (0..40).map(line).collect::<String>());
    let [all, few] = [1, 20].map(|count| {
        let flags = format!("--min-count {count} --out {count}");
        let trained = scratch.run(&format!("train text {flags} --steps 150 {SMALL}")).record();
        let evaluated = scratch.run(&format!("eval {count} text --json")).record();
        assert_close(&trained["bits_per_byte"], &evaluated["bits_per_byte"], 1e-4);

        // The words that counting leaves out are spelled too.
        scratch.run(&format!("prepare --train text/train.txt {flags}.data")).succeeded();
        let [text, shard] = ["text".to_owned(), format!("{count}.data")]
            .map(|source| scratch.run(&format!("eval {count} {source} --split train --json")).record());
        assert_close(&text["bits_per_byte"], &shard["bits_per_byte"], 1e-5);
        ["valid_perplexity", "bits_per_byte"].map(|key| trained[key].as_f64().unwrap())
    });
    assert!(few[0] < all[0] && few[1] > all[1], "{all:?} {few:?}");
}

#[test]
fn a_record_is_scored_as_its_lines_are_and_sees_no_other_record() {
    let scratch = Scratch::with_model();
    let text = "solu tamo\n\nlimo zzz bude\n";
    let record = |fields: Value| format!("{fields}\n");
    for mode in ["sentence", "stream"] {
        let model = format!("model --mode {mode}");
        let as_lines: f64 = logprobs(&scratch, &model, text).iter().sum();
        let as_records = logprobs(&scratch, &model, &record(json!({"text": text})).repeat(2));
        assert_close(&as_records.into(), &vec![as_lines; 2].into(), 1e-4);
    }
    let parts = [json!({"context": "bude\n", "text": "solu tamo"}), json!({"text": "limo"})];
    let whole = [json!({"context": "<s> bude </s>", "text": "solu tamo\nlimo"})];
    let [parts, whole] = [&parts[..], &whole].map(|fields| {
        logprobs(&scratch, "model", &fields.iter().cloned().map(record).collect::<String>()).iter().sum::<f64>()
    });
    assert_close(&whole.into(), &parts.into(), 1e-4);
}

#[test]
fn a_model_of_subwords_keeps_indentation_and_joins_context_to_text() {
    let scratch = Scratch::new();
    scratch.write("code.txt", "if a:\n    go()\n".repeat(60));
    scratch.run("train code.txt --out code --threads 1").succeeded();
    let sample = scratch.run("generate code --prompt 'if a:\n' --temperature 0 --tokens 12").succeeded().stdout;
    assert!(sample.starts_with("    go()\nif a:\n"), "{sample:?}");
    for (prompt, rest) in [("if", " a:\n"), ("if ", "a:\n"), ("if a:\n    go", "()\n"), ("if a:\n    g", "o()")] {
        let generated = scratch.run(&format!("generate code --prompt '{prompt}' --temperature 0 --json")).record();
        assert!(generated["text"].as_str().unwrap().starts_with(rest), "{prompt:?}: {generated}");
    }

    scratch.write("prompts.txt", "if\ni\n");
    let batch = scratch.run("generate code --prompts prompts.txt --stop : --temperature 0").records();
    assert_eq!([&batch[0]["text"], &batch[1]["text"]], [" a", "f a"]);

    let whole = scratch.feed("score code --json", "if a:").record();
    let after_if = Value::from(&whole["token_logprobs"].as_array().unwrap()[1..]);
    for (context, text) in [("if", "a:"), ("if ", "a:"), ("if", " a:")] {
        let scored = scratch.feed("score code", json!({"context": context, "text": text}).to_string()).record();
        assert_close(&scored["token_logprobs"], &after_if, 1e-2);
    }
}

#[test]
fn a_tokenizers_file_travels_inside_the_model() {
    let scratch = Scratch::new();
    scratch.copy_fixture("tokenizers");
    let expected = scratch.json("expected.json");
    let lines: Vec<&str> = expected["lines"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    scratch.write("text", lines.join("\n"));
    for (name, ids) in expected["ids"].as_object().unwrap() {
        scratch.run(&format!("train text --tokenizer {name} --out {name}.run --steps 1 {SMALL}")).succeeded();
        std::fs::remove_file(scratch.path(name)).unwrap();
        let scores = scratch.run(&format!("score {name}.run text --no-eos --json")).records();
        let counts: Vec<usize> = ids.as_array().unwrap().iter().map(|ids| ids.as_array().unwrap().len()).collect();
        assert_eq!(scores.iter().map(|score| score["tokens"].clone()).collect::<Value>(), json!(counts), "{name}");
        let resumed = scratch.run(&format!("train text --out {name}.run --resume --steps 2 --json")).record();
        assert_eq!(resumed["resumed_from"], 1);
    }
    scratch.run("train text --tokenizer subwords").misused("none of whitespace, words, chars and bpe");
    scratch.run("train text --tokenizer text").refused("text: is neither a tokenizer.json nor a SentencePiece model");
    scratch.run("train text --max-vocab 100").refused("at least 260 entries");
}

#[test]
fn fine_tuning_always_says_how_many_words_are_unknown() {
    let scratch = Scratch::with_model();
    scratch.write(
        "new/train.txt",
        (0..30).map(|line| format!("solu tamo limo bude solu tamo new{line}\n")).collect::<String>(),
    );
    let stderr = scratch.run("train new --init model --steps 1 --threads 1").succeeded().stderr;
    assert!(stderr.contains("unknown to the model: 30 of the 210 words"), "{stderr}");
}
