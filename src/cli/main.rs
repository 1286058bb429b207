//! The `gcnn` binary.

#[path = "mod.rs"]
mod cli;

fn main() -> std::process::ExitCode {
    cli::run(std::env::args_os().collect()).into()
}
