//! Keyword arguments as the library's settings. They have the names of the command's flags, with underscores.

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, Args, Command, ValueEnum};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::errors::exception;

/// The arguments that have not been taken yet. They come as a JSON object, without those that are `None`.
pub struct Settings(Map<String, Value>);

impl Settings {
    pub fn parse(text: &str) -> PyResult<Settings> {
        serde_json::from_str(text).map(Settings).map_err(|cause| PyValueError::new_err(cause.to_string()))
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> PyResult<Option<T>> {
        self.0.remove(name).map(serde_json::from_value).transpose().map_err(|cause| invalid(name, cause))
    }

    /// Parses all that are left as the flags of `T`, so that a setting means here what it means in the command.
    pub fn into_flags<T: Args>(self) -> PyResult<T> {
        let mut command = T::augment_args(Command::new("gcnn").no_binary_name(true).disable_help_flag(true));
        command.build();
        let mut flags = Vec::new();
        for (name, value) in &self.0 {
            let argument = command.get_arguments().find(|argument| argument.get_id() == name);
            flags.extend(as_flag(argument.ok_or_else(|| unexpected(name))?, value)?);
        }
        command.try_get_matches_from(flags).and_then(|matches| T::from_arg_matches(&matches)).map_err(refusal)
    }

    /// Refuses any that are left.
    pub fn finish(self) -> PyResult<()> {
        self.0.keys().next().map_or(Ok(()), |name| Err(unexpected(name)))
    }
}

/// A switch that is off has no flag.
fn as_flag(argument: &Arg, value: &Value) -> PyResult<Option<String>> {
    let flag = format!("--{}", argument.get_long().unwrap_or_default());
    if !argument.get_action().takes_values() {
        let is_on = value.as_bool().ok_or_else(|| invalid(argument.get_id().as_str(), "it must be True or False"))?;
        return Ok(is_on.then_some(flag));
    }
    Ok(Some(format!("{flag}={}", gcnn::train::Row::show(value))))
}

/// Words clap's error with the keyword's name.
fn refusal(error: clap::Error) -> PyErr {
    let part = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let keyword =
        |flag: String| flag.trim_start_matches('-').split([' ', '=', '[']).next().unwrap_or_default().replace('-', "_");
    let name = keyword(part(ContextKind::InvalidArg));
    match std::error::Error::source(&error) {
        Some(cause) => match cause.downcast_ref() {
            Some(gcnn::Error::Io { path, cause, .. }) => {
                exception(gcnn::Error::io(path)(std::io::Error::new(cause.kind(), cause.to_string())))
            }
            _ => invalid(&name, cause),
        },
        None if error.kind() == ErrorKind::ArgumentConflict => {
            invalid(&name, format!("it cannot be used with {}", keyword(part(ContextKind::PriorArg))))
        }
        None => invalid(
            &name,
            format!("{:?} is none of {}", part(ContextKind::InvalidValue), part(ContextKind::ValidValue)),
        ),
    }
}

/// Returns the value of an enum by the name that the command gives it.
pub fn choice<T: ValueEnum>(name: &str, value: &str) -> PyResult<T> {
    T::from_str(value, false).map_err(|_| {
        let known = T::value_variants().iter().filter_map(T::to_possible_value);
        let names: Vec<String> = known.map(|known| known.get_name().to_owned()).collect();
        invalid(name, format!("{value:?} is none of {}", names.join(", ")))
    })
}

pub fn invalid(name: &str, cause: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(format!("{name}: {cause}"))
}

fn unexpected(name: &str) -> PyErr {
    PyTypeError::new_err(format!("unexpected keyword argument '{name}'"))
}
