use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;

use tempfile::{TempDir, tempdir};

use super::*;
use crate::data::Split;
use crate::random::Rng;

fn write(folder: &TempDir, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.path().join(name);
    fs::write(&path, content).unwrap();
    path
}

fn text_of(dataset: &Dataset, name: SplitName) -> String {
    let split = dataset.split(name).unwrap();
    dataset.vocabulary().decode(split.ids(0..split.tokens()).unwrap())
}

fn counts(split: &Split) -> [u64; 3] {
    [split.tokens(), split.lines(), split.oov()]
}

fn files_in(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

#[test]
fn many_rounds_agree_with_plain_counting_on_any_number_of_threads() {
    let mut rng = Rng::new(1);
    let mut text = String::new();
    while text.len() < 10 << 20 {
        let line: Vec<_> = (0..rng.below(9)).map(|_| format!("{:030}", 2e5f64.powf(rng.uniform()) as u32)).collect();
        text += &(line.join(" ") + "\n");
    }
    let mut seen = HashMap::<&str, u64>::new();
    for word in text.split_whitespace() {
        *seen.entry(word).or_default() += 1;
    }
    let mut ranked: Vec<_> = seen.into_iter().filter(|&(_, count)| count >= 2).collect();
    ranked.sort_by(|a, b| b.1.cmp(&a.1).then(a.0.cmp(b.0)));
    let id_of: HashMap<&str, u32> = ranked.iter().map(|&(word, _)| word).zip(4..).collect();
    let id = |word| *id_of.get(word).unwrap_or(&3);
    let expected: Vec<u32> = text.lines().flat_map(|line| line.split_whitespace().map(id).chain([2])).collect();
    let occurrences = |wanted| expected.iter().filter(|&&id| id == wanted).count() as u64;

    let folder = tempdir().unwrap();
    let path = write(&folder, "text", &text);
    let options = PrepareOptions { min_count: 2, test: Some(path.clone()), ..PrepareOptions::new([path]) };
    let [one, three] = [1, 3].map(|threads| {
        let out = folder.path().join(threads.to_string());
        let mut reports = Vec::new();
        let options = PrepareOptions { threads: Some(threads), ..options.clone() };
        Dataset::prepare(&options, &out, |at| reports.push((at.bytes, at.total_bytes))).unwrap();
        let total = 2 * text.len() as u64;
        assert!(reports.is_sorted() && reports.last() == Some(&(total, Some(total))), "{reports:?}");
        out
    });
    assert!(files_in(&one) == files_in(&three));
    for (_, split) in Dataset::open(&one).unwrap().splits() {
        assert!(split.ids(0..split.tokens()).unwrap() == expected);
        assert_eq!(counts(split), [expected.len() as u64, occurrences(2), occurrences(3)]);
    }
}

#[test]
fn several_messy_files_give_the_same_tokens_as_one_clean_file() {
    let folder = tempdir().unwrap();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(b"c a").unwrap();
    let messy = [write(&folder, "1", "\u{feff}a\tb\u{a0}\r\n \r\nb"), write(&folder, "2", gzip.finish().unwrap())];
    let clean = [write(&folder, "clean", "a b\n\nb\nc a\n")];
    for unit in [Unit::Whitespace, Unit::Words, Unit::Chars] {
        // The messy text has two more whitespace characters. Its byte-order mark and its CRs do not count.
        let [messy, clean] = [(&messy[..], 13), (&clean, 11)].map(|(files, bytes)| {
            let options = PrepareOptions { tokenizer: Tokenizer::new(unit, false), ..PrepareOptions::new(files) };
            let out = tempdir().unwrap();
            let dataset = Dataset::prepare(&options, &out, |_| {}).unwrap();
            assert_eq!(text_of(&dataset, SplitName::Train), "a b\n\nb\nc a\n");
            assert_eq!(dataset.train().source().unwrap().size, crate::text::TextSize { bytes, words: 9 });
            let mut files = files_in(out.path());
            files.remove(MANIFEST).unwrap();
            files
        });
        assert!(clean.keys().eq(["train.shard", "vocabulary.json"]));
        assert_eq!(messy, clean);
    }
}

#[test]
fn the_vocabulary_is_limited_or_given() {
    let folder = tempdir().unwrap();
    write(&folder, "train.txt", "a a a c c b b d\n");
    write(&folder, "valid.txt", "B e <unk>\n");
    let options = PrepareOptions::for_path(&folder).unwrap();
    let limited = Dataset::temporary(&PrepareOptions { max_vocab: Some(6), ..options.clone() }, |_| {}).unwrap();
    assert_eq!(text_of(&limited, SplitName::Train), "a a a <unk> <unk> b b <unk>\n");
    assert_eq!(limited.splits().map(|(_, split)| counts(split)).collect::<Vec<_>>(), [[9, 1, 3], [4, 1, 2]]);

    let lowercase = Tokenizer::new(Unit::Whitespace, true);
    let given = Vocabulary::open(write(&folder, "dict.txt", "e 1\nb 5\n"), Some(lowercase)).unwrap();
    let dataset = Dataset::temporary(&options.with_vocabulary(Arc::new(given)), |_| {}).unwrap();
    assert_eq!(dataset.split(SplitName::Valid).unwrap().ids(0..4).unwrap(), [5, 4, 3, 2]);
    assert_eq!(dataset.train().oov(), 6);
}

#[test]
fn a_refusal_names_its_cause_and_leaves_nothing() {
    let folder = tempdir().unwrap();
    let good = write(&folder, "good", "a b\n");
    let bad = write(&folder, "bad", b"a\n\xff\n");
    let after_good = |path: PathBuf| PrepareOptions::new([good.clone(), path]);
    let nothing = tempdir().unwrap();
    let given = Arc::clone(Dataset::from_text("a", None).unwrap().vocabulary());
    for (options, problem) in [
        (after_good(folder.path().join("missing")), "missing: "),
        (after_good(write(&folder, "empty", "")), "empty: is empty"),
        (after_good(write(&folder, "blank", "\u{feff} \r\n")), "blank: is empty"),
        (after_good(nothing.path().to_owned()), "is a folder without any text"),
        (after_good(bad.clone()), "bad: line 2 is not UTF-8"),
        (PrepareOptions { test: Some(bad), ..PrepareOptions::new([&good]) }, "bad: line 2 is not UTF-8"),
        (PrepareOptions::new(["-", "-"]), "only once"),
        (PrepareOptions::default(), "no training file"),
        (PrepareOptions { max_vocab: Some(4), ..PrepareOptions::new([&good]) }, "at least 5"),
        (PrepareOptions { vocabulary: Some(given), min_count: 2, ..PrepareOptions::new([&good]) }, "cannot be limited"),
    ] {
        let error =
            Dataset::prepare(&options, folder.path().join("new/out"), |_| -> () { panic!("work began") }).unwrap_err();
        assert!(error.to_string().contains(problem), "{error}");
        assert!(!folder.path().join("new").exists());
    }
}

#[test]
fn an_output_that_holds_data_is_left_alone() {
    let folder = tempdir().unwrap();
    let [first, second] = ["a", "b"].map(|word| PrepareOptions::new([write(&folder, word, word)]));
    Dataset::prepare(&first, &folder, |_| {}).unwrap();
    let before = files_in(folder.path());
    assert!(Dataset::prepare(&second, &folder, |_| {}).unwrap_err().to_string().contains("already holds data"));
    assert!(Dataset::prepare(&second, &first.train[0], |_| {}).unwrap_err().to_string().contains("is a file"));
    assert_eq!(files_in(folder.path()), before);
}

#[test]
fn a_folder_with_a_swapped_altered_or_missing_shard_is_refused() {
    let folder = tempdir().unwrap();
    assert!(Dataset::open(&folder).unwrap_err().to_string().contains("is not a prepared folder"));
    write(&folder, "train.txt", "a b\n");
    write(&folder, "valid.txt", "b a\n");
    Dataset::prepare(&PrepareOptions::for_path(&folder).unwrap(), &folder, |_| {}).unwrap();
    let mut files = files_in(folder.path());
    files.get_mut("valid.shard").unwrap()[64] ^= 1;
    let refusal = || Dataset::open(&folder).unwrap_err().to_string();
    write(&folder, "valid.shard", &files["train.shard"]);
    assert!(refusal().ends_with("valid.shard: is not the shard that dataset.json lists"));
    let path = write(&folder, "valid.shard", &files["valid.shard"]);
    assert!(refusal().contains("valid.shard: is damaged"));
    fs::remove_file(path).unwrap();
    assert!(refusal().contains("valid.shard: "));
}

#[test]
fn one_file_gives_a_twentieth_from_all_over_to_validation() {
    let folder = tempdir().unwrap();
    let text: String = (0..20_000).map(|line| format!("{line} and on\n")).collect();
    let every_number = Vocabulary::clone(Dataset::from_text(&text, None).unwrap().vocabulary());
    let options = PrepareOptions::for_path(write(&folder, "book", &text)).unwrap();
    let dataset = Dataset::temporary(&options.with_vocabulary(Arc::new(every_number)), |_| {}).unwrap();
    let [train, valid] = [SplitName::Train, SplitName::Valid].map(|name| {
        let number = |line: &str| line.split(' ').next().unwrap().parse().unwrap();
        text_of(&dataset, name).lines().map(number).collect::<Vec<u32>>()
    });
    assert!((800..1100).contains(&valid.len()) && valid[0] < 100 && valid[valid.len() - 1] > 15_000);
    let mut all = [train, valid].concat();
    all.sort_unstable();
    assert!(all.into_iter().eq(0..20_000));
}

#[test]
fn a_long_line_has_its_end_held_out_and_gets_no_line_break_inside() {
    let folder = tempdir().unwrap();
    let mut rng = crate::random::Rng::new(1);
    for (unit, words, end) in
        [(Unit::Words, 60_000, ""), (Unit::Chars, 30_000, "\n\n"), (Unit::Bpe, 30_000, "\n"), (Unit::Bpe, 400, "")]
    {
        let line = (0..words).map(|_| format!("w{}é,", rng.below(10))).collect::<Vec<_>>().join(" ");
        let options = PrepareOptions::for_path(write(&folder, "line", format!("{line}{end}"))).unwrap();
        let options = PrepareOptions { tokenizer: Tokenizer::new(unit, false), ..options };
        let dataset = Dataset::temporary(&options, |_| {}).unwrap();
        let [train, valid] = [SplitName::Train, SplitName::Valid].map(|name| text_of(&dataset, name));
        assert!(format!("{} {}", train.strip_suffix('\n').unwrap(), valid.trim_end()) == line, "{unit}");
        assert!((19..=21).contains(&(line.len() / valid.len())), "{unit}: {}", valid.len());
    }
}

#[test]
fn subwords_are_ranked_by_count_and_the_same_on_any_number_of_threads() {
    let folder = tempdir().unwrap();
    let mut rng = Rng::new(1);
    let text: String = (0..30_000).map(|_| format!("{:x} {:o}\n", rng.below(5000), rng.below(99))).collect();
    let options = PrepareOptions::for_path(write(&folder, "text", text.replace('1', "z"))).unwrap();
    let [one, three] = [1, 3].map(|threads| {
        let out = folder.path().join(threads.to_string());
        let options = PrepareOptions { threads: Some(threads), ..options.clone() };
        let dataset = Dataset::prepare(&options, &out, |_| {}).unwrap();
        assert!(dataset.vocabulary().len() > 300 && dataset.vocabulary().counts()[4..].is_sorted_by(|a, b| a >= b));
        files_in(&out)
    });
    assert!(one == three);
}

#[test]
#[ignore = "needs data/{ptb,wikitext-2,messy} in ../shared or GCNN_SHARED"]
fn real_corpora_have_their_published_sizes() {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared");
    let data = std::env::var_os("GCNN_SHARED").map_or_else(default, PathBuf::from).join("data");
    let open = |name: &str| Dataset::temporary(&PrepareOptions::for_path(data.join(name)).unwrap(), |_| {}).unwrap();
    for (name, words, expected) in [
        ("ptb", 10_000, [[929_589, 42_068, 0], [73_760, 3_370, 0], [82_430, 3_761, 0]]),
        ("wikitext-2", 33_278, [[2_088_628, 36_718, 0], [217_646, 3_760, 0], [245_569, 4_358, 0]]),
    ] {
        let dataset = open(name);
        assert_eq!(dataset.vocabulary().len(), words + ["<s>", "<pad>"].len());
        assert_eq!(dataset.splits().map(|(_, split)| counts(split)).collect::<Vec<_>>(), expected);
    }
    for (name, lines) in [("messy/gutenberg-alice.txt", 3_736), ("messy/udhr-multilingual.txt", 1_195)] {
        let dataset = open(name);
        assert_eq!(dataset.train().lines() + dataset.split(SplitName::Valid).unwrap().lines(), lines);
    }
}
