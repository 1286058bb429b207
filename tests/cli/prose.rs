//! Books and many scripts, from data that is not part of the repository. `GCNN_SHARED` names its folder.

use std::path::{Path, PathBuf};
use std::{env, fs};

use unicode_normalization::UnicodeNormalization;

use crate::scratch::Scratch;

const ALICE: &str = "gutenberg-alice.txt";

fn scratch_with(name: &str) -> Scratch {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared");
    let path = env::var_os("GCNN_SHARED").map_or_else(default, PathBuf::from).join("data/messy").join(name);
    let scratch = Scratch::new();
    scratch.write(name, fs::read(&path).unwrap_or_else(|cause| panic!("{}: {cause}", path.display())));
    scratch
}

/// The ids of a shard, read as `docs/formats.md` describes it.
fn ids(shard: &[u8]) -> Vec<usize> {
    let tokens = u64::from_le_bytes(shard[24..32].try_into().unwrap()) as usize;
    shard[64..].as_chunks().0[..tokens].iter().map(|&id| u32::from_le_bytes(id) as usize).collect()
}

/// Of a unigram model of the training text, on the text that `train` holds out of the file `name`.
fn unigram_perplexity(scratch: &Scratch, name: &str) -> f64 {
    let options = gcnn::data::PrepareOptions::for_path(scratch.path(name)).unwrap();
    let dataset = gcnn::data::Dataset::prepare(&options, scratch.path("data"), |_| {}).unwrap();
    let [train, valid] = ["data/train.shard", "data/valid.shard"].map(|shard| ids(&scratch.read(shard)));
    let mut shares = vec![0.0; dataset.vocabulary().len()];
    train.iter().for_each(|&id| shares[id] += 1.0 / train.len() as f64);
    (-valid.iter().map(|&id| shares[id].ln()).sum::<f64>() / valid.len() as f64).exp()
}

#[test]
#[ignore = "needs data/messy in ../shared or GCNN_SHARED"]
fn a_book_soon_beats_a_unigram_model_and_generates_readable_text() {
    let scratch = scratch_with(ALICE);
    // The first three epochs of a run with no flags, which keeps its best model and so can only end better.
    let trained = scratch.run(&format!("train {ALICE} --epochs 3 --json")).record();
    let found = trained["valid_perplexity"].as_f64().unwrap();
    let unigram = unigram_perplexity(&scratch, ALICE);
    println!("{found} against a unigram model's {unigram}");
    assert!(found < 0.5 * unigram);
    assert_eq!(scratch.run("eval runs/1 data --json").record()["perplexity"], found, "other tokens were held out");

    let text = scratch.run("generate runs/1 --tokens 500 --seed 1").succeeded().stdout;
    assert!([", ", " the ", "Alice"].iter().all(|usual| text.contains(usual)), "{text}");
    assert!(![" ,", " .", "<unk>", "</s>", "\r", "Ġ"].iter().any(|odd| text.contains(odd)), "{text}");

    for pair in ["It was a dark night.\nasdf qwer zxcv uiop hjkl", "Alice was very tired.\nAlice was very tierd."] {
        let scores = scratch.feed("score runs/1 --json", pair).records();
        assert!(scores[0]["logprob"].as_f64() > scores[1]["logprob"].as_f64(), "{scores:?}");
    }
}

#[test]
#[ignore = "needs data/messy in ../shared or GCNN_SHARED"]
fn a_few_pages_of_chinese_give_a_model_that_prefers_a_sentence_to_its_reverse() {
    let scratch = scratch_with("udhr-multilingual.txt");
    let text = String::from_utf8(scratch.read("udhr-multilingual.txt")).unwrap();
    let is_chinese = |line: &&str| {
        line.contains(|letter| ('一'..='鿿').contains(&letter))
            && !line.contains(|letter| ('ぁ'..='ヿ').contains(&letter))
    };
    scratch.write("chinese.txt", text.lines().filter(is_chinese).flat_map(|line| [line, "\n"]).collect::<String>());
    scratch.run("train chinese.txt --out run").succeeded();
    let sentence = "人人有权享有生命、自由和人身安全。";
    let scores = scratch.feed("score run --json", format!("{sentence}\n{}", String::from_iter(sentence.chars().rev())));
    let [forward, reverse] = scores.records().try_into().unwrap();
    assert!(forward["logprob"].as_f64().unwrap() > reverse["logprob"].as_f64().unwrap() + 20.0, "{forward} {reverse}");
}

#[test]
#[ignore = "needs data/messy in ../shared or GCNN_SHARED"]
fn messy_files_train_save_load_and_score_with_every_tokenizer() {
    for (name, lines) in [(ALICE, 3736), ("udhr-multilingual.txt", 1195)] {
        let scratch = scratch_with(name);
        let text = String::from_utf8(scratch.read(name)).unwrap().replace('\u{feff}', "");
        for (run, flags) in [("whitespace", ""), ("words", "--lowercase"), ("chars", "")] {
            let quick =
                "--preset small --embed 8 --layers [(16,3)] --cutoffs 40 --batch-tokens 256 --steps 10 --threads 1";
            scratch.run(&format!("train {name} --out {run} --tokenizer {run} {flags} {quick}")).succeeded();
            let scored = scratch.run(&format!("score {run} {name} --threads 1")).succeeded().stdout;
            let rows: Vec<Vec<f64>> =
                scored.lines().map(|row| row.split('\t').map(|field| field.parse().unwrap()).collect()).collect();
            assert_eq!(rows.len(), lines);
            for (row, line) in rows.iter().zip(text.lines()) {
                let words = Vec::from_iter(line.split_whitespace());
                let fewest = words.len();
                let most = words.join(" ").nfc().count();
                let expected = match run {
                    "whitespace" => fewest..=fewest,
                    "chars" => most..=most,
                    _ => fewest..=most,
                };
                assert!(
                    row[0].is_finite() && row[0] < 0.0 && expected.contains(&(row[1] as usize - 1)),
                    "{run}: {line}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs data/messy in ../shared or GCNN_SHARED"]
fn the_subwords_of_a_messy_file_give_its_text_back() {
    for name in [ALICE, "udhr-multilingual.txt"] {
        let scratch = scratch_with(name);
        scratch.run(&format!("prepare --train {name} --tokenizer bpe --out data")).succeeded();
        let vocabulary = gcnn::data::Vocabulary::open(scratch.path("data"), None).unwrap();
        let ids: Vec<u32> = ids(&scratch.read("data/train.shard")).into_iter().map(|id| id as u32).collect();
        let text = String::from_utf8(scratch.read(name)).unwrap().replace(['\u{feff}', '\r'], "");
        assert!(vocabulary.decode(&ids).chars().eq(text.nfc()), "{name}");
    }
}
