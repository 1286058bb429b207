//! What cases are made of: models, data, devices and comparisons.

pub mod compare;
mod design;
mod platform;
mod random;
mod specimen;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use design::{Design, GATES, Node, Operation, Output};
pub use platform::{Platform, Setup};
pub use random::{Random, Sequence, batch};
pub use specimen::{Specimen, parameter_bits, read_gradients, read_parameters, write_parameters};

/// A parameter or its gradient, in the shape that it has in a model's file.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct Values {
    pub shape: Vec<usize>,
    pub data: Vec<f64>,
}

/// Parameters or gradients, by name.
pub type Tensors = BTreeMap<String, Values>;

impl From<&gcnn::Array> for Values {
    fn from(array: &gcnn::Array) -> Values {
        Values { shape: array.shape().to_vec(), data: widen(array.values()) }
    }
}

/// The committed fixtures. `GCNN_FIXTURES` names the folder on a machine that has only the test binary.
pub fn fixtures_folder() -> PathBuf {
    folder("GCNN_FIXTURES", "tests/fixtures")
}

/// Reference data that is not part of the repository, and may be absent. `GCNN_SHARED` names another folder.
pub fn shared_folder() -> PathBuf {
    folder("GCNN_SHARED", "../shared")
}

fn folder(variable: &str, default: &str) -> PathBuf {
    match std::env::var_os(variable) {
        Some(path) => path.into(),
        None => Path::new(env!("CARGO_MANIFEST_DIR")).join(default),
    }
}

/// What has been added to each of `before`.
pub fn change(before: &Tensors, after: &Tensors) -> Tensors {
    let subtract = |(name, after): (&String, &Values)| {
        let data = after.data.iter().zip(&before[name].data).map(|(after, before)| after - before).collect();
        (name.clone(), Values { shape: after.shape.clone(), data })
    };
    after.iter().map(subtract).collect()
}

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| f64::from(value)).collect()
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// The default step, with dropout at `rate`.
pub fn step_with_dropout(rate: f32) -> gcnn::Step {
    let mut step = gcnn::Step::default();
    step.dropout = rate;
    step.seed = 0x5eed_0123_4567;
    step
}
