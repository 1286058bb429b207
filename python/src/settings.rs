//! Keyword arguments as the library's settings. They have the names of the command's flags, with underscores.

use std::path::PathBuf;

use clap::ValueEnum;
use gcnn::data::{TextFormat, TextOptions, TokenizerChoice, Unit};
use gcnn::train::RecipeChanges;
use gcnn::{Layers, Options, Preset, ShapeChanges};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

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

    pub fn device(&mut self) -> PyResult<Options> {
        let mut options = Options::default();
        options.device = self.parsed("device")?.unwrap_or_default();
        options.precision = self.take("precision")?.unwrap_or_default();
        options.kernels = self.take("kernels")?.unwrap_or_default();
        options.threads = self.take("threads")?;
        options.tuning = self.take("tuning")?;
        Ok(options)
    }

    pub fn text(&mut self) -> PyResult<TextOptions> {
        let mut options = TextOptions::default();
        options.format = self.format()?;
        options.tokenizer = self.take::<String>("tokenizer")?.map(|name| match Unit::from_str(&name, true) {
            Ok(unit) => TokenizerChoice::Unit(unit),
            Err(_) => TokenizerChoice::File(PathBuf::from(name)),
        });
        options.lowercase = self.take("lowercase")?.unwrap_or_default();
        options.max_vocab = self.take("max_vocab")?;
        options.min_count = self.take("min_count")?;
        options.vocab = self.take("vocab")?;
        Ok(options)
    }

    pub fn format(&mut self) -> PyResult<TextFormat> {
        match (self.take("field")?, self.take("ids")?.unwrap_or(false)) {
            (Some(_), true) => Err(invalid("ids", "JSON Lines and iterables have no id before their text")),
            (Some(field), false) => Ok(TextFormat::JsonLines(field)),
            (None, true) => Ok(TextFormat::WithIds),
            (None, false) => Ok(TextFormat::Detect),
        }
    }

    pub fn shape(&mut self) -> PyResult<ShapeChanges> {
        let mut shape = ShapeChanges::default();
        shape.preset =
            self.take::<String>("preset")?.map(|name| Preset::named(&name)).transpose().map_err(exception)?;
        shape.embed = self.take("embed")?;
        shape.layers = match (self.parsed("layers")?, self.take("lstm")?) {
            (Some(_), Some(_)) => return Err(invalid("lstm", "it takes the place of layers")),
            (layers, widths) => layers.or(widths.map(Layers::Lstm)),
        };
        shape.cutoffs = self.take("cutoffs")?;
        shape.gate = self.take("gate")?;
        shape.weight_norm = self.take("weight_norm")?;
        shape.tied = self.take("tied")?;
        Ok(shape)
    }

    /// Takes all that is left.
    pub fn recipe(self) -> PyResult<RecipeChanges> {
        // One at a time first, since serde's message does not name the field.
        for (name, value) in &self.0 {
            if serde_json::from_value::<RecipeChanges>(json!({name: null})).is_err() {
                return Err(unexpected(name));
            }
            serde_json::from_value::<RecipeChanges>(json!({name: value})).map_err(|cause| invalid(name, cause))?;
        }
        serde_json::from_value(Value::Object(self.0)).map_err(|cause| invalid("the recipe", cause))
    }

    /// Refuses any that are left.
    pub fn finish(self) -> PyResult<()> {
        self.0.keys().next().map_or(Ok(()), |name| Err(unexpected(name)))
    }

    fn parsed<T: std::str::FromStr<Err = gcnn::Error>>(&mut self, name: &str) -> PyResult<Option<T>> {
        self.take::<String>(name)?.map(|text| text.parse()).transpose().map_err(exception)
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
