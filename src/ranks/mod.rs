//! The processes of one training job, one for each GPU: how they are started, find each other, and agree.
//!
//! Gradients go through NCCL. Everything else goes over a TCP connection from each rank to rank 0, which is also how a
//! rank's death is noticed: NCCL often just waits.

mod launch;
mod meeting;
mod membership;

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::TcpStream;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

pub(crate) use launch::Launch;
pub(crate) use membership::Membership;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{Error, Result};

const POLL: Duration = Duration::from_millis(10);
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A machine that loses power closes no connection, so a rank that is silent for this long counts as dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);
/// How long a rank has to end by itself once another is lost.
const GRACE: Duration = Duration::from_secs(20);
/// NCCL can hang while every rank lives, so a wait for it ends the job after this many seconds, or the variable's.
const COLLECTIVE_SECONDS: u32 = 600;
const COLLECTIVE_VARIABLE: &str = "GCNN_COLLECTIVE_TIMEOUT";
const RESUME: &str = "the run can be resumed from its last checkpoint";

/// Ends the process, given the reason.
pub(crate) type GiveUp = fn(&str) -> !;

/// One line of JSON on a connection.
#[derive(Serialize, Deserialize)]
enum Message {
    Value(Value),
    Alive,
    Failed(String),
}

/// Why the job cannot go on.
struct Loss {
    reason: String,
    /// The other rank said why before it went.
    explained: bool,
}

struct Link {
    stream: Mutex<TcpStream>,
    inbox: Mutex<Receiver<Value>>,
}

/// One rank's view of its job.
pub(crate) struct Team {
    pub rank: usize,
    pub size: usize,
    /// Rank 0 has a link to each other rank, in order, and those have one to rank 0.
    links: Vec<Link>,
    loss: Arc<OnceLock<Loss>>,
    has_ended: AtomicBool,
    children: Mutex<Children>,
    /// When the present wait for a collective began, and how long it may take.
    wait: Mutex<Option<(Instant, Duration)>>,
}

/// A wait for collectives is limited for as long as this lives.
pub(crate) struct WaitLimit {
    team: Arc<Team>,
    outer: Option<(Instant, Duration)>,
}

impl Drop for WaitLimit {
    fn drop(&mut self) {
        *lock(&self.team.wait) = self.outer;
    }
}

/// The ranks that this process started. They do not outlive it.
#[derive(Default)]
struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

impl Team {
    pub fn alone() -> Arc<Team> {
        Team::new(0, 1, Vec::new(), Children::default())
    }

    fn new(rank: usize, size: usize, connections: Vec<meeting::Connection>, children: Children) -> Arc<Team> {
        let loss = Arc::new(OnceLock::new());
        let link = |(index, (stream, reader))| {
            let peer = if rank == 0 { index + 1 } else { 0 };
            let loss = loss.clone();
            let (sender, inbox) = channel();
            thread::spawn(move || loss.set(listen(peer, reader, &sender)).is_ok());
            Link { stream: Mutex::new(stream), inbox: Mutex::new(inbox) }
        };
        let links = connections.into_iter().enumerate().map(link).collect();
        Arc::new(Team {
            rank,
            size,
            links,
            loss,
            has_ended: AtomicBool::new(false),
            children: Mutex::new(children),
            wait: Mutex::new(None),
        })
    }

    /// Rank 0 is the one that writes files and reports progress.
    pub fn leads(&self) -> bool {
        self.rank == 0
    }

    /// Every rank's value, in order. All ranks make the same sequence of these calls.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        if self.size == 1 {
            return Ok(vec![own]);
        }
        let all = if self.leads() {
            let others = self.links.iter().map(|link| self.receive(link));
            let all = [Ok(json!(own))].into_iter().chain(others).collect::<Result<Value>>()?;
            self.send(&Message::Value(all.clone()));
            all
        } else {
            self.send(&Message::Value(json!(own)));
            self.receive(&self.links[0])?
        };
        serde_json::from_value(all).map_err(|cause| Error::Device(format!("the ranks are out of step: {cause}")))
    }

    /// Rank 0's value.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, own: Option<T>) -> Result<T> {
        self.exchange(own)?.swap_remove(0).ok_or_else(|| Error::Device("the ranks are out of step".into()))
    }

    /// Returns the sum of every rank's value, with the same bits on each.
    pub fn sum(&self, own: f64) -> Result<f64> {
        // The values travel as bits, since JSON has no NaN.
        Ok(self.exchange(own.to_bits())?.into_iter().map(f64::from_bits).sum())
    }

    /// Covers calls that may wait for a collective. If they take too long, the job ends as if a rank had been lost.
    pub fn limit_wait(self: &Arc<Self>) -> Result<WaitLimit> {
        let seconds = match std::env::var(COLLECTIVE_VARIABLE) {
            Ok(text) => launch::parse(COLLECTIVE_VARIABLE, &text)? as u64,
            Err(_) => COLLECTIVE_SECONDS.into(),
        };
        let outer = lock(&self.wait).replace((Instant::now(), Duration::from_secs(seconds)));
        Ok(WaitLimit { team: self.clone(), outer })
    }

    /// Fails once another rank has, or a collective has hung.
    pub fn check(&self) -> Result<()> {
        self.loss.get().map_or(Ok(()), |loss| Err(Error::Device(loss.reason.clone())))
    }

    /// Ends a job that went well, after its last exchange.
    pub fn finish(&self) {
        self.has_ended.store(true, Relaxed);
        lock(&self.children).0.iter_mut().for_each(|child| drop(child.wait()));
    }

    /// Tells the others of `error`, and returns the best account of what went wrong.
    pub fn fail(&self, error: Error) -> Error {
        let own = error.to_string();
        let is_first = self.loss.get().is_none_or(|loss| loss.reason != own);
        self.send(&Message::Failed(if is_first { format!("rank {} failed: {own}", self.rank) } else { own.clone() }));
        // The device may fail because a rank has died, a moment before its connection says so.
        let may_follow = self.size > 1 && matches!(error, Error::Device(_));
        let start = Instant::now();
        while may_follow && self.loss.get().is_none() && start.elapsed() < HEARTBEAT {
            thread::sleep(POLL);
        }
        self.has_ended.store(true, Relaxed);
        let error = match self.loss.get().filter(|_| may_follow && is_first) {
            Some(Loss { reason, explained: false }) => Error::Device(reason.clone()),
            Some(Loss { reason, .. }) if !reason.ends_with(&own) => Error::Device(format!("{own}; {reason}")),
            _ => error,
        };
        *lock(&self.children) = Children::default();
        error
    }

    /// Whether a rank has ended without saying why.
    pub fn has_vanished(&self) -> bool {
        self.loss.get().is_some_and(|loss| !loss.explained)
    }

    /// Starts the heartbeat. A call into NCCL or the driver can wait for a dead rank for ever, so if one is lost and
    /// this rank does not end, `give_up` is called with the reason and must end the process.
    fn watch(self: &Arc<Self>, give_up: Option<GiveUp>) {
        let team = self.clone();
        thread::spawn(move || {
            let mut lost_at = None;
            while !team.has_ended.load(Relaxed) {
                if let Some((_, limit)) = lock(&team.wait).filter(|(start, limit)| start.elapsed() > *limit) {
                    let (rank, seconds) = (team.rank, limit.as_secs());
                    let reason = format!("rank {rank} has waited {seconds} seconds for NCCL; {RESUME}");
                    team.loss.get_or_init(|| Loss { reason, explained: true });
                }
                if let Some((loss, give_up)) = team.loss.get().zip(give_up)
                    && lost_at.get_or_insert_with(Instant::now).elapsed() > GRACE
                {
                    give_up(&loss.reason);
                }
                team.send(&Message::Alive);
                thread::sleep(HEARTBEAT);
            }
        });
    }

    /// A connection that is broken is reported by its listener.
    fn send(&self, message: &Message) {
        let line = format!("{}\n", json!(message));
        self.links.iter().for_each(|link| drop(lock(&link.stream).write_all(line.as_bytes())));
    }

    fn receive(&self, link: &Link) -> Result<Value> {
        loop {
            // Looked at first, since a rank may send its last value and then end.
            let health = self.check();
            match lock(&link.inbox).recv_timeout(POLL) {
                Ok(value) => return Ok(value),
                Err(_) => health?,
            }
        }
    }
}

/// Passes on what `peer` sends, for as long as it lives.
fn listen(peer: usize, mut reader: BufReader<TcpStream>, inbox: &Sender<Value>) -> Loss {
    let how = loop {
        let mut line = String::new();
        match reader.read_line(&mut line).and_then(|_| Ok(serde_json::from_str(&line)?)) {
            Ok(Message::Value(value)) => drop(inbox.send(value)),
            Ok(Message::Alive) => drop(reader.get_ref().set_read_timeout(Some(LONGEST_SILENCE))),
            Ok(Message::Failed(reason)) => return Loss { reason, explained: true },
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                break format!("has not answered for {} seconds", LONGEST_SILENCE.as_secs());
            }
            Err(_) => break "has ended unexpectedly".to_owned(),
        }
    };
    Loss { reason: format!("rank {peer} {how}; {RESUME}"), explained: false }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests;
