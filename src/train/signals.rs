//! Turns the signals that would end the process into a request to save and stop.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Once, OnceLock};
use std::time::Instant;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level;

/// Some programs, such as `timeout`, send one interrupt twice. A person takes longer than this to repeat it.
const ECHO_MILLISECONDS: u64 = 100;
const NEVER: u64 = u64::MAX;

/// The number of the last signal, or 0.
static RECEIVED: AtomicU8 = AtomicU8::new(0);
/// When the first SIGINT came, in milliseconds since the handlers were installed.
static FIRST_INTERRUPT: AtomicU64 = AtomicU64::new(NEVER);
static INSTALLED_AT: OnceLock<Instant> = OnceLock::new();

/// Forgets earlier signals, and catches them for the rest of the process.
pub(super) fn catch() {
    static INSTALL: Once = Once::new();
    RECEIVED.store(0, Relaxed);
    FIRST_INTERRUPT.store(NEVER, Relaxed);
    INSTALL.call_once(|| {
        INSTALLED_AT.get_or_init(Instant::now);
        for signal in [SIGINT, SIGTERM].into_iter().chain(other_fatal_signals()) {
            // SAFETY: the handler only uses atomics, reads the clock and calls `_exit`, which a handler may all do.
            unsafe { low_level::register(signal, move || handle(signal)) }.expect("these can be caught");
        }
    });
}

/// Returns the number of the last signal since [`catch`].
pub(super) fn received() -> Option<u8> {
    Some(RECEIVED.load(Relaxed)).filter(|&signal| signal != 0)
}

fn handle(signal: c_int) {
    RECEIVED.store(signal as u8, Relaxed);
    if signal != SIGINT {
        return;
    }
    let now = INSTALLED_AT.get().map_or(0, |start| start.elapsed().as_millis() as u64);
    let first = FIRST_INTERRUPT.fetch_min(now, Relaxed);
    if now.saturating_sub(first) >= ECHO_MILLISECONDS {
        // Every file is replaced atomically, so this loses only the steps since the last checkpoint.
        low_level::exit(128 + SIGINT);
    }
}

/// A signal that is ignored, as SIGHUP is under `nohup`, or that has a handler, is left as it is.
#[cfg(unix)]
fn other_fatal_signals() -> Vec<c_int> {
    use libc::{SIGALRM, SIGHUP, SIGPROF, SIGQUIT, SIGUSR1, SIGUSR2, SIGVTALRM, SIGXCPU, SIGXFSZ};

    let has_default_action = |&signal: &c_int| {
        // SAFETY: a `sigaction` may be all zeros, and without a new action the call only fills it in.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_DFL
        }
    };
    let mut signals = vec![SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGXCPU, SIGXFSZ];
    #[cfg(target_os = "linux")]
    signals.extend([libc::SIGIO, libc::SIGPWR].into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX()));
    signals.retain(has_default_action);
    signals
}

#[cfg(not(unix))]
fn other_fatal_signals() -> Vec<c_int> {
    Vec::new()
}
