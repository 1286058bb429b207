use super::*;
use crate::backend::{Device, Options, Precision};
use crate::data::{Batch, Dataset, Mode, PrepareOptions, Tokenizer, Unit, Vocabulary};
use crate::model::{Config, Layers, Model};
use crate::tensor::Array;

const EOS: u32 = Vocabulary::EOS;

fn options() -> Options {
    Options { device: Device::Cpu, precision: Precision::F32, ..Options::default() }
}

/// A random model of 24 words. The last is a filler, so that a tail holds a barred word.
fn model(layers: Layers, cutoffs: &[usize]) -> Model {
    let dataset = Dataset::from_text("a b c d e f g h i j k l 0 1 2 3 4 5 6 madeupword0000", None).unwrap();
    model_of(dataset.vocabulary(), layers, cutoffs)
}

fn model_of(vocabulary: &std::sync::Arc<Vocabulary>, layers: Layers, cutoffs: &[usize]) -> Model {
    let config = Config { embed: 8, layers, cutoffs: cutoffs.to_vec(), ..Config::preset("tiny").unwrap() };
    let mut model = Model::new(config, vocabulary.clone(), &options()).unwrap();
    let engine = model.engine();
    engine.initialize(3, 0.0).unwrap();
    // Large embeddings make every word of the context count.
    let Array { shape, values } = engine.parameter("decoder.embed_tokens.weight").unwrap();
    let values = values.iter().map(|value| 30.0 * value).collect();
    engine.set_parameter("decoder.embed_tokens.weight", &Array { shape, values }).unwrap();
    // A map that starts at zero would hide its block.
    for (name, shape) in engine.network().parameters().into_iter().filter(|(name, _)| name.contains(".outputs.")) {
        let values = (0..shape.iter().product()).map(|index| (index as f32).sin() / 3.0).collect();
        engine.set_parameter(&name, &Array { shape, values }).unwrap();
    }
    model
}

fn gcnn() -> Model {
    model("[(16,3),(16,2)]".parse().unwrap(), &[8, 15])
}

fn models() -> [Model; 4] {
    let remembering = model("[R(16,2,9)]*2".parse().unwrap(), &[8, 15]);
    [gcnn(), remembering, model(Layers::Lstm(vec![9, 16]), &[8, 15]), model("[(5,1)]".parse().unwrap(), &[])]
}

/// The scores of one sequence, computed whole and alone.
fn whole(model: &Model, ids: &[u32]) -> Vec<f32> {
    let mut batch = Batch::new();
    batch.push(&[&[EOS], &ids[..ids.len() - 1]].concat(), ids).unwrap();
    model.lock().score(&batch).unwrap()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    let is_close = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(is_close, "{found:?} against {expected:?}");
}

#[test]
fn packing_changes_no_score() {
    let texts = [("", "a b c"), ("", ""), ("l k j i h g f e d", "1 2"), ("a\n", "5 4 3 2 1 0 a b c d e\nf"), ("b", "")];
    for model in models() {
        for (mode, eos) in [Mode::Sentence, Mode::Stream].into_iter().flat_map(|mode| [(mode, true), (mode, false)]) {
            let mut expected = Vec::new();
            for (context, text) in texts {
                let mut ids = model.vocabulary().encode_prompt(context).0;
                let mut logprobs = Vec::new();
                for line in text.split('\n') {
                    let start = ids.len();
                    ids.extend(model.vocabulary().encode(line).into_iter().chain([EOS]));
                    logprobs.extend(&whole(&model, &ids)[start..]);
                    ids.retain(|_| mode == Mode::Stream);
                }
                logprobs.truncate(logprobs.len() - usize::from(!eos));
                expected.push(logprobs);
            }
            for batch_tokens in 1..40 {
                let lines = texts.map(|(context, text)| Line { context, eos, ..text.into() });
                let scores =
                    model.score(lines, &Scoring { mode, batch_tokens, oov: Oov::Unk, ..Scoring::default() }).unwrap();
                assert_eq!(scores.len(), texts.len());
                scores
                    .iter()
                    .zip(&expected)
                    .for_each(|(score, expected)| assert_close(&score.token_logprobs, expected));
            }
        }
    }
}

#[test]
fn a_line_that_goes_in_parts_scores_as_it_does_whole() {
    let model = gcnn();
    let mut rng = crate::random::Rng::new(1);
    let long: String = (0..140_000).map(|_| ["a ", "b ", "c ", "1 ", "? "][rng.below(5) as usize]).collect();
    let lines = ["d e", &long, "f g"];
    let ids = lines.map(|line| [model.vocabulary().encode(line), vec![EOS]].concat());
    for mode in [Mode::Sentence, Mode::Stream] {
        let expected = match mode {
            Mode::Stream => whole(&model, &ids.concat()),
            _ => ids.iter().flat_map(|ids| whole(&model, ids)).collect(),
        };
        let scoring = Scoring { mode, ..Scoring::default() };
        let scores = model.score([&lines.join("\n")], &scoring).unwrap();
        let spelling = |id: u32| if id == Vocabulary::UNK { model.vocabulary().spelling_logprob("?") } else { 0.0 };
        let spelled: Vec<f32> = expected.iter().zip(ids.concat()).map(|(logprob, id)| logprob + spelling(id)).collect();
        assert!(scores[0].oov > 20_000);
        assert_close(&scores.iter().flat_map(|score| score.token_logprobs.clone()).collect::<Vec<_>>(), &spelled);

        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, lines.join("\n")).unwrap();
        let options = PrepareOptions::new([file.path()]).with_vocabulary(model.vocabulary().clone());
        let from_shard = model.evaluate(Dataset::temporary(&options, |_| {}).unwrap().train(), &scoring).unwrap();
        let loss = -expected.iter().copied().map(f64::from).sum::<f64>() / expected.len() as f64;
        for evaluation in [model.evaluate_text(&file, &scoring).unwrap(), from_shard] {
            assert!(evaluation.lines == 3 && (evaluation.loss - loss).abs() < 1e-6, "{evaluation:?} against {loss}");
        }
    }
}

fn model_of_characters(text: &str, lowercase: bool) -> Model {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("text"), text).unwrap();
    let tokenizer = Tokenizer::new(Unit::Chars, lowercase);
    let options = PrepareOptions { tokenizer, ..PrepareOptions::new([folder.path().join("text")]) };
    model_of(Dataset::temporary(&options, |_| {}).unwrap().vocabulary(), "[(8,3)]".parse().unwrap(), &[])
}

/// A capital sigma becomes ς at the end of a word and σ inside one, so the text can change its context's last letter.
#[test]
fn a_text_pays_for_the_letter_that_it_changes() {
    for (known, changed) in [("ασ", 0), ("ας", 1)] {
        let model = model_of_characters(known, true);
        for (text, oov) in [("Α", 0), ("ΑΒ", 1)] {
            let scores = model.score([Line { context: "ΑΣ", ..text.into() }], &Scoring::default()).unwrap();
            assert_eq!(scores[0].oov, oov + changed, "{text} with a vocabulary of {known}");
        }
    }
}

#[test]
fn a_space_between_context_and_text_is_a_character() {
    let model = model_of_characters("ab cd", false);
    for (context, text, scored) in
        [("xb ", "cd", "cd\n"), ("xb ", "", "\n"), ("xb", " cd", " cd\n"), ("xb", "cd", "cd\n")]
    {
        let score = model.score([Line { context, ..text.into() }], &Scoring::default()).unwrap().remove(0);
        assert_eq!((model.vocabulary().decode(&score.ids).as_str(), score.oov), (scored, 0));
    }

    let whole = model.score(["ab cd"], &Scoring::default()).unwrap().remove(0).token_logprobs;
    let after_space = model.score([Line { context: "ab ", .."cd".into() }], &Scoring::default()).unwrap();
    assert_close(&after_space[0].token_logprobs, &whole[3..]);
    let generated = model.generate("ab ", &super::Sampling { tokens: 1, ..Default::default() }).unwrap();
    let state = model.read(&model.start().unwrap(), &model.vocabulary().encode("ab c")[..3]).unwrap();
    assert_close(&generated.token_logprobs, &model.score_next([(&state, generated.ids[0])]).unwrap());
}

#[test]
fn candidates_and_the_top_k_agree_with_whole_sequences() {
    for model in models() {
        let start = model.start().unwrap();
        let states = model.advance((0..24).map(|word| (&start, word))).unwrap();
        let all = model.score_next((0..24).flat_map(|next| states.iter().map(move |state| (state, next)))).unwrap();
        let best = [0, 1, 2, 5, 9, 24, usize::MAX].map(|k| (k, model.top_k(&states, k).unwrap()));
        for (word, state) in states.iter().enumerate() {
            let expected: Vec<f32> = (0..24).map(|next| whole(&model, &[word as u32, next])[1]).collect();
            assert_close(&model.distribution(state).unwrap(), &expected);
            assert_close(&all[word..].iter().step_by(24).copied().collect::<Vec<_>>(), &expected);
            let mut ranked: Vec<(u32, f32)> = (0..).zip(expected).collect();
            ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
            for (k, best) in &best {
                let (found, expected): (Vec<u32>, Vec<u32>) =
                    best[word].iter().zip(&ranked).map(|(a, b)| (a.0, b.0)).unzip();
                assert_eq!((found.len(), found), (24.min(*k), expected));
            }
        }
    }
}

#[test]
fn sampling_follows_the_distribution_that_was_asked_for() {
    const DRAWS: u64 = 4000;
    let model = gcnn();
    let logprobs = model.distribution(&model.start().unwrap()).unwrap();
    for (temperature, top_k, top_p) in [(1.0, None, 1.0), (0.5, None, 1.0), (2.0, None, 0.6), (1.0, Some(9), 0.8)] {
        let weight = |word: u32| f64::from(logprobs[word as usize] / temperature).exp();
        let mut kept: Vec<u32> = [EOS].into_iter().chain(4..23).collect();
        kept.sort_by(|&a, &b| weight(b).total_cmp(&weight(a)));
        kept.truncate(top_k.unwrap_or(24));
        let mass = |words: &[u32]| words.iter().map(|&word| weight(word)).sum::<f64>();
        kept.truncate((1..).find(|&count| mass(&kept[..count]) >= f64::from(top_p) * mass(&kept)).unwrap());

        let mut counts = [0.0; 24];
        for seed in 0..DRAWS {
            let generated =
                model.generate("", &Sampling { tokens: 1, temperature, top_k, top_p, seed, mode: None }).unwrap();
            assert_close(&generated.token_logprobs, &[logprobs[generated.ids[0] as usize]]);
            counts[generated.ids[0] as usize] += 1.0;
        }
        for (word, count) in (0..).zip(counts) {
            let expected = if kept.contains(&word) { DRAWS as f64 * weight(word) / mass(&kept) } else { 0.0 };
            assert!((count - expected).abs() <= 4.0 * expected.sqrt(), "word {word}: {count} against {expected}");
        }
    }
}

#[test]
fn states_of_other_weights_and_unknown_ids_are_errors() {
    let mut model = gcnn();
    let other = gcnn();
    let state = model.start().unwrap();
    assert!(model.advance([(&state, 24)]).is_err() && model.score_next([(&state, 24)]).is_err());
    let none: [(&super::State, u32); 0] = [];
    assert!(model.advance(none).unwrap().is_empty() && model.score_next(none).unwrap().is_empty());
    model.engine().initialize(4, 0.0).unwrap();
    for model in [model, other] {
        let errors = [
            model.advance([(&state, 4)]).err(),
            model.read(&state, &[]).err(),
            model.score_next([(&state, 4)]).err(),
            model.top_k([&state], 1).err(),
            model.distribution(&state).err(),
        ];
        assert!(errors.into_iter().all(|error| error.unwrap().to_string().contains("another model")));
    }
}

#[test]
fn a_saved_model_loads_with_the_same_bits_and_is_replaced_only_by_its_like() {
    for mut model in models() {
        let folder = tempfile::tempdir().unwrap();
        for (seed, mode) in [(5, Mode::Stream), (6, Mode::Sentence)] {
            model.engine().initialize(seed, 0.0).unwrap();
            model.set_mode(mode);
            model.save(&folder).unwrap();
            let other = model_of(model.vocabulary(), "[(4,4)]".parse().unwrap(), &[]);
            assert!(other.save(&folder).unwrap_err().to_string().contains("another shape"));
            let loaded = Model::load(&folder, &options()).unwrap();
            assert_eq!((loaded.config(), loaded.mode()), (model.config(), mode));
            assert_eq!(whole(&loaded, &[4, 9, 20]), whole(&model, &[4, 9, 20]));
        }
    }
}
