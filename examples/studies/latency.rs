//! Times a trained model in the two cases of the paper's Table 4, on shorter sequences, and while generating.

use std::hint::black_box;
use std::time::Instant;

use gcnn::Model;
use gcnn::data::Batch;
use serde::Serialize;

use crate::Result;
use crate::lab::DeviceUsed;

/// Sequences and their length. The last two are the paper's responsiveness and throughput.
const SIZES: [(usize, usize); 5] = [(1, 20), (1, 200), (1, 2000), (1, 15_000), (750, 20)];
/// One token takes too little time to be clocked alone.
const GENERATED_TOKENS: usize = 20;

/// Times are medians.
#[derive(Serialize)]
pub struct Latency {
    pub label: String,
    pub device: DeviceUsed,
    pub repeats: usize,
    pub scoring: Vec<Timing>,
    /// To advance a state and give the whole distribution after it.
    pub seconds_per_generated_token: f64,
}

#[derive(Serialize)]
pub struct Timing {
    pub sequences: usize,
    pub length: usize,
    pub seconds: f64,
}

pub fn measure(label: String, device: DeviceUsed, model: &mut Model, repeats: usize) -> Result<Latency> {
    let vocab_size = model.vocabulary().len();
    let mut scoring = Vec::new();
    for (sequences, length) in SIZES {
        let mut batch = Batch::new();
        for ids in words(vocab_size, sequences * (length + 1)).chunks(length + 1) {
            batch.push(&ids[..length], &ids[1..])?;
        }
        let seconds = median_seconds(repeats, || model.engine().score(&batch).map(|scores| drop(black_box(scores))))?;
        scoring.push(Timing { sequences, length, seconds });
    }
    let words = words(vocab_size, GENERATED_TOKENS);
    let mut state = model.start()?;
    let generating = median_seconds(repeats, || {
        for &word in &words {
            state = model.advance([(&state, word)])?.remove(0);
            black_box(model.distribution(&state)?);
        }
        Ok(())
    })?;
    Ok(Latency { label, device, repeats, scoring, seconds_per_generated_token: generating / GENERATED_TOKENS as f64 })
}

/// Ids that follow Zipf's law, since the cost of an adaptive softmax depends on how rare the words are.
fn words(vocab_size: usize, count: usize) -> Vec<u32> {
    // Multiples of the golden ratio spread evenly over 0..1.
    let shares = (0..count).map(|index| (index as f64 * 0.618_033_988_749_895).fract());
    shares.map(|share| (vocab_size as f64).powf(share) as u32).collect()
}

/// After one run to warm up.
fn median_seconds(repeats: usize, mut work: impl FnMut() -> gcnn::Result<()>) -> Result<f64> {
    work()?;
    let mut times = Vec::new();
    for _ in 0..repeats {
        let start = Instant::now();
        work()?;
        times.push(start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    Ok(times[(repeats - 1) / 2].midpoint(times[repeats / 2]))
}
