//! Repeats the paper's studies on any prepared data, and writes tables and plots. `docs/results.md` has some results.
//!
//!     gcnn prepare --train train.txt --valid valid.txt --test test.txt --out data
//!     cargo run --release --example studies -- data gates context training lstm optimizers --out runs/studies
//!
//! The same command goes on where an earlier one stopped.

mod folder;
mod lab;
mod latency;
mod report;
mod search;
mod study;
#[cfg(test)]
mod tests;
mod variant;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Parser;
use gcnn::{Device, Options, Precision};
use signal_hook::consts::{SIGINT, SIGTERM};

use lab::Lab;
use study::{Scope, Study};
use variant::Settings;

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// Repeats the studies of "Language Modeling with Gated Convolutional Networks"
#[derive(Parser)]
#[command(name = "studies")]
struct Args {
    /// A folder from `gcnn prepare`, with validation text
    data: PathBuf,
    /// The studies to run
    #[arg(required = true)]
    studies: Vec<Study>,
    /// The folder for runs, tables and plots
    #[arg(long, value_name = "FOLDER")]
    out: PathBuf,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value_t)]
    device: Device,
    /// The number format of matrix products
    #[arg(long, value_enum, default_value_t)]
    precision: Precision,
    /// Threads on the CPU [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    settings: Settings,
}

/// `must_stop` is asked after each step of training.
fn run(args: &Args, must_stop: &dyn Fn() -> bool) -> Result<()> {
    let mut options = Options::default();
    options.device = args.device;
    options.precision = args.precision;
    options.threads = args.threads.map(usize::from);
    let lab = Lab::open(&args.data, &args.out, &args.settings, options, must_stop)?;
    // A model that cannot be built is refused now, and not hours from now.
    for study in &args.studies {
        for (_, variant) in study.variants(&args.settings, &args.scope) {
            lab.config(&variant)?;
        }
    }
    for study in &args.studies {
        println!("{}", study.run(&lab, &args.scope)?.save(&args.out)?);
    }
    Ok(())
}

fn main() -> ExitCode {
    let args = Args::parse();
    let signalled = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, signalled.clone()).expect("these can be caught");
    }
    match run(&args, &|| signalled.load(Ordering::Relaxed)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("studies: {error}");
            ExitCode::FAILURE
        }
    }
}
