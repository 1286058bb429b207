//! Every byte that counts is paid for, and a way of writing that the model never saw costs a hypothesis nothing.

use serde_json::{Value, json};

use crate::scratch::{Scratch, assert_close};

/// Holds `model`, which has seen `text` for one step. Its scores then tell apart any two lists of tokens.
fn with_model_of(text: &str, flags: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy_fixture("tokenizers");
    scratch.write("text/train.txt", text.repeat(20));
    let tiny = "--embed 8 --layers [(8,3)] --steps 1 --threads 1";
    scratch.run(&format!("train text --out model {tiny} {flags}")).succeeded();
    scratch
}

fn answers(scratch: &Scratch, command: &str, texts: &[&str]) -> Vec<Value> {
    let record = |(utt, text)| format!("{}\n", json!({"utt": utt, "text": text}));
    let records: String = texts.iter().enumerate().map(record).collect();
    scratch.feed(&format!("{command} --precision f32 --json"), records).records()
}

#[test]
fn only_what_is_paid_for_counts_as_bytes() {
    /// A text, its bytes with one for its end, and its unknown words.
    type Case = (&'static str, u64, u64);
    let cases: [(&str, &[Case]); 4] = [
        ("whitespace", &[("solu     ", 6, 0), ("solu \t\u{3000} tamo", 10, 0)]),
        ("bytes.json", &[("solu     ", 10, 0), ("<|endoftext|><|endoftext|>", 3, 0)]),
        (
            "word-piece.json",
            &[
                ("solu\u{200b}\u{200b}", 11, 1),
                ("\u{fffd}\u{fffd}", 7, 1),
                ("[UNK] [UNK]", 4, 2),
                ("[SEP]", 2, 0),
                ("t\u{e9}s te\u{301}s", 8, 0),
            ],
        ),
        ("metaspace.json", &[("ｓｏｌｕ 𝐭𝐚𝐦𝐨", 10, 0), ("<solu>", 7, 2), ("<unk> <solu>", 9, 3)]),
    ];
    for (tokenizer, cases) in cases {
        let scratch = with_model_of("solu tamo\n", &format!("--tokenizer {tokenizer}"));
        let texts: Vec<&str> = cases.iter().map(|case| case.0).collect();
        for (score, (text, bytes, oov)) in answers(&scratch, "score model", &texts).iter().zip(cases) {
            assert_eq!([&score["bytes"], &score["oov"]], [*bytes, *oov], "{text:?} under {tokenizer}");
        }
    }
}

#[test]
fn text_that_came_in_pieces_has_the_size_of_its_words() {
    for text in ["the mar@@ ket\n", "the mar ##ket\n", "▁the ▁mar ket\n"] {
        let scratch = with_model_of(text, "--tokenizer whitespace");
        let score = scratch.feed("score model --json", text).record();
        assert_eq!(score["bytes"], "the market\n".len(), "{text}");
        let found = scratch.feed("eval model - --json", text).record();
        assert_close(&found["word_perplexity"], &(-score["logprob"].as_f64().unwrap() / 3.0).exp().into(), 0.1);
    }
}

#[test]
fn words_have_their_places_and_their_own_tokens() {
    let text = "solu 人人人 tamo,\nlimo";
    let whole_run = ["solu", "人人人", "tamo,", "", "limo", ""].as_slice();
    let each_letter = ["solu", "人", "人", "人", "tamo,", "", "limo", ""].as_slice();
    for (tokenizer, expected) in [
        ("words", whole_run),
        ("metaspace.json", whole_run),
        ("unigram.model", whole_run),
        ("word-piece.json", each_letter),
        ("bytes.json", each_letter),
    ] {
        let scratch = with_model_of("solu tamo,\n", &format!("--tokenizer {tokenizer}"));
        let scores = answers(&scratch, "score model --words --no-eos", &["solu 人人人", "solu 人人人 tamo,"]);
        let added = scores[1]["logprob"].as_f64().unwrap() - scores[0]["logprob"].as_f64().unwrap();
        let score = &answers(&scratch, "score model --words", &[text])[0];
        let words = score["word_logprobs"].as_array().unwrap();
        let at_its_place = |word: &Value| -> String {
            let [start, end] = ["start", "end"].map(|key| word[key].as_u64().unwrap() as usize);
            text.chars().take(end).skip(start).collect()
        };
        assert_eq!(words.iter().map(at_its_place).collect::<Vec<_>>(), expected, "{tokenizer}");
        assert_close(&words[words.len() - 4]["logprob"], &added.into(), 1e-3);
    }
}

#[test]
fn a_word_in_a_script_without_spaces_takes_no_token_of_the_next() {
    // WordPiece reads all of this Thai as one unknown token, although it knows the word that it starts with.
    let word = format!("solu{}", "ก".repeat(40));
    let scratch = with_model_of("solu tamo\n", "--tokenizer word-piece.json");
    let score = &answers(&scratch, "score model --words", &[&format!("{word} tamo")])[0];
    let [first, second] = [0, 1].map(|index| &score["word_logprobs"][index]);
    assert_eq!([&first["word"], &second["word"]], [&word[..], "tamo"]);
    assert_close(&second["logprob"], &score["token_logprobs"][1], 1e-5);
    let score = &answers(&scratch, "score model --words --no-eos", &["人solu人 tamo"])[0];
    let of_words: Value =
        score["word_logprobs"].as_array().unwrap().iter().map(|word| word["logprob"].clone()).collect();
    assert_close(&of_words, &score["token_logprobs"], 1e-5);
}

#[test]
fn spacing_and_quotes_that_training_never_had_are_read_as_it_had_them() {
    let scratch = with_model_of(" “the market” don’t fall \n", "--tokenizer bpe --mode sentence");
    let texts = ["“the market” don’t fall", " “the market” don’t fall  ", "\"the market\" don't fall"];
    let scores = answers(&scratch, "score model", &texts);
    assert!(scores.iter().all(|score| score["words"] == scores[0]["words"]), "{scores:#?}");

    let request = json!({"context": "“the mar", "text": "ket” don’t fall"}).to_string();
    let [apart, joined] = ["", "--exact-context"].map(|flag| {
        let words = scratch.feed(&format!("score model {flag}"), &request).record()["words"].take();
        scores[0]["words"].as_array().unwrap().ends_with(words.as_array().unwrap())
    });
    assert!(joined && !apart);
}

#[test]
fn a_hypothesis_is_scored_as_the_training_text_would_have_it() {
    for (written, flags, heard) in [
        ("the market fell", "--tokenizer whitespace", "THE MARKET FELL"),
        ("THE MARKET FELL", "--tokenizer chars", "the market fell"),
        ("then Alice fell", "--tokenizer whitespace", "THEN ALICE FELL"),
        ("the market fell", "--tokenizer bpe", " the  market\tfell "),
        ("i don’t know", "--tokenizer words", "i don't know"),
        ("i dont know", "--tokenizer bpe", "i don't know"),
        ("i do n't know john 's", "--tokenizer whitespace", "I DON'T KNOW JOHN'S"),
        ("i don 't know", "--tokenizer whitespace", "i don’t know"),
        ("人人生而自由", "--tokenizer chars", "人人 生而 自由"),
        ("人 生 而 自 由", "--tokenizer whitespace", "人生而自由"),
    ] {
        let scratch = with_model_of(&format!("{written}\n"), flags);
        let expected = &answers(&scratch, "score model", &[written])[0];
        let found = &answers(&scratch, "rescore model - --weights gcnn=1", &[heard])[0];
        assert_eq!(found["text"], heard);
        assert_close(&found["logprob"], &expected["logprob"], 1e-3);
    }
}

#[test]
fn a_recognisers_unk_pays_for_a_spelling_and_another_alphabet_is_refused() {
    let scratch = with_model_of("shares of <unk> <unk> rose\nshares of general motors rose\n", "");
    let texts = ["shares of <unk> <unk> rose", "shares of general motors rose"];
    let found = answers(&scratch, "rescore model - --weights gcnn=1", &texts);
    assert!(found[0]["logprob"].as_f64().unwrap() < found[1]["logprob"].as_f64().unwrap() - 20.0, "{found:?}");
    let russian = json!({"utt": 1, "text": "акции компании выросли"}).to_string();
    scratch.feed("rescore model - --weights gcnn=1", russian).refused("cannot spell");
}
