//! Composes a model that no preset describes from the tape's operations, and trains it.
//!
//! The text is random digits, each followed by the one from seven places back. Only a model that sees that far can
//! predict those, and nothing can predict the rest, so the best possible perplexity is √10.
//!
//!     cargo run --release --example custom_model

use gcnn::data::Batch;
use gcnn::{Engine, Gate, Network, Options, Result, Step, Tape};

const DIGITS: u32 = 10;
const LAG: usize = 7;
const LENGTH: usize = 64;

/// A near and a far branch with different gates, added, and then an LSTM with a skip around it.
fn network() -> Result<Network> {
    let mut tape = Tape::new(DIGITS as usize)?;
    let digits = tape.embed("embedding", 16)?;
    let near = tape.conv("near", digits, 32, 2, Gate::Relu)?;
    let far = tape.conv("far", digits, 32, 8, Gate::Glu)?;
    let both = tape.residual(near, far, 0.5f32.sqrt())?;
    let recurrent = tape.lstm("lstm", both, 32)?;
    let hidden = tape.residual(recurrent, both, 1.0)?;
    tape.softmax("output", hidden)
}

/// Sixteen sequences. Each starts with context that is read but not scored.
fn batch(random: &mut u64) -> Result<Batch> {
    let mut batch = Batch::new();
    for _ in 0..16 {
        let mut text = Vec::new();
        for position in 0..=LAG + LENGTH {
            *random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let is_echo = position >= LAG && position % 2 == 1;
            text.push(if is_echo { text[position - LAG] } else { (*random >> 33) as u32 % DIGITS });
        }
        batch.push(&text[..LAG + LENGTH], &text[LAG + 1..])?;
    }
    Ok(batch)
}

fn main() -> Result<()> {
    let mut engine = Engine::new(network()?, &Options::default())?;
    println!("{} parameters", engine.network().parameter_count());

    let mut step = Step::default();
    let mut random = 1;
    step.momentum = 0.9;
    for count in 1..=1500 {
        let report = engine.step(&batch(&mut random)?, &step)?;
        if count % 250 == 0 {
            println!("step {count}: loss {:.3}", report.loss);
        }
    }

    let logprobs = engine.score(&batch(&mut random)?)?;
    let perplexity = (-logprobs.iter().sum::<f32>() / logprobs.len() as f32).exp();
    println!("perplexity {perplexity:.2} on fresh text; the best possible is {:.2}", (DIGITS as f32).sqrt());
    Ok(())
}
