//! Token ids, in the layouts that other programs write them in.

use serde_json::{Value, json};

use crate::scratch::Scratch;

fn bytes(numbers: &[u64], width: usize) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()[..width].to_vec()).collect()
}

fn after_llm_c_header(magic: u64, ids: &[u64], width: usize) -> Vec<u8> {
    [bytes(&[magic, 1, ids.len() as u64], 4), vec![0; 1012], bytes(ids, width)].concat()
}

fn numpy(kind: &str, ids: &[u64], width: usize) -> Vec<u8> {
    let header = format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': ({},), }}", ids.len());
    [b"\x93NUMPY\x01\0\x76\0".to_vec(), format!("{header:117}\n").into(), bytes(ids, width)].concat()
}

/// Megatron's index of 32-bit ids, with one sequence for each document.
fn megatron_index(sizes: &[u64]) -> Vec<u8> {
    let count = sizes.len() as u64;
    let starts: Vec<u64> = (0..sizes.len()).map(|index| 4 * sizes[..index].iter().sum::<u64>()).collect();
    let header = [b"MMIDIDX\0\0".to_vec(), bytes(&[1], 8), vec![4], bytes(&[count, count + 1], 8)].concat();
    [header, bytes(sizes, 4), bytes(&starts, 8), bytes(&Vec::from_iter(0..=count), 8)].concat()
}

/// The tokens of each line, as a model that was trained on `file` reads them.
fn tokens(scratch: &Scratch, file: &str, flags: &str) -> Value {
    let tiny = "--embed 8 --layers [(8,2)] --steps 1 --threads 1";
    scratch.run(&format!("train {file} {flags} --out {file}.run {tiny}")).succeeded();
    let scores = scratch.run(&format!("score {file}.run {file} --no-eos --json")).records();
    scores.iter().map(|score| score["words"].clone()).collect()
}

#[test]
fn ids_stay_ids_in_every_layout() {
    let scratch = Scratch::new();
    scratch.copy_fixture("tokenizers");
    let mut tokenizer = scratch.json("word-piece.json");
    tokenizer["decoder"].take();
    scratch.write("bare.json", tokenizer.to_string());
    // Cutting their text again would give other tokens.
    let lines = [["s", "##olu", "tamo"], ["li", "##mo", "."]];
    let [first, second] = lines.map(|line| line.map(|piece| tokenizer["model"]["vocab"][piece].as_u64().unwrap()));
    let separator = tokenizer["model"]["vocab"]["[SEP]"].as_u64().unwrap();
    let ids = [&first[..], &[separator], &second].concat();
    scratch.write("megatron.idx", megatron_index(&[3, 3]));
    for (name, content) in [
        ("narrow.ds", bytes(&ids, 2)),
        ("wide.bin", bytes(&ids, 4)),
        ("gpt-2.bin", after_llm_c_header(20_240_520, &ids, 2)),
        ("llama.bin", after_llm_c_header(20_240_801, &ids, 4)),
        ("array.npy", numpy("<i8", &ids, 8)),
        ("megatron.bin", bytes(&[first, second].concat(), 4)),
    ] {
        scratch.write(name, content);
        assert_eq!(tokens(&scratch, name, "--tokenizer bare.json"), json!(lines), "{name}");
    }
    for (name, content, cause) in [
        ("cut.bin", after_llm_c_header(20_240_520, &ids, 2)[..1028].to_vec(), "has 2 tokens, and its header lists 7"),
        ("floats.npy", numpy("<f4", &ids, 4), "is a NumPy array, but not of"),
    ] {
        scratch.write(name, content);
        scratch.run(&format!("train {name} --tokenizer bare.json")).refused(cause);
    }
}

#[test]
fn nanogpts_characters_are_read_with_their_alphabet() {
    let scratch = Scratch::new();
    // This is how Python pickles `{"itos": {0: "\n", 1: "a", 2: "b"}}`.
    scratch.write("meta.pkl", b"\x80\x04}\x8c\x04itos}(K\0\x8c\x01\nK\x01\x8c\x01aK\x02\x8c\x01bus.");
    scratch.write("train.bin", bytes(&[1, 2, 0, 2, 0], 2));
    assert_eq!(tokens(&scratch, "train.bin", ""), json!([["a", "b"], ["b"]]));
}

#[test]
fn tokenizers_and_their_lists_are_read_as_they_are_published() {
    let scratch = Scratch::new();
    scratch.copy_fixture("tokenizers");
    scratch.write("text", "solu tamo limo\n".repeat(9));
    scratch.write("tiktoken.model", "IQ== 0\nIg== 1\n");
    scratch.run("train text --tokenizer tiktoken.model").refused("is in tiktoken's format");

    let mut tokenizer = scratch.json("bytes.json");
    tokenizer["model"]["dropout"] = 0.9.into();
    scratch.write("dropout.json", tokenizer.to_string());
    let prepare = |flags: &str, out: &str| {
        scratch.run(&format!("prepare --train text {flags} --out {out}")).succeeded();
        let stored = scratch.json(&format!("{out}/vocabulary.json"));
        let entries = stored["words"].as_array().unwrap().iter().zip(stored["counts"].as_array().unwrap());
        let mut counted: Vec<String> = entries.filter(|entry| entry.1 != 0).map(|entry| format!("{entry:?}")).collect();
        counted.sort();
        counted
    };
    let expected = prepare("--tokenizer bytes.json", "plain");
    assert_eq!(prepare("--tokenizer dropout.json", "dropped"), expected);

    // The numbers in icefall's list are ids, not counts.
    let pieces = tokenizer["model"]["vocab"].as_object().unwrap().keys().map(String::as_str).skip(1);
    let entries = ["<blk>", "<sos/eos>", "<unk>"].into_iter().chain(pieces).chain(["#0", "#1"]).zip(0..);
    scratch.write("tokens.txt", entries.map(|(piece, id)| format!("{piece} {id}\n")).collect::<String>());
    assert_eq!(prepare("--tokenizer bytes.json --vocab tokens.txt", "listed"), expected);
}
