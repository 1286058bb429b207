//! How many threads the library may use, and the parallel loops of everything but the CPU's kernels.
//!
//! The kernels have [a pool of their own](crate::backend), for jobs that last microseconds. Both take their size from
//! [`count`], and never work at the same time.

use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Result, ensure_setting};

const MAX_THREADS: usize = 1024;

thread_local! {
    static LIMIT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Returns the number that was `asked` for, or else that of `OMP_NUM_THREADS`, or else one for each core.
pub(crate) fn count(asked: Option<usize>) -> Result<usize> {
    let threads = asked.unwrap_or_else(default_count);
    ensure_setting!((1..=MAX_THREADS).contains(&threads), "computing", "threads" = threads, "1 to {MAX_THREADS}");
    Ok(threads)
}

#[cfg(feature = "cli")]
pub(crate) fn parser() -> clap::builder::RangedU64ValueParser<usize> {
    (1..=MAX_THREADS as u64).into()
}

/// Batch jobs and pools of workers set OpenMP's variable to share a machine. Its first number is the outermost limit.
fn default_count() -> usize {
    let variable = std::env::var("OMP_NUM_THREADS").unwrap_or_default();
    let allowed = variable.split(',').next().and_then(|first| first.trim().parse().ok()).filter(|&count| count > 0);
    allowed.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from)).min(MAX_THREADS)
}

/// Limits the parallel loops that this thread starts, for as long as it lives.
#[must_use]
pub(crate) struct Limit {
    earlier: Option<usize>,
}

impl Limit {
    /// `None` keeps the limit that is in force.
    pub fn new(asked: Option<usize>) -> Result<Limit> {
        let threads = count(asked.or(LIMIT.get()))?;
        Ok(Limit { earlier: LIMIT.replace(Some(threads)) })
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        LIMIT.set(self.earlier);
    }
}

/// The number of threads that a parallel loop would have.
pub(crate) fn limit() -> usize {
    LIMIT.get().unwrap_or_else(default_count)
}

/// Returns `work` of each item, in order.
pub(crate) fn map<T: Send, R: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    let items: Vec<T> = items.into_iter().collect();
    match (items.len() > 1).then(pool).flatten() {
        Some(pool) => pool.install(|| items.into_par_iter().map(&work).collect()),
        None => items.into_iter().map(work).collect(),
    }
}

/// Does [`map`], and meanwhile `other`.
pub(crate) fn map_beside<T: Sync, R: Send, O: Send>(
    items: &[T],
    work: impl Fn(&T) -> R + Sync,
    other: impl FnOnce() -> O + Send,
) -> (O, Vec<R>) {
    match pool() {
        Some(pool) => pool.join(other, || items.par_iter().map(&work).collect()),
        None => (other(), items.iter().map(work).collect()),
    }
}

pub(crate) fn sort_unstable_by<T: Send>(items: &mut [T], compare: impl Fn(&T, &T) -> Ordering + Sync) {
    match pool() {
        Some(pool) => pool.install(|| items.par_sort_unstable_by(&compare)),
        None => items.sort_unstable_by(compare),
    }
}

/// Returns `None` if the calling thread is to work alone. That is also all it can do if no more threads may start.
fn pool() -> Option<Arc<ThreadPool>> {
    /// A copy of a process that `fork` makes has none of its threads, so each process has its own pools.
    static POOLS: Mutex<BTreeMap<(u32, usize), Arc<ThreadPool>>> = Mutex::new(BTreeMap::new());
    let threads = limit();
    if threads == 1 {
        return None;
    }
    let mut pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner);
    let key = (std::process::id(), threads);
    if let Some(pool) = pools.get(&key) {
        return Some(pool.clone());
    }
    let pool = Arc::new(ThreadPoolBuilder::new().num_threads(threads).build().ok()?);
    pools.insert(key, pool.clone());
    Some(pool)
}
