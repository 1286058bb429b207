//! The library as another program uses it, through its public names alone.

mod corpus;
mod fine_tuning;
#[cfg(unix)]
mod frozen;
mod models;
mod resuming;
mod safety;
mod settings;
