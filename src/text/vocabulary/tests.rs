use std::fs;
use std::path::Path;

use super::*;
use crate::data::Dataset;

fn vocabulary_of(text: &str) -> Vocabulary {
    Vocabulary::clone(Dataset::from_text(text, None).unwrap().vocabulary())
}

fn save(vocabulary: &Vocabulary, folder: &Path) {
    crate::atomic::replace(&folder.join(Vocabulary::FILE_NAME), |out| vocabulary.write(out)).unwrap();
}

fn words(vocabulary: &Vocabulary) -> Vec<&str> {
    (0..).map_while(|id| vocabulary.word(id)).collect()
}

fn from_dict(text: &str, tokenizer: Tokenizer) -> Result<Vocabulary> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    Vocabulary::open(&file, Some(tokenizer))
}

#[test]
fn ids_go_by_falling_count_then_by_bytes() {
    let vocabulary = vocabulary_of("é z b <unk> z\nB a\n");
    assert_eq!(words(&vocabulary), ["<s>", "<pad>", "</s>", "<unk>", "z", "B", "a", "b", "é"]);
    assert_eq!(vocabulary.counts(), [0, 0, 2, 1, 2, 1, 1, 1, 1]);
    assert_eq!([vocabulary.id("</s>"), vocabulary.id("a"), vocabulary.id("A")], [Some(2), Some(6), None]);
    assert_eq!(vocabulary.decode(&[4, 6, 2, 2, 3, 99, 2]), "z a\n\n<unk> <unk>\n");
}

#[test]
fn literal_markers_are_counted_and_only_unk_is_in_vocabulary() {
    let line = "<s> <s> a </s> <pad> <unk> </s>";
    let dataset = Dataset::from_text(line, Some(line)).unwrap();
    for (_, split) in dataset.splits() {
        assert_eq!((split.ids(0..6).unwrap(), split.lines(), split.oov()), (&[3, 4, 3, 3, 3, 2][..], 1, 3));
    }
    assert_eq!(dataset.vocabulary().encode(line), [3, 4, 3, 3, 3]);
}

#[test]
fn a_dictionary_keeps_its_ids_however_it_was_saved() {
    let clean = from_dict("rare 1\ncommon 9\nmadeupword0000 0\nmadeupwords 0\n", Tokenizer::default()).unwrap();
    assert_eq!(words(&clean)[4..], ["rare", "common", "madeupword0000", "madeupwords"]);
    assert_eq!(clean.never_sampled(), [0, 1, 3, 6]);
    let messy = "\u{feff}rare\t1\r\ncommon  9 \r\n\r\nmadeupword0000\u{a0}0\r\nmadeupwords 0";
    let messy = from_dict(messy, Tokenizer::default()).unwrap();
    assert_eq!((messy.hash(), messy.counts()), (clean.hash(), clean.counts()));
}

#[test]
fn an_overwritten_word_moves_and_a_marker_does_not() {
    let text = "a 5\n</s> 1 #fairseq:overwrite\na 2 #fairseq:overwrite\n\u{a0} 1\nb 1\n";
    let vocabulary = from_dict(text, Tokenizer::default()).unwrap();
    assert_eq!(vocabulary.encode("a </s> b"), [6, 3, 8]);
    assert_eq!(vocabulary.never_sampled(), [0, 1, 3, 5]);
}

#[test]
fn other_toolkits_lists_give_the_four_markers_once_and_then_the_words() {
    for list in [
        "red\nblue\n",
        "<unk>\n<s>\n</s>\n red\nblue\nred\n",
        "<fairseq_style>\n<pad>\n</s>\n<unk>\nred\nblue\n",
        "<eps> 0\n<UNK> 1\nred 2\nblue 3\n#0 4\n<s> 5\n</s> 6\n",
        "red\t-1.5\nblue\t-2\n",
        "<unk>\t0\n<s>\t0\n</s>\t0\nred\t-1.5\nblue\t-2\n",
        "red 2\n<unk> 7\nblue 1\n",
        "red\tr e d |\nred\tr e a d |\nblue\tb l u e |\n",
        "\n\\data\\\nngram 1=3\n\n\\1-grams:\n-1\t<s>\t-0.5\n-1\tred\t-0.5\n-2\tblue\n\n\\2-grams:\n-1\tgreen red\n",
    ] {
        let vocabulary = from_dict(list, Tokenizer::default()).unwrap();
        assert_eq!(words(&vocabulary), ["<s>", "<pad>", "</s>", "<unk>", "red", "blue"], "{list:?}");
    }
    assert_eq!(words(&from_dict("#0\n7\n", Tokenizer::default()).unwrap())[4..], ["#0", "7"]);
}

#[test]
fn a_word_is_found_however_its_accents_are_written() {
    let forms = ["caf\u{e9}", "cafe\u{301}"];
    assert_eq!(words(&vocabulary_of(&forms.join(" ")))[4..], forms[..1]);
    for (list, unit) in [
        ("caf\u{e9}", Unit::Words),
        ("cafe\u{301}", Unit::Words),
        ("c\na\nf\n\u{e9}", Unit::Chars),
        ("c\na\nf\ne\n\u{301}", Unit::Chars),
    ] {
        let vocabulary = from_dict(list, Tokenizer::new(unit, false)).unwrap();
        let every_word = Vec::from_iter(4..vocabulary.len() as u32);
        assert_eq!(forms.map(|form| vocabulary.encode(form)), [&every_word[..]; 2], "{list:?}");
    }
}

#[test]
fn a_list_of_subwords_keeps_its_ids_and_is_stored_with_its_tokenizer() {
    let folder = tempfile::tempdir().unwrap();
    let model = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/tokenizers/char.model");
    let list = folder.path().join("dict.txt");
    fs::write(&list, "o 3\n▁ 2\ns 1\n").unwrap();
    save(&Vocabulary::open_subwords(&list, &model, true).unwrap(), folder.path());
    let vocabulary = Vocabulary::load(folder.path()).unwrap();
    assert_eq!(vocabulary.encode("So l"), [5, 6, 4, 5, 3]);
    assert_eq!(vocabulary.decode(&[5, 6, 4, 5, 6, 2]), "so s\n");

    fs::write(&list, "other 3\nwords 2\n").unwrap();
    assert!(
        Vocabulary::open_subwords(&list, &model, false).unwrap_err().to_string().contains("does not list the pieces")
    );
}

#[test]
fn a_bad_dictionary_is_refused_with_its_line() {
    for (text, problem) in [
        ("a 2\nb 1\na 1\n", "line 3 repeats the word \"a\""),
        ("<unk> 2\n", "is empty"),
        ("a 2\nb\n", "line 2 is not a word and its count"),
        ("some prose here\n", "line 1 is not a word and its count"),
        ("a\nb c\n", "line 2 is not one word"),
        ("<eps> 0\nb\n", "line 2 is not a word and a number"),
        ("word\tscore\nred\t-1.5\n", "line 2 is not a word and its spelling"),
        ("red\t-1.5\nblue\tabout -2\n", "line 2 is not a word and a number"),
        ("red,-1.5\nblue,-2\n", "save it with tabs"),
        ("\"red\"\t-1.5\n\"blue\"\t-2\n", "without quotes"),
        ("\n", "is empty"),
    ] {
        let error = from_dict(text, Tokenizer::default()).unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
    }
}

#[test]
fn the_hash_covers_words_order_and_tokenizer_but_not_counts() {
    let hash = |text, unit, lowercase| from_dict(text, Tokenizer::new(unit, lowercase)).unwrap().hash();
    let base = hash("a 2\nbc 1\n", Unit::Words, false);
    assert_eq!(base, xxh3_64(b"words\nfalse\n<s>\n<pad>\n</s>\n<unk>\na\nbc\n"));
    assert_eq!(base, hash("a 7\nbc 7\n", Unit::Words, false));
    assert_ne!(base, hash("bc 1\na 2\n", Unit::Words, false));
    assert_ne!(base, hash("ab 2\nc 1\n", Unit::Words, false));
    assert_ne!(base, hash("a 2\nbc 1\n", Unit::Chars, false));
    assert_ne!(base, hash("a 2\nbc 1\n", Unit::Words, true));
}

#[test]
fn a_saved_vocabulary_loads_unless_it_was_changed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(Vocabulary::FILE_NAME);
    let saved = from_dict("\"\\ 5\n  4\ncat 77\ncat 1 #fairseq:overwrite", Tokenizer::new(Unit::Chars, true)).unwrap();
    save(&saved, folder.path());
    for from in [folder.path(), &path] {
        let loaded = Vocabulary::open(from, None).unwrap();
        assert_eq!((words(&loaded), loaded.counts()), (words(&saved), saved.counts()));
        assert_eq!((loaded.tokenizer(), loaded.id("cat")), (saved.tokenizer(), Some(7)));
    }
    let error = Vocabulary::open(&folder, Some(Tokenizer::default())).unwrap_err().to_string();
    assert!(error.ends_with("its tokenizer is (chars, lowercase), not (whitespace)"), "{error}");

    let json = fs::read_to_string(&path).unwrap();
    for (old, new, problem) in [
        ("cat", "dog", "checksum"),
        (",77,", ",78,", "checksum"),
        ("true", "false", "checksum"),
        (",77,", ",", "a count for each word"),
        ("<pad>", "pad", "four markers"),
        ("]}", "", "is damaged"),
        ("\"version\":3,", "\"version\":4,\"new\":0,", "format version 4"),
    ] {
        fs::write(&path, json.replace(old, new)).unwrap();
        let error = Vocabulary::load(folder.path()).unwrap_err().to_string();
        assert!(error.contains(problem) && error.contains("vocabulary.json"), "{error}");
    }
}

#[test]
fn a_million_words_keep_their_ids() {
    let mut table = Vocabulary::marker_table(0);
    for number in 0..1_000_000 {
        table.push(&number.to_string());
    }
    let folder = tempfile::tempdir().unwrap();
    save(&Vocabulary::new(table, vec![1; 1_000_004], Tokenizer::default()), folder.path());
    let loaded = Vocabulary::load(folder.path()).unwrap();
    assert!((0..1_000_000).all(|number| loaded.id(&number.to_string()) == Some(number + 4)));
    assert_eq!(loaded.id("1000000"), None);
}
