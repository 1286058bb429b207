//! A scorer: prints the log-probability of each line of a file, or of stdin for `-`.
//!
//!     cargo run --release --example score -- runs/book sentences.txt

use std::env;

use gcnn::data::TextFormat;
use gcnn::{Model, Options, Scoring, TextToScore};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, folder, path] = &env::args_os().collect::<Vec<_>>()[..] else {
        return Err("usage: score MODEL TEXT".into());
    };
    let model = Model::load(folder, &Options::default())?;
    if let Some(reason) = model.device().fallback {
        eprintln!("on the CPU: {reason}");
    }

    let text = TextToScore::open(path, &TextFormat::Detect, model.vocabulary())?;
    for ready in model.score_text(text, &Scoring::default())? {
        for line in ready? {
            println!("{:.6}", line.logprob);
        }
    }
    Ok(())
}
