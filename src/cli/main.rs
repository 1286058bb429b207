//! The `gcnn` command: one file per subcommand, and the flags and printing that they share. It is a client of the
//! library like any other program.

mod bench;
mod device;
mod doctor;
mod errors;
mod eval;
mod generate;
mod import;
mod info;
mod output;
mod prepare;
mod progress;
mod recipe;
mod replies;
mod score;
mod shape;
mod subject;
mod table;
mod train;
mod tune;
mod unknown;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use gcnn::{Build, Error, Result};

use output::{Output, is_closed_pipe, note};

const EXAMPLES: &str = "\
Examples:
  gcnn train                                   learn the built-in corpus
  gcnn train book.txt --out runs/book          learn a text of your own
  gcnn eval runs/book other.txt                perplexity
  echo 'the cat sat' | gcnn score runs/book    one log-probability per line
  gcnn generate runs/book --prompt 'the cat'";

/// Train, evaluate and run gated convolutional language models
#[derive(Parser)]
#[command(name = "gcnn", after_help = EXAMPLES, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print results as JSON Lines
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Prepare(prepare::Args),
    Train(Box<train::Args>),
    Eval(eval::Args),
    Score(score::Args),
    Generate(generate::Args),
    Import(import::Args),
    Info(info::Args),
    Bench(bench::Args),
    Tune(tune::Args),
    Doctor(doctor::Args),
}

impl Command {
    fn run(self, output: &mut Output) -> Result<ExitCode> {
        let result = match self {
            Command::Prepare(args) => prepare::run(args, output),
            Command::Train(args) => return train::run(*args, output),
            Command::Eval(args) => eval::run(args, output),
            Command::Score(args) => score::run(args, output),
            Command::Generate(args) => generate::run(args, output),
            Command::Import(args) => import::run(args, output),
            Command::Info(args) => info::run(args, output),
            Command::Bench(args) => bench::run(args, output),
            Command::Tune(args) => tune::run(args, output),
            Command::Doctor(args) => doctor::run(args, output),
        };
        result.map(|()| ExitCode::SUCCESS)
    }
}

/// Runs the command that the process's arguments name. A refusal exits with 1, and a usage error with 2.
fn main() -> ExitCode {
    let matches = Cli::command().version(version()).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let mut output = Output::new(cli.json);
    let result = cli.command.run(&mut output);
    // Results that came before a refusal are still delivered.
    let flushed = output.flush();
    match result.and_then(|code| flushed.map(|()| code)) {
        Ok(code) => code,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(Error::ReportedByParent(_)) => ExitCode::FAILURE,
        Err(error) => {
            note(format_args!("error: {}", errors::explain(&error)));
            ExitCode::FAILURE
        }
    }
}

fn version() -> &'static str {
    let kernels = match Build::ARCHITECTURES {
        "" => "CPU only".to_owned(),
        list => format!("CUDA kernels: {list}"),
    };
    format!("{} ({kernels})", env!("CARGO_PKG_VERSION")).leak()
}
