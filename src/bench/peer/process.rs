//! The peer's Python process. Its program is part of this build, so it needs no checkout and no package of ours.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;
use std::{env, fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::Library;
use crate::backend::DeviceInfo;
use crate::error::{Error, Result};

macro_rules! modules {
    ($($name:ident)+) => { [$((concat!(stringify!($name), ".py"), include_str!(concat!(stringify!($name), ".py")))),+] };
}

const PACKAGE: [(&str, &str); 14] =
    modules!(__init__ batch deployed device forms kernels layers scan softmax steps update weights work worker);
/// A missing library is told in a reply like any other fault, and not in a traceback.
const MAIN: &str = "\
import json
try:
    from gcnn_peer.worker import main
except ImportError as error:
    print(json.dumps({'error': str(error)}))
else:
    main()
";
/// Without these, glibc maps every large tensor afresh, and a CPU step spends much of its time in page faults.
const MALLOC_SETTINGS: [(&str, &str); 2] = [("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "1099511627776")];
const START_LIMIT: Duration = Duration::from_secs(300);

pub(super) struct Process {
    child: Child,
    replies: Receiver<String>,
    version: Value,
    _program: TempDir,
}

impl Process {
    pub fn start(library: Library, device: &DeviceInfo) -> Result<Process> {
        let program = tempfile::tempdir().map_err(Error::io(&env::temp_dir()))?;
        let package = program.path().join("gcnn_peer");
        let write = || {
            fs::create_dir(&package)?;
            PACKAGE.iter().try_for_each(|(name, text)| fs::write(package.join(name), text))?;
            fs::write(program.path().join("__main__.py"), MAIN)
        };
        write().map_err(Error::io(&package))?;

        let python = env::var_os("GCNN_PYTHON").unwrap_or("python3".into());
        let cannot_start = |cause: &dyn std::fmt::Display| {
            let python = python.display();
            Error::Invalid(format!("{python} cannot run the peer ({cause}): install it there, or set GCNN_PYTHON"))
        };
        let mut command = Command::new(&python);
        command.arg(program.path()).envs(MALLOC_SETTINGS).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().map_err(|cause| cannot_start(&cause))?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let (sender, replies) = channel();
        thread::spawn(move || lines.map_while(std::io::Result::ok).try_for_each(|line| sender.send(line)));

        let mut process = Process { child, replies, version: Value::Null, _program: program };
        let threads = device.threads.map_or_else(|| crate::threads::count(None), Ok)?;
        let request = json!({"library": library, "device": device.device, "threads": threads});
        process.version =
            process.ask(&request, &[], START_LIMIT).map_err(|cause| cannot_start(&cause))?["version"].take();
        Ok(process)
    }

    /// The library's version.
    pub fn version(&self) -> &Value {
        &self.version
    }

    pub fn ask(&mut self, request: &Value, weights: &[Vec<f32>], limit: Duration) -> Result<Value> {
        let input = self.child.stdin.as_mut().expect("it is piped");
        let line = format!("{request}\n");
        let mut pieces = [line.as_bytes()].into_iter().chain(weights.iter().map(|values| bytemuck::cast_slice(values)));
        // If the process has stopped reading, its reply or the lack of one says why.
        let _ = pieces.try_for_each(|bytes| input.write_all(bytes));
        let problem = match self.replies.recv_timeout(limit).map(|line| serde_json::from_str::<Value>(&line)) {
            Ok(Ok(reply)) => match reply["error"].as_str() {
                None => return Ok(reply),
                Some(problem) => problem.to_owned(),
            },
            Ok(Err(cause)) => format!("its reply is not JSON: {cause}"),
            Err(RecvTimeoutError::Timeout) => format!("it took more than {} s", limit.as_secs_f64()),
            Err(RecvTimeoutError::Disconnected) => "its process has ended".to_owned(),
        };
        Err(Error::Invalid(problem))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
