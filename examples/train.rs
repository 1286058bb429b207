//! A whole training job: what `gcnn train TEXT --out RUN --resume` does.
//!
//!     cargo run --release --example train -- book.txt runs/book

use std::env;
use std::ops::ControlFlow;

use gcnn::train::{Event, Job};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, text, folder] = &env::args_os().collect::<Vec<_>>()[..] else {
        return Err("usage: train TEXT RUN".into());
    };
    let mut job = Job::new(text);
    job.out = Some(folder.into());
    job.resume = true;
    job.catch_signals = true;

    let outcome = job.run(|event| {
        if let Event::Validated(validation) = event {
            eprintln!("epoch {}: perplexity {:.1}", validation.epoch, validation.valid_perplexity);
        }
        ControlFlow::Continue(())
    })?;
    println!("{} has the model of step {}", outcome.folder.display(), outcome.summary.model_step);
    Ok(())
}
