//! How ranks find each other.
//!
//! Rank 0 listens on a port that the system picks, so the launcher may keep `MASTER_PORT`. It issues an invitation with
//! that port and a fresh secret: through the environment to its children, and otherwise as a file in the run's folder.
//! Nobody honours the invitation of an earlier start, so a rank that reads one tries again until it is replaced.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::launch::{CHILD_VARIABLE, LOOPBACK, Launch, Origin};
use super::{Children, LONGEST_SILENCE, POLL, Team};
use crate::atomic;
use crate::error::{Error, Result};

/// How long ranks wait for each other to start.
const PATIENCE: Duration = Duration::from_secs(300);
/// How long one attempt at a greeting may take.
const GREETING_TIME: Duration = Duration::from_secs(5);
const MAX_GREETING_BYTES: u64 = 256;
const VERSION: u32 = 1;

/// The writing and the reading end.
pub(super) type Connection = (TcpStream, BufReader<TcpStream>);

#[derive(Serialize, Deserialize)]
struct Invitation {
    version: u32,
    host: String,
    port: u16,
    secret: u64,
}

#[derive(Serialize, Deserialize)]
struct Greeting {
    secret: u64,
    rank: usize,
    size: usize,
}

impl Launch {
    /// Waits for all ranks. They must see the same `folder`. See [`Team::watch`] for `give_up`.
    pub fn meet(&self, folder: &Path, give_up: Option<super::GiveUp>) -> Result<Arc<Team>> {
        if self.size == 1 {
            return Ok(Team::alone());
        }
        let mut children = Children::default();
        let connections = match &self.origin {
            Origin::Parent => {
                let (listener, invitation) = invite(LOOPBACK.into(), true)?;
                for rank in 1..self.size {
                    let child = start_child(rank, &invitation);
                    children.0.push(child.map_err(|cause| failure(format!("cannot start rank {rank}: {cause}")))?);
                }
                self.admit(&listener, &invitation, &mut children)?
            }
            Origin::Child { invitation } => {
                vec![self.greet(invitation, None).map_err(|cause| failure(format!("cannot reach rank 0: {cause}")))?]
            }
            Origin::Launcher { job, host, is_local } if self.rank == 0 => {
                let host = host.clone().or_else(|| sysinfo::System::host_name().ok());
                let (listener, invitation) = invite(host.ok_or_else(|| failure("set MASTER_ADDR".into()))?, *is_local)?;
                let path = invitation_path(folder, job);
                atomic::replace(&path, |out| writeln!(out, "{}", json!(invitation)))?;
                let admitted = self.admit(&listener, &invitation, &mut children);
                let _ = fs::remove_file(path);
                admitted?
            }
            Origin::Launcher { job, host, .. } => {
                vec![self.await_invitation(&invitation_path(folder, job), host.as_deref())?]
            }
        };
        let team = Team::new(self.rank, self.size, connections, children);
        team.watch(give_up);
        Ok(team)
    }

    /// Returns the other ranks' connections, in order.
    fn admit(
        &self,
        listener: &TcpListener,
        invitation: &Invitation,
        children: &mut Children,
    ) -> Result<Vec<Connection>> {
        let mut admitted = BTreeMap::new();
        let start = Instant::now();
        while let Some(missing) = (1..self.size).find(|rank| !admitted.contains_key(rank)) {
            if start.elapsed() > PATIENCE {
                return Err(failure(format!("rank {missing} did not come in {} seconds", PATIENCE.as_secs())));
            }
            if let Some(status) = children.0.iter_mut().find_map(|child| child.try_wait().ok()?) {
                return Err(failure(format!("one of them ended first, with {status}")));
            }
            let Ok((stream, _)) = listener.accept() else {
                thread::sleep(POLL);
                continue;
            };
            // Anything else that connects is dropped.
            let Ok((mut connection, Greeting { secret, rank, size })) = hear(stream) else { continue };
            if secret != invitation.secret {
                continue;
            }
            if size != self.size || !(1..size).contains(&rank) || admitted.contains_key(&rank) {
                return Err(failure(format!("a job of {} has no place for another rank {rank} of {size}", self.size)));
            }
            if writeln!(connection.0, "{}", json!(Greeting { secret, rank: 0, size })).is_ok() {
                admitted.insert(rank, connection);
            }
        }
        Ok(admitted.into_values().collect())
    }

    fn await_invitation(&self, path: &Path, host: Option<&str>) -> Result<Connection> {
        let start = Instant::now();
        loop {
            match fs::read_to_string(path).and_then(|invitation| self.greet(&invitation, host)) {
                Ok(connection) => return Ok(connection),
                Err(_) if start.elapsed() < PATIENCE => thread::sleep(10 * POLL),
                Err(cause) => {
                    return Err(failure(format!(
                        "rank 0 was not reached in {} seconds through {}: {cause}; all machines must share that folder",
                        PATIENCE.as_secs(),
                        path.display()
                    )));
                }
            }
        }
    }

    fn greet(&self, invitation: &str, known_host: Option<&str>) -> io::Result<Connection> {
        let Invitation { version, host, port, secret } = serde_json::from_str(invitation)?;
        if version != VERSION {
            return Err(io::Error::other("rank 0 runs another version of gcnn"));
        }
        let host = known_host.unwrap_or(&host);
        let connect = |address| TcpStream::connect_timeout(&address, GREETING_TIME);
        let none = Err(ErrorKind::AddrNotAvailable.into());
        let mut stream = (host, port).to_socket_addrs()?.fold(none, |last, next| last.or_else(|_| connect(next)))?;
        writeln!(stream, "{}", json!(Greeting { secret, rank: self.rank, size: self.size }))?;
        let (connection, answer) = hear(stream)?;
        if (answer.secret, answer.rank) == (secret, 0) { Ok(connection) } else { Err(ErrorKind::InvalidData.into()) }
    }
}

fn failure(problem: String) -> Error {
    Error::Device(format!("the ranks cannot meet: {problem}"))
}

pub(super) fn invitation_path(folder: &Path, job: &str) -> PathBuf {
    folder.join(format!(".ranks-{:016x}", xxhash_rust::xxh3::xxh3_64(job.as_bytes())))
}

fn invite(host: String, is_local: bool) -> Result<(TcpListener, Invitation)> {
    // The IPv6 socket takes both protocols.
    let everywhere = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)), SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0))];
    let listen = || {
        let listener = if is_local { TcpListener::bind((LOOPBACK, 0)) } else { TcpListener::bind(&everywhere[..]) }?;
        listener.set_nonblocking(true)?;
        io::Result::Ok((listener.local_addr()?.port(), listener))
    };
    let (port, listener) = listen().map_err(|cause| failure(format!("rank 0 cannot listen: {cause}")))?;
    Ok((listener, Invitation { version: VERSION, host, port, secret: RandomState::new().hash_one(port) }))
}

/// Runs this process's own command line again.
fn start_child(rank: usize, invitation: &Invitation) -> io::Result<std::process::Child> {
    let mut command = Command::new(env::current_exe()?);
    // Python finds its virtual environment by the name that it was started under.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::arg0(&mut command, env::args_os().next().unwrap_or_default());
    command
        .args(env::args_os().skip(1))
        .env(CHILD_VARIABLE, format!("{rank} {}", json!(invitation)))
        .stdin(Stdio::null())
        .spawn()
}

/// Reads the other end's greeting, and sets the connection up for the rest of the job.
fn hear(stream: TcpStream) -> io::Result<(Connection, Greeting)> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(GREETING_TIME))?;
    let mut reader = BufReader::new(stream.try_clone()?);
    let mut line = String::new();
    reader.by_ref().take(MAX_GREETING_BYTES).read_line(&mut line)?;
    // Heartbeats begin only when the last rank has come.
    stream.set_read_timeout(Some(PATIENCE + LONGEST_SILENCE))?;
    stream.set_write_timeout(Some(LONGEST_SILENCE))?;
    Ok(((stream, reader), serde_json::from_str(&line)?))
}
