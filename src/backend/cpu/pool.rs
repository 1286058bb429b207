//! A thread pool for jobs that last microseconds.
//!
//! The caller works too, and waits only for tasks that have begun, so a sleeping thread delays nobody. Idle threads
//! spin briefly before they sleep, since a pass is hundreds of jobs in quick succession.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{mem, process};

use super::memory::{Memory, Meter};
use super::simd::Packet;
use crate::error::{Error, Result};

/// How often a waiting thread looks at its flag before it starts to offer its core to others.
const SPINS: usize = 256;
/// How long an idle worker stays awake.
const AWAKE: Duration = Duration::from_micros(200);
/// Roughly how many floats make a task of a memory-bound job worth handing over.
const TASK_FLOATS: usize = 1 << 14;

pub(super) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The process that has the workers. A copy of it that `fork` makes has none, and works alone.
    process: u32,
    /// The calling thread's scratch memory. Its lock also keeps jobs from overlapping.
    scratch: Mutex<Memory>,
}

#[derive(Default)]
struct Shared {
    /// A [`Job`] on the caller's stack, or null.
    job: AtomicPtr<()>,
    /// The number of jobs so far. A change wakes the workers.
    epoch: AtomicUsize,
    /// How many workers may be looking at `job`.
    inside: AtomicUsize,
    closed: AtomicBool,
}

struct Job<'a> {
    task: &'a (dyn Fn(usize, &mut [Packet]) + Sync),
    count: usize,
    next: AtomicUsize,
    panicked: AtomicBool,
}

impl Job<'_> {
    /// Claims tasks and runs them until none is left.
    fn drain(&self, scratch: &mut [Packet]) {
        let work = || loop {
            let index = self.next.fetch_add(1, Relaxed);
            if index >= self.count {
                break;
            }
            (self.task)(index, scratch);
        };
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

impl Pool {
    pub fn new(threads: usize, scratch_packets: usize, meter: &Arc<Meter>) -> Result<Pool> {
        let scratch = Mutex::new(Memory::new(meter, scratch_packets)?);
        let mut pool = Pool { shared: Arc::default(), workers: Vec::new(), process: process::id(), scratch };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let scratch = Memory::new(meter, scratch_packets)?;
            let worker = thread::Builder::new().name(format!("gcnn-{index}")).spawn(move || shared.serve(scratch));
            pool.workers.push(worker.map_err(|why| Error::Device(format!("cannot start {threads} threads: {why}")))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    fn is_forked(&self) -> bool {
        process::id() != self.process
    }

    /// Calls `task` once for each index below `count`, with its thread's scratch memory. Tasks start no jobs.
    pub fn run(&self, count: usize, task: &(dyn Fn(usize, &mut [Packet]) + Sync)) {
        let mut scratch = self.scratch.lock().unwrap_or_else(PoisonError::into_inner);
        if count <= 1 || self.workers.is_empty() || self.is_forked() {
            for index in 0..count {
                task(index, scratch.as_mut());
            }
            return;
        }
        let job = Job { task, count, next: AtomicUsize::new(0), panicked: AtomicBool::new(false) };
        self.shared.job.store((&raw const job).cast_mut().cast(), SeqCst);
        self.shared.epoch.fetch_add(1, SeqCst);
        for worker in self.workers.iter().take(count - 1) {
            worker.thread().unpark();
        }
        job.drain(scratch.as_mut());
        self.shared.job.store(std::ptr::null_mut(), SeqCst);
        wait_until(|| self.shared.inside.load(SeqCst) == 0, thread::yield_now);
        assert!(!job.panicked.load(Relaxed), "a CPU kernel panicked");
    }

    /// Covers `0..count` with ranges of items, each of which touches about `floats` floats. The ranges do not depend
    /// on the number of threads.
    pub fn split(&self, count: usize, floats: usize, task: &(dyn Fn(Range<usize>, &mut [Packet]) + Sync)) {
        let size = items_per_task(floats);
        self.run(count.div_ceil(size), &|index, scratch| {
            let first = index * size;
            task(first..count.min(first + size), scratch);
        });
    }

    /// Does what [`Pool::split`] does, for items of `item_len` values of `output`. A task gets its first item's index.
    pub fn split_mut<T: Send>(
        &self,
        output: &mut [T],
        item_len: usize,
        floats: usize,
        task: &(dyn Fn(usize, &mut [T]) + Sync),
    ) {
        let size = items_per_task(floats);
        let chunks = output.chunks_mut(size * item_len).enumerate();
        let count = chunks.len();
        let chunks = Mutex::new(chunks);
        self.run(count, &|_, _| {
            let claimed = chunks.lock().unwrap_or_else(PoisonError::into_inner).next();
            let (index, chunk) = claimed.expect("there is a chunk for each task");
            task(index * size, chunk);
        });
    }
}

fn items_per_task(floats: usize) -> usize {
    TASK_FLOATS.div_ceil(floats.max(1))
}

impl Shared {
    fn serve(&self, mut scratch: Memory) {
        let mut seen = 0;
        while !self.closed.load(SeqCst) {
            let idle_since = Instant::now();
            let rest = || if idle_since.elapsed() < AWAKE { thread::yield_now() } else { thread::park() };
            wait_until(|| self.epoch.load(SeqCst) != seen, rest);
            seen = self.epoch.load(SeqCst);
            self.inside.fetch_add(1, SeqCst);
            // SAFETY: the caller withdraws its job and then waits for `inside` to be zero, so a job seen after the
            // increment outlives the decrement.
            if let Some(job) = unsafe { self.job.load(SeqCst).cast::<Job>().as_ref() } {
                job.drain(scratch.as_mut());
            }
            self.inside.fetch_sub(1, SeqCst);
        }
    }
}

fn wait_until(done: impl Fn() -> bool, rest: impl Fn()) {
    let mut spins = 0;
    while !done() {
        spins += 1;
        if spins < SPINS { std::hint::spin_loop() } else { rest() }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.is_forked() {
            return mem::forget(mem::take(&mut self.workers));
        }
        self.shared.closed.store(true, SeqCst);
        self.shared.epoch.fetch_add(1, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A task's panic has already been raised by `run`.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_after_a_panic() {
        let pool = Pool::new(4, 1, &Arc::default()).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(9, &|index, _| assert_ne!(index, 5)))).is_err());
        for count in 0..200 {
            let runs: Vec<AtomicUsize> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            pool.run(count, &|index, _| _ = runs[index].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }
}
