//! Computing without the interpreter's lock, in a process that may fork at any time.
//!
//! A fork copies locks as they are, and no thread but its own. So it first waits until no thread is inside the library.
//! A thread enters only while it has the interpreter's lock, which the forking thread then holds.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::errors::exception;

static THREADS_INSIDE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The library itself forks to start other ranks, and must not then wait for its own thread.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Counts a thread as inside the library for as long as it lives.
struct Inside;

impl Inside {
    fn enter(_has_the_lock: Python) -> Inside {
        THREADS_INSIDE.fetch_add(1, SeqCst);
        IS_INSIDE.set(true);
        Inside
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        IS_INSIDE.set(false);
        THREADS_INSIDE.fetch_sub(1, SeqCst);
    }
}

/// Runs `work` while other Python threads go on.
pub fn compute<T: Send>(py: Python, work: impl FnOnce() -> gcnn::Result<T> + Send) -> PyResult<T> {
    compute_with_pauses(py, |_| work())
}

/// As [`compute`], for work that hands control back now and then. An exception in a pause outranks the work's result.
pub fn compute_with_pauses<T: Send>(
    py: Python,
    work: impl FnOnce(&mut Pauses) -> gcnn::Result<T> + Send,
) -> PyResult<T> {
    let mut pauses = Pauses { inside: Some(Inside::enter(py)), raised: None };
    let result = py.detach(|| {
        let result = work(&mut pauses);
        pauses.inside = None;
        result
    });
    pauses.raised.map_or(result.map_err(exception), Err)
}

/// The way back to the interpreter from inside the library.
pub struct Pauses {
    inside: Option<Inside>,
    raised: Option<PyErr>,
}

impl Pauses {
    /// Runs Python's signal handlers.
    pub fn check(&mut self) -> ControlFlow<()> {
        self.pause(|_| Ok(()))
    }

    /// Runs Python's signal handlers and then `call`. It breaks once either has raised, and calls nothing after that.
    pub fn pause(&mut self, call: impl FnOnce(Python) -> PyResult<()>) -> ControlFlow<()> {
        if self.raised.is_none() {
            self.inside = None;
            let has_attached = Python::try_attach(|py| {
                self.raised = py.check_signals().and_then(|()| call(py)).err();
                self.inside = Some(Inside::enter(py));
            });
            // Python is exiting, and this is a daemon thread.
            if has_attached.is_none() {
                return ControlFlow::Break(());
            }
        }
        if self.raised.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

/// Call this before any work whose result is an array. The `numpy` crate would load NumPy only then, and panic if a
/// Ctrl-C is waiting.
pub fn load_numpy(py: Python) -> PyResult<()> {
    static LOADED: PyOnceLock<()> = PyOnceLock::new();
    LOADED.get_or_try_init(py, || numpy::get_array_module(py).map(|_| drop(numpy::dtype::<f32>(py)))).copied()
}

#[cfg(unix)]
pub fn watch_for_forks() {
    extern "C" fn before() {
        while !IS_INSIDE.get() && THREADS_INSIDE.load(SeqCst) > 0 {
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
    }
    // SAFETY: the handler only sleeps and reads atomics, and Python never unloads a module.
    unsafe { libc::pthread_atfork(Some(before), None, None) };
}

#[cfg(not(unix))]
pub fn watch_for_forks() {}
