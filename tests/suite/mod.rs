//! The numerical tests of every backend. Cases use the public API, and compare it with a naive f64 [`oracle`] or with
//! the recorded results of other implementations.

mod batches;
mod blocks;
mod convolution;
mod determinism;
mod fixtures;
mod formats;
mod lstm;
mod oracle;
mod ranges;
mod scan;
mod softmax;
mod states;
mod support;
mod tapes;
mod training;
mod updates;

use std::sync::Arc;

use gcnn::Device;
use libtest_mimic::{Completion, Trial};
pub use support::Platform;

/// One test, which panics if it fails.
struct Case {
    name: String,
    run: Box<dyn FnOnce(&Platform) + Send>,
    /// The optional data that the case needs and this machine lacks.
    missing: Option<String>,
}

impl Case {
    fn new(name: impl Into<String>, run: impl FnOnce(&Platform) + Send + 'static) -> Case {
        Case { name: name.into(), run: Box::new(run), missing: None }
    }
}

/// Cases named after their functions.
macro_rules! cases {
    ($($function:ident),+ $(,)?) => {
        vec![$($crate::suite::Case::new(stringify!($function), $function)),+]
    };
}
use cases;

/// Every case for a kind of device, named `family::subject::case`. An error is the reason why none of them can run.
pub fn trials(family: &str, device: Device, platform: Result<Platform, String>) -> Vec<Trial> {
    let subjects = [
        ("batches", batches::cases()),
        ("blocks", blocks::cases()),
        ("convolution", convolution::cases()),
        ("determinism", determinism::cases(device)),
        ("fixtures", fixtures::cases()),
        ("formats", formats::cases(device)),
        ("lstm", lstm::cases()),
        ("ranges", ranges::cases()),
        ("scan", scan::cases()),
        ("softmax", softmax::cases()),
        ("states", states::cases()),
        ("tapes", tapes::cases()),
        ("training", training::cases(device)),
        ("updates", updates::cases()),
    ];
    let is_required = std::env::var_os("GCNN_REQUIRE_CUDA").is_some_and(|value| value == "1");
    let platform = platform.map(Arc::new);
    let trial = |subject: &str, Case { name, run, missing }| {
        let platform = platform.clone();
        Trial::ignorable_test(format!("{family}::{subject}::{name}"), move || match (platform, missing) {
            (Ok(platform), None) => {
                run(&platform);
                Ok(Completion::Completed)
            }
            (Err(reason), _) if device == Device::Cpu => Err(reason.into()),
            (Err(reason), _) if is_required => Err(format!("GCNN_REQUIRE_CUDA=1, but {reason}").into()),
            (_, Some(reason)) if is_required && std::env::var_os("GCNN_SHARED").is_some() => Err(reason.into()),
            (Err(reason), _) | (_, Some(reason)) => Ok(Completion::ignored_with(reason)),
        })
    };
    subjects.into_iter().flat_map(|(subject, cases)| cases.into_iter().map(move |case| trial(subject, case))).collect()
}

/// The tests of the oracle and of the comparisons themselves, which need no device.
pub fn oracle_trials() -> Vec<Trial> {
    let trial = |(name, test): (&str, fn())| {
        Trial::test(format!("oracle::{name}"), move || {
            test();
            Ok(())
        })
    };
    oracle::tests::ALL.into_iter().map(trial).collect()
}
