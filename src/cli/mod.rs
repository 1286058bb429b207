//! The `gcnn` command: one file per subcommand, and the flags and printing that they share. It is a client of the
//! library like any other program. The binary and the Python package each compile it as their module `cli`.

mod bench;
pub(crate) mod compare;
pub(crate) mod device;
mod doctor;
mod errors;
mod eval;
mod export;
mod generate;
mod import;
mod info;
mod output;
pub(crate) mod prepare;
mod progress;
mod recipe;
mod record;
mod replies;
mod rescore;
mod score;
mod shape;
mod subject;
mod table;
pub(crate) mod train;
mod tune;
mod unknown;

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use gcnn::{Build, Error, Result};

use output::{Output, is_closed_pipe, note};

const SUCCESS: u8 = 0;
const REFUSED: u8 = 1;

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
    Compare(compare::Args),
    Eval(eval::Args),
    Score(score::Args),
    Rescore(rescore::Args),
    Generate(generate::Args),
    Import(import::Args),
    Export(export::Args),
    Info(info::Args),
    Bench(bench::Args),
    Tune(tune::Args),
    Doctor(doctor::Args),
}

impl Command {
    fn run(self, output: &mut Output) -> Result<u8> {
        let result = match self {
            Command::Prepare(args) => prepare::run(args, output),
            Command::Train(args) => return train::run(*args, output),
            Command::Compare(args) => compare::run(args, output),
            Command::Eval(args) => eval::run(args, output),
            Command::Score(args) => score::run(args, output),
            Command::Rescore(args) => rescore::run(args, output),
            Command::Generate(args) => generate::run(args, output),
            Command::Import(args) => import::run(args, output),
            Command::Export(args) => export::run(args, output),
            Command::Info(args) => info::run(args, output),
            Command::Bench(args) => bench::run(args, output),
            Command::Tune(args) => tune::run(args, output),
            Command::Doctor(args) => doctor::run(args, output),
        };
        result.map(|()| SUCCESS)
    }
}

/// Runs the command that `arguments` name after the program's own, and returns its exit status. A usage error ends the
/// process with 2.
pub fn run(arguments: Vec<OsString>) -> u8 {
    let matches = Cli::command().version(version()).get_matches_from(arguments);
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let mut output = Output::new(cli.json);
    let result = cli.command.run(&mut output);
    // Results that came before a refusal are still delivered.
    let flushed = output.flush();
    match result.and_then(|code| flushed.map(|()| code)) {
        Ok(code) => code,
        Err(error) if is_closed_pipe(&error) => SUCCESS,
        Err(Error::ReportedByParent(_)) => REFUSED,
        Err(error) => {
            note(format_args!("error: {}", errors::explain(&error)));
            REFUSED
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
