use std::io::Write;
use std::sync::Arc;

use super::*;
use crate::data::Dataset;
use crate::random::Rng;

/// The bytes of the shard of `text`, and its vocabulary.
fn shard_of(text: &str) -> (Vec<u8>, Arc<Vocabulary>) {
    let dataset = Dataset::from_text(text, None).unwrap();
    (dataset.train().map.to_vec(), Arc::clone(dataset.vocabulary()))
}

fn open(bytes: &[u8], vocabulary: &Vocabulary) -> Result<Split> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Split::map(&file, Path::new("x.shard"), vocabulary)
}

fn refusal(bytes: &[u8], vocabulary: &Vocabulary) -> String {
    let error = open(bytes, vocabulary).and_then(|split| split.verify()).unwrap_err().to_string();
    assert!(error.starts_with("x.shard: "), "{error}");
    error
}

/// Writes a shard as `docs/formats.md` describes it, with correct checksums whatever it is given.
fn by_the_book(vocabulary: &Vocabulary, [tokens, lines, oov]: [u64; 3], ids: &[u32], ends: &[u64]) -> Vec<u8> {
    let mut ids: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
    ids.resize(ids.len().next_multiple_of(8), 0);
    let ends: Vec<u8> = ends.iter().flat_map(|end| end.to_le_bytes()).collect();
    let blocks = ids.chunks(16384).chain(ends.chunks(16384));
    let table: Vec<u8> = blocks.flat_map(|block| xxh3_64(block).to_le_bytes()).collect();
    let mut header = [&b"GCNNSHRD\x01\0\0\0"[..], &(vocabulary.len() as u32).to_le_bytes()].concat();
    header.extend([vocabulary.hash(), tokens, lines, oov, xxh3_64(&table)].into_iter().flat_map(u64::to_le_bytes));
    header.extend(xxh3_64(&header).to_le_bytes());
    [header, ids, ends, table].concat()
}

#[test]
fn the_layout_is_the_documented_one() {
    // The sizes end on and beside the edges of blocks and of the writer's rounds.
    for lines in [1, 2, 2048, 2049, 4096, 100_001] {
        let (bytes, vocabulary) = shard_of(&"b a\n".repeat(lines));
        let ends: Vec<u64> = (1..=lines as u64).map(|line| 3 * line).collect();
        let counts = [3 * lines as u64, lines as u64, 0];
        assert!(bytes == by_the_book(&vocabulary, counts, &[5, 4, 2].repeat(lines), &ends), "{lines} lines");
    }
}

#[test]
fn every_changed_byte_and_every_other_length_is_refused() {
    let (bytes, vocabulary) = shard_of("a b a\n\nc");
    open(&bytes, &vocabulary).unwrap().verify().unwrap();
    for at in 0..bytes.len() {
        let mut altered = bytes.clone();
        altered[at] ^= 1;
        refusal(&altered, &vocabulary);
        assert!(refusal(&bytes[..at], &vocabulary).contains("is truncated"));
    }
    assert!(refusal(&[&bytes[..], &[0]].concat(), &vocabulary).contains("should have"));
    assert!(refusal(&bytes, &shard_of("a b d").1).contains("another vocabulary"));
}

#[test]
fn a_block_is_checked_when_it_is_read() {
    let (mut bytes, vocabulary) = shard_of(&"b a\n".repeat(5000));
    bytes[HEADER_BYTES + 4 * 6000] ^= 1;
    let split = open(&bytes, &vocabulary).unwrap();
    assert!(split.ids(0..4096).is_ok() && split.ids(8192..15_000).is_ok());
    for range in [0..4097, 8191..8200, 6000..6001] {
        assert!(split.ids(range).unwrap_err().to_string().contains("does not match its checksum"));
    }
}

#[test]
fn correct_checksums_let_nothing_impossible_through() {
    let vocabulary = shard_of("a").1;
    let refused =
        |counts, ids: &[u32], ends: &[u64]| refusal(&by_the_book(&vocabulary, counts, ids, ends), &vocabulary);
    assert!(refused([2, 1, 0], &[5, 2], &[2]).contains("out of range"));
    assert!(refused([2, 1, 0], &[4, 2], &[3]).contains("out of range"));
    assert!(refused([2, 1, 0], &[4, 2], &[1]).contains("out of order"));
    assert!(refused([3, 3, 0], &[2, 2, 2], &[2, 1, 3]).contains("out of order"));

    let extremes = [0, 1, 2, 3, 1 << 32, 1 << 48, 1 << 61, 1 << 62, u64::MAX];
    let mut rng = Rng::new(1);
    for _ in 0..300 {
        let counts = [(); 3].map(|()| extremes[rng.below(extremes.len() as u64) as usize]);
        let result =
            open(&by_the_book(&vocabulary, counts, &[4, 2], &[2]), &vocabulary).and_then(|split| split.verify());
        assert_eq!(result.is_ok(), matches!(counts, [2, 1, 0..=2]), "{counts:?}");
    }
}
