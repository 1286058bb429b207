//! The crate's one error type. Each message names its cause and can be shown to a user as it is.
//!
//! No message names a flag. A client that has flags finds what it needs for its own advice in the fields.

use std::fmt;
use std::path::{Path, PathBuf};

/// Why an operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused to read or write a file.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the operating system said.
        cause: std::io::Error,
    },
    /// A file was read, and does not hold what it should.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A setting has a value that the operation cannot take.
    #[error("{operation}: {name} must be {expected}, not {found}")]
    #[non_exhaustive]
    Setting {
        /// What was being done, such as `training`.
        operation: &'static str,
        /// The setting's field, such as `batch_tokens`.
        name: &'static str,
        /// The values that would do.
        expected: String,
        /// The value that it has.
        found: String,
    },
    /// A setting was given where it has no meaning, or where it conflicts with another.
    #[error("{operation}: {name} cannot be used here: {reason}")]
    #[non_exhaustive]
    Inapplicable {
        /// What was being done.
        operation: &'static str,
        /// The setting's field.
        name: &'static str,
        /// What rules it out.
        reason: String,
    },
    /// An argument cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// A new run would write over something.
    #[error("{}: already holds {occupant}", folder.display())]
    #[non_exhaustive]
    Occupied {
        /// The folder that was to take the run.
        folder: PathBuf,
        /// What is in it.
        occupant: Occupant,
    },
    /// What was asked for is not the run that was started.
    #[error("{}: cannot resume: {conflict}", folder.display())]
    #[non_exhaustive]
    CannotResume {
        /// The run's folder.
        folder: PathBuf,
        /// How the two differ.
        conflict: Conflict,
    },
    /// A learning rate was asked for that suits only another optimiser than the one that was chosen for the text.
    #[error("a learning rate of {lr} is one for nesterov, but the optimiser is muon, whose rates are about 0.01")]
    #[non_exhaustive]
    RateForNesterov {
        /// The rate.
        lr: f32,
    },
    /// Training has made the weights useless. They have not been saved.
    #[error("training has diverged by step {step}, at a learning rate of {lr}: {symptom}")]
    #[non_exhaustive]
    Diverged {
        /// The step after which it was noticed.
        step: u64,
        /// The recipe's learning rate.
        lr: f32,
        /// What was measured.
        symptom: String,
        /// The step of the checkpoint that the run still has, if it has one.
        saved_step: Option<u64>,
    },
    /// The model gave a score that is infinite or not a number.
    #[error("the model's scores are not finite; its weights have probably diverged in training")]
    NotFinite,
    /// The caller's callback asked to stop, before there was anything to save.
    #[error("interrupted")]
    Interrupted,
    /// The device has too little memory.
    #[error(
        "{operation} needs about {} MB of memory, and {} has {} MB free",
        needed_bytes.div_ceil(1_000_000),
        if *is_gpu { "the GPU" } else { "this machine" },
        free_bytes.div_ceil(1_000_000)
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// What the memory is for.
        operation: String,
        /// How much that takes.
        needed_bytes: usize,
        /// How much there is.
        free_bytes: usize,
        /// Whether it is a GPU's memory and not the host's.
        is_gpu: bool,
        /// What would fit.
        remedy: Remedy,
    },
    /// The device is missing or has failed, or another rank has.
    #[error("{0}")]
    Device(String),
    /// This process is a rank that another one started, and that one reports the failure.
    #[error("{0}")]
    ReportedByParent(Box<Error>),
}

/// What keeps a folder from taking a new run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Occupant {
    /// A run with a checkpoint, which can be resumed.
    Run,
    /// A run's model without its checkpoint, from which another run can start.
    ModelWithoutCheckpoint,
    /// A model that no run made.
    Model,
    /// A file of this name, which is not a run's.
    File(&'static str),
}

/// How a request differs from the run that it is to resume.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conflict {
    /// No data was named, and the run was not trained on the built-in corpus.
    NoData,
    /// This part of the data differs: the vocabulary, the training text or the validation text.
    Data(&'static str),
    /// The shape differs, as described.
    Shape(String),
    /// A setting that decides the batches differs, as described.
    Batches(String),
    /// The optimiser differs, as described.
    Optimizer(String),
    /// The run started from this other model, or from none.
    Start(Option<PathBuf>),
}

/// How to make work fit in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// Divide each update's batch into this many passes.
    Accumulate(usize),
    /// Use a smaller model. Its parameters take this many bytes.
    SmallerModel(usize),
    /// Use smaller batches, or free some of the device's memory.
    SmallerBatches,
}

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Returns a function for `map_err` that attaches `path` to an I/O error.
    pub fn io(path: &Path) -> impl Fn(std::io::Error) -> Error {
        move |cause| Error::Io { path: path.to_owned(), cause }
    }

    /// Makes an [`Error::File`]. The problem completes a sentence whose subject is the file.
    pub fn file(path: &Path, problem: impl ToString) -> Error {
        Error::File { path: path.to_owned(), problem: problem.to_string() }
    }

    pub(crate) fn cannot_resume(folder: &Path) -> impl Fn(Conflict) -> Error {
        move |conflict| Error::CannotResume { folder: folder.to_owned(), conflict }
    }

    pub(crate) fn inapplicable(operation: &'static str, name: &'static str, reason: impl ToString) -> Error {
        Error::Inapplicable { operation, name, reason: reason.to_string() }
    }
}

impl fmt::Display for Occupant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Occupant::Run => f.write_str("a run"),
            Occupant::ModelWithoutCheckpoint => f.write_str("a model, but no checkpoint to go on from"),
            Occupant::Model => f.write_str("a model, and is not a run"),
            Occupant::File(name) => write!(f, "{name}, and is not a run"),
        }
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Conflict::NoData => f.write_str("the run has data of its own, and none is named"),
            Conflict::Data(part) => write!(f, "the run has other data: the {part} differs"),
            Conflict::Shape(difference) => write!(f, "the run has another shape: {difference}"),
            Conflict::Batches(difference) => write!(f, "the run has other batches: {difference}"),
            Conflict::Optimizer(difference) => write!(f, "the run has another optimiser: {difference}"),
            Conflict::Start(Some(model)) => write!(f, "the run started from another model, {}", model.display()),
            Conflict::Start(None) => f.write_str("the run started from no model"),
        }
    }
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;

/// Returns [`Error::Setting`] unless the condition holds: `ensure_setting!(top_k > 0, "generating", "top_k" = top_k,
/// "at least 1")`.
macro_rules! ensure_setting {
    ($condition:expr, $operation:expr, $name:tt = $found:expr, $($expected:tt)+) => {
        if !$condition {
            return Err($crate::Error::Setting {
                operation: $operation,
                name: $name,
                expected: format!($($expected)+),
                found: $found.to_string(),
            });
        }
    };
}
pub(crate) use ensure_setting;
