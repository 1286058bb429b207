//! Words the library's errors for the command line: settings become flags, and advice is added.

use gcnn::{Conflict, Error, Occupant, Remedy};

use crate::cli::output::grouped;

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(gcnn::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;

pub(crate) fn explain(error: &Error) -> String {
    match error {
        Error::Setting { name, expected, found, .. } => format!("{} must be {expected}, not {found}", flag(name)),
        Error::Inapplicable { name, reason, .. } => format!("{} cannot be used here: {reason}", flag(name)),
        _ => advice(error).map_or_else(|| error.to_string(), |advice| format!("{error}; {advice}")),
    }
}

/// A setting's flag is named after its field.
fn flag(setting: &str) -> String {
    match setting {
        "format" => "--input, --field and --ids".to_owned(),
        _ => format!("--{}", setting.replace('_', "-")),
    }
}

fn advice(error: &Error) -> Option<String> {
    Some(match error {
        Error::Occupied { occupant: Occupant::Run, .. } => "choose another --out, or go on with --resume".into(),
        Error::Occupied { occupant: Occupant::ModelWithoutCheckpoint, .. } => {
            "start a new run from it with --init and another --out".into()
        }
        Error::Occupied { .. } => "choose another --out".into(),
        Error::CannotResume { conflict: Conflict::NoData, .. } => "give the same DATA again".into(),
        Error::CannotResume { conflict: Conflict::Start(_), .. } => "leave out --init, or choose another --out".into(),
        Error::CannotResume { conflict: Conflict::Optimizer(_), .. } => {
            "leave out --optimizer, or start a new run from it with --init".into()
        }
        Error::RateForNesterov { .. } => {
            "--lr changes only the rate, so add --preset small for the paper's layers and \
             optimiser, which it used to bring, or name an --optimizer"
                .into()
        }
        Error::Diverged { saved_step: None, .. } => "try a lower --lr, or a --clip that is small but not 0".into(),
        Error::Diverged { saved_step: Some(step), .. } => {
            format!(
                "the run keeps step {}, so --resume with a lower --lr, or a --clip that is small but not 0",
                grouped(*step)
            )
        }
        Error::OutOfMemory { remedy: Remedy::Accumulate(passes), .. } => {
            format!("use --accumulate {passes}, or a smaller --batch-tokens")
        }
        Error::OutOfMemory { remedy: Remedy::SmallerModel(bytes), .. } => format!(
            "the parameters take {} MB of that, so make the model smaller with --preset, --embed, --layers, --lstm, \
             --cutoffs or --max-vocab",
            grouped(bytes.div_ceil(1_000_000))
        ),
        Error::OutOfMemory { .. } => "use a smaller --batch-tokens, or train with --accumulate".into(),
        _ => return None,
    })
}
