//! A scratch folder to run the binary in, and what a run left behind.

use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// The working directory of each command, so that paths in it are relative.
pub struct Scratch(TempDir);

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Asserts that two numbers, or lists of them nested alike, differ by at most `tolerance`.
#[track_caller]
pub fn assert_close(found: &Value, expected: &Value, tolerance: f64) {
    if let (Some(found), Some(expected)) = (found.as_array(), expected.as_array()) {
        assert_eq!(found.len(), expected.len(), "{found:?} against {expected:?}");
        found.iter().zip(expected).for_each(|(found, expected)| assert_close(found, expected, tolerance));
    } else {
        let difference = found.as_f64().unwrap() - expected.as_f64().unwrap();
        assert!(difference.abs() <= tolerance, "{found} against {expected}");
    }
}

impl Scratch {
    pub fn new() -> Scratch {
        Scratch(tempfile::tempdir().unwrap())
    }

    /// Holds `model`, imported from the fixture `fairseq/adaptive`, and that fixture's `text.txt`.
    pub fn with_model() -> Scratch {
        let scratch = Scratch::new();
        scratch.copy_fixture("fairseq/adaptive");
        scratch.run("import checkpoint.pt dict.txt --out model").succeeded();
        scratch
    }

    /// Copies the files of a fixture's folder here.
    pub fn copy_fixture(&self, folder: &str) {
        for entry in fs::read_dir(fixture(folder)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), self.0.path().join(entry.file_name())).unwrap();
        }
    }

    /// Replaces every `old` in a file, which must have one.
    pub fn edit(&self, name: &str, old: &str, new: &str) {
        let content = self.read(name);
        let mut edited = Vec::new();
        let mut rest = &content[..];
        while let Some(at) = rest.windows(old.len()).position(|window| window == old.as_bytes()) {
            edited.extend([&rest[..at], new.as_bytes()].concat());
            rest = &rest[at + old.len()..];
        }
        assert!(rest.len() < content.len(), "{name} has no {old:?}");
        self.write(name, [&edited, rest].concat());
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Makes the file's folders too.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// `arguments` are split at spaces, except inside single quotes. No GPU is visible, so `auto` is the CPU.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gcnn"));
        command.current_dir(&self.0).env("CUDA_VISIBLE_DEVICES", "");
        for (index, part) in arguments.split('\'').enumerate() {
            match index % 2 {
                0 => command.args(part.split_whitespace()),
                _ => command.arg(part),
            };
        }
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        self.feed(arguments, "")
    }

    /// Runs with `input` on stdin.
    pub fn feed(&self, arguments: &str, input: impl AsRef<[u8]>) -> Outcome {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input.as_ref()).unwrap();
        stdin.rewind().unwrap();
        self.command(arguments).stdin(stdin).output().unwrap().into()
    }

    /// Runs from a shell, after the commands in `setup`.
    #[cfg(unix)]
    pub fn run_after(&self, setup: &str, arguments: &str) -> Outcome {
        let gcnn = self.command(arguments);
        let mut shell = Command::new("sh");
        shell.arg("-ec").arg(format!("{setup}; exec \"$0\" \"$@\"")).arg(gcnn.get_program()).args(gcnn.get_args());
        shell.current_dir(&self.0).envs(gcnn.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell.output().unwrap().into()
    }
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Outcome {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Outcome {
    #[track_caller]
    pub fn succeeded(self) -> Outcome {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    /// The JSON Lines of a run that succeeded.
    #[track_caller]
    pub fn records(self) -> Vec<Value> {
        self.succeeded().stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The only JSON line of a run that succeeded.
    #[track_caller]
    pub fn record(self) -> Value {
        let [record] = self.records().try_into().unwrap();
        record
    }

    /// Exit status 1, with one message that contains `cause`.
    #[track_caller]
    pub fn refused(self, cause: &str) -> Outcome {
        self.failed(1, cause)
    }

    /// Exit status 2, with one message that contains `cause`.
    #[track_caller]
    pub fn misused(self, cause: &str) -> Outcome {
        self.failed(2, cause)
    }

    #[track_caller]
    fn failed(self, code: i32, cause: &str) -> Outcome {
        assert_eq!(self.code, Some(code), "{self:#?}");
        let messages: Vec<&str> = self.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(matches!(messages[..], [message] if message.contains(cause)), "expected {cause:?} in {self:#?}");
        self
    }
}
