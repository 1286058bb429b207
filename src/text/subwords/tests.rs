use std::path::PathBuf;

use serde_json::Value;

use super::learn::learn_bpe;
use super::*;
use crate::random::Rng;
use crate::text::{Piece, Tokenizer, Unit, Vocabulary, composed};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/tokenizers").join(name)
}

fn cut(subwords: &Subwords, text: &str, starts_line: bool) -> Cut {
    let mut cut = Cut::default();
    subwords.cut(text, starts_line, &mut cut);
    cut
}

/// A line, and the ids that the tokenizer's own library gave it.
type Case = (String, Vec<u32>);

fn fixtures() -> Vec<(String, Subwords, Vec<Case>)> {
    let expected: Value = serde_json::from_slice(&std::fs::read(fixture("expected.json")).unwrap()).unwrap();
    let lines: Vec<String> = serde_json::from_value(expected["lines"].clone()).unwrap();
    let open = |(name, ids): (&String, &Value)| {
        let ids: Vec<Vec<u32>> = serde_json::from_value(ids.clone()).unwrap();
        (name.clone(), Subwords::open(&fixture(name)).unwrap(), lines.iter().cloned().zip(ids).collect())
    };
    expected["ids"].as_object().unwrap().iter().map(open).collect()
}

#[test]
fn every_kind_of_file_cuts_as_its_own_library_does() {
    assert_eq!(fixtures().len(), 7);
    for (name, subwords, cases) in fixtures() {
        for (line, ids) in cases {
            assert_eq!(cut(&subwords, &line, true).ids, ids, "{name}: {line:?}");
        }
    }
}

#[test]
fn a_line_in_two_pieces_is_cut_as_it_is_whole() {
    for (name, subwords, cases) in fixtures() {
        for (line, ids) in cases {
            let ends_word = |&at: &usize| line[..at].ends_with(|last: char| !last.is_whitespace());
            for at in line.trim_end().match_indices(' ').map(|(at, _)| at).filter(ends_word) {
                let parts = [cut(&subwords, &line[..at], true).ids, cut(&subwords, &line[at..], false).ids];
                assert_eq!(parts.concat(), ids, "{name}: {line:?} at {at}");
            }
        }
    }
}

#[test]
fn the_text_behind_an_unknown_token_is_found() {
    let lost = |name: &str, line: &str| {
        let subwords = Subwords::open(&fixture(name)).unwrap();
        let Cut { ids, lost } = cut(&subwords, line, true);
        assert!(lost.iter().all(|&(at, _)| Some(ids[at]) == subwords.unknown_id()), "{name}");
        lost.into_iter().map(|(_, text)| text).collect::<Vec<_>>()
    };
    for name in ["metaspace.json", "unigram.model", "bpe.model", "char.model"] {
        assert_eq!(lost(name, "solu😀😀tamo 人 limo"), ["😀😀", "人"], "{name}");
    }
    // WordPiece gives up on a whole word.
    assert_eq!(lost("word-piece.json", "Solu😀tamo, [UNK] 人"), ["Solu😀tamo", "人"]);
    for name in ["bytes.json", "fallback.model"] {
        assert!(lost(name, "solu😀😀tamo 人").is_empty());
    }
}

#[test]
fn text_that_a_tokenizer_passes_over_is_one_unknown_token_in_its_place() {
    let definition = serde_json::json!({
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
    });
    let subwords = Subwords::new(Definition::Json(definition.to_string())).unwrap();
    let vocabulary = Vocabulary::of_subwords(subwords, Tokenizer::new(Unit::File, false));
    let mut ids = Vec::new();
    let mut unknown = Vec::new();
    vocabulary.cut_into("AB a\nab 人x b", true, &mut ids, |at, text| unknown.push((at, text.to_owned())));
    assert_eq!(ids, [6, 4, Vocabulary::EOS, 6, Vocabulary::UNK, 5]);
    assert_eq!(unknown, [(4, "人x".to_owned())]);
}

#[test]
fn learnt_subwords_give_any_text_back() {
    let parts = [
        "a", "the", " ", "  ", "\t", "\r", "\n", "é", "e\u{301}", "人", "😀", "'s", "12", ".", "<unk>", "\u{a0}", "\0",
    ];
    let mut rng = Rng::new(1);
    let mut text = |length: u64| (0..length).map(|_| parts[rng.below(parts.len() as u64) as usize]).collect::<String>();
    let subwords = learn_bpe(&[text(3000)], 0, Some(400), 2, &mut || Ok(())).unwrap();
    let vocabulary = Vocabulary::of_subwords(subwords, Tokenizer::new(Unit::Bpe, false));
    assert_eq!(vocabulary.len(), 400);
    for length in 0..300 {
        let text = text(length % 30) + if length % 2 == 0 { "" } else { "unseen ж" };
        let mut ids = Vec::new();
        vocabulary.cut_into(&text, true, &mut ids, |_, word| panic!("{word:?} is unknown"));
        assert_eq!(vocabulary.decode(&ids), composed(&text));
        assert_eq!(vocabulary.decode(&vocabulary.encode(&text)), composed(&text));
    }

    let line = text(60_000).replace(['\n', '\r'], " ");
    let mut ids = Vec::new();
    for piece in Piece::all_of(&line) {
        vocabulary.cut_into(piece.text, piece.starts_line, &mut ids, |_, _| {});
    }
    assert!(Piece::all_of(&line).count() > 1 && ids == vocabulary.encode(&line));
}

#[test]
fn a_file_that_is_no_tokenizer_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let refusal = |content: &[u8]| {
        std::fs::write(&path, content).unwrap();
        Subwords::open(&path).map(drop).unwrap_err().to_string()
    };
    assert!(refusal(b"").contains("file: is neither a tokenizer.json nor a SentencePiece model"));
    assert!(refusal(b"the 9\ncat 2\n").contains("file: is neither"));
    assert!(refusal(br#"{"the": 0}"#).contains("file: is not a tokenizer.json"));
    assert!(refusal(&std::fs::read(fixture("bytes.json")).unwrap()[..999]).contains("file: is not a tokenizer.json"));
    assert!(Subwords::open(folder.path()).map(drop).unwrap_err().to_string().contains("has none of"));
}

#[test]
fn a_damaged_file_is_refused_or_cuts_text_without_a_panic() {
    let mut rng = Rng::new(1);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("damaged");
    for (name, _, cases) in fixtures() {
        let mut opened = 0;
        for _ in 0..60 {
            let mut bytes = std::fs::read(fixture(&name)).unwrap();
            let at = rng.below(bytes.len() as u64) as usize;
            bytes[at] ^= 1 << rng.below(4);
            std::fs::write(&path, bytes).unwrap();
            let Ok(subwords) = Subwords::open(&path) else { continue };
            opened += 1;
            let vocabulary = Vocabulary::of_subwords(subwords, Tokenizer::new(Unit::File, false));
            for (line, _) in cases.iter() {
                vocabulary.decode(&vocabulary.encode(line));
            }
        }
        assert!((1..60).contains(&opened), "{name}: {opened}");
    }
}
