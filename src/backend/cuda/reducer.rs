//! A rank's part in data parallelism: collectives on a second stream, within the graph of a step's last pass.
//!
//! NCCL requires that ranks launch graphs that they captured together. So they all give that pass the same shape, and
//! if one of them lacks its graph, all capture it.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::abi::Address;
use super::device::device_count;
use super::driver::{Event, Stream};
use super::kernels::Ready;
use super::layout::PlanShape;
use super::nccl::{Communicator, Operation};
use super::plan::{Collective, reserved_sms};
use super::target::Target;
use crate::error::{Error, Result};
use crate::ranks::{Team, WaitLimit};

/// The host is a step ahead of the device, so it can afford to be late.
const POLL: Duration = Duration::from_micros(100);

pub struct Reducer {
    team: Arc<Team>,
    communicator: Communicator,
    main: Arc<Stream>,
    side: Arc<Stream>,
    /// The first is recorded on the main stream, and the second on the side stream.
    computed: Event,
    reduced: Event,
    /// The size and kind of each collective that has run outside a graph.
    rehearsed: Vec<(usize, Operation)>,
}

/// Adds advice to an error that came while the ranks connect. A launcher that shows each rank only its own GPU keeps
/// NCCL from the others, and all that NCCL says of it is "invalid device ordinal", in its debugging output.
pub fn mention_hidden_gpus(error: Error) -> Error {
    match error {
        Error::Device(problem) if problem.starts_with("NCCL") && device_count().is_ok_and(|count| count == 1) => {
            Error::Device(format!(
                "{problem}. This rank sees only one GPU, and NCCL may need to see the others': under srun, ask for \
                 --gpus-per-node in place of --gpus-per-task, or add --gpu-bind=none"
            ))
        }
        other => other,
    }
}

impl Reducer {
    pub fn join(team: Arc<Team>, main: Arc<Stream>, target: &Target) -> Result<Reducer> {
        let communicator = Communicator::join(team.clone(), main.context.clone(), reserved_sms(target))?;
        let side = main.sibling()?;
        Ok(Reducer {
            team,
            communicator,
            computed: main.event()?,
            reduced: side.event()?,
            rehearsed: Vec::new(),
            main,
            side,
        })
    }

    /// Gives every rank the `count` floats of rank 0, and waits.
    pub fn broadcast(&mut self, array: Address, count: usize) -> Result<()> {
        self.communicator.broadcast(&self.main, array, count)?;
        let done = self.main.event()?;
        done.record()?;
        self.wait(&done)
    }

    /// Runs each collective that is new once, and waits. NCCL connects the ranks when a collective first needs it, in a
    /// way that depends on its size, and a capture does not allow the calls that this makes.
    ///
    /// That spoils the arrays. The gradient's buckets depend on the network alone, so they are new only when the ranks
    /// join, and Muon's iterates are dead between passes.
    pub fn rehearse(&mut self, collectives: &[Collective]) -> Result<()> {
        let is_new = |each: &&Collective| !self.rehearsed.contains(&(each.count, each.operation));
        let new: Vec<&Collective> = collectives.iter().filter(is_new).collect();
        if new.is_empty() {
            return Ok(());
        }
        for collective in new {
            self.start(collective)?;
            self.rehearsed.push((collective.count, collective.operation));
        }
        let done = self.side.event()?;
        done.record()?;
        self.wait(&done)
    }

    /// The smallest shape that holds every rank's batch.
    pub fn common_shape(&self, own: PlanShape) -> Result<PlanShape> {
        let own_sizes = (own.rows, own.tail_rows, own.segments, own.time_steps);
        let mut common = PlanShape { reduces: true, ..own };
        for (rows, tail_rows, segments, time_steps) in self.team.exchange(own_sizes)? {
            common = common.union(PlanShape { rows, tail_rows, segments, time_steps, ..own });
        }
        Ok(common)
    }

    pub fn holds_for_all(&self, holds: bool) -> Result<bool> {
        Ok(!self.team.exchange(holds)?.contains(&false))
    }

    /// Enqueues a plan's launches, with its collectives beside them.
    pub fn enqueue(&self, launches: &[Ready], collectives: &[Collective]) -> Result<()> {
        let mut pending = collectives.iter().peekable();
        for (index, launch) in launches.iter().enumerate() {
            while let Some(collective) = pending.next_if(|collective| collective.after == index) {
                self.start(collective)?;
                if collective.is_awaited {
                    self.reduced.record()?;
                    self.main.follow(&self.reduced)?;
                }
            }
            launch.enqueue(&self.main, false)?;
        }
        Ok(())
    }

    /// Puts a collective on the side stream, after all that the main one has been given.
    fn start(&self, &Collective { address, count, operation, .. }: &Collective) -> Result<()> {
        self.computed.record()?;
        self.side.follow(&self.computed)?;
        self.communicator.exchange(&self.side, address, count, operation)
    }

    /// See [`Team::limit_wait`].
    pub fn limit_wait(&self) -> Result<WaitLimit> {
        self.team.limit_wait()
    }

    /// Waits for `event`, unless a rank is lost or a collective hangs.
    pub fn wait(&mut self, event: &Event) -> Result<()> {
        let _limit = self.limit_wait()?;
        let poll = || {
            while !event.has_happened()? {
                self.team.check()?;
                self.communicator.check()?;
                thread::sleep(POLL);
            }
            Ok(())
        };
        poll().inspect_err(|_| self.abort())
    }

    /// See [`Communicator::abort`].
    pub fn abort(&mut self) {
        self.communicator.abort();
    }
}
