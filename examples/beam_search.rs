//! Finds the likeliest ways to finish a sentence, by beam search over incremental states.
//!
//! ```sh
//! cargo run --release -- train --out runs/demo
//! cargo run --release --example beam_search -- runs/demo tonight
//! ```

use std::process::ExitCode;

use gcnn::data::Vocabulary;
use gcnn::{Model, Options, State};

const BEAM: usize = 5;
const MAX_WORDS: usize = 60;

#[derive(Clone, Default)]
struct Hypothesis {
    words: Vec<u32>,
    logprob: f32,
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let Some((folder, prompt)) = arguments.split_first() else {
        eprintln!("usage: beam_search MODEL [WORD…]\nMake a MODEL with: gcnn train --out runs/demo");
        return ExitCode::from(2);
    };
    match finish_sentence(folder, &prompt.join(" ")) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn finish_sentence(folder: &str, prompt: &str) -> gcnn::Result<()> {
    let model = Model::load(folder, &Options::default())?;
    let prompt = model.vocabulary().encode(prompt);
    for Hypothesis { words, logprob } in search(&model, model.read(&model.start()?, &prompt)?)? {
        println!("{logprob:9.3}  {}", model.vocabulary().decode(&[&prompt[..], &words].concat()).trim_end());
    }
    Ok(())
}

/// Returns the best continuations of `start` that end with `</s>` or reach the length limit, best first.
fn search(model: &Model, start: State) -> gcnn::Result<Vec<Hypothesis>> {
    let mut beam = vec![Hypothesis::default()];
    let mut states = vec![start];
    let mut finished = Vec::new();
    while !beam.is_empty() {
        let mut candidates = Vec::new();
        for (parent, next_words) in model.top_k(&states, BEAM)?.into_iter().enumerate() {
            // A decoder would add its acoustic or translation score here.
            let extend = |(word, logprob)| (parent, word, beam[parent].logprob + logprob);
            candidates.extend(next_words.into_iter().map(extend));
        }
        candidates.sort_by(|a, b| b.2.total_cmp(&a.2));
        candidates.truncate(BEAM - finished.len());

        let mut survivors = Vec::new();
        let mut steps = Vec::new();
        for (parent, word, logprob) in candidates {
            let hypothesis = Hypothesis { words: [&beam[parent].words[..], &[word]].concat(), logprob };
            if word == Vocabulary::EOS || hypothesis.words.len() == MAX_WORDS {
                finished.push(hypothesis);
            } else {
                survivors.push(hypothesis);
                steps.push((&states[parent], word));
            }
        }
        // One batch forks, reorders and advances the whole beam.
        beam = survivors;
        states = model.advance(steps)?;
    }
    finished.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
    Ok(finished)
}
