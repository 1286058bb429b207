//! How much memory a device has, and how much training would take, before anything is allocated.

use sysinfo::{CGroupLimits, Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

use super::{Choice, Learn, Optimizer, Options, choose, cpu, cuda};
use crate::data::Batch;
use crate::error::Result;
use crate::tape::Network;

/// The device that an engine with the same options would use.
pub(crate) struct Room {
    place: Place,
    pub free_bytes: usize,
}

enum Place {
    Cpu(cpu::Footprint),
    Gpu(Box<cuda::Gpu>),
}

impl Room {
    pub fn of(options: &Options) -> Result<Room> {
        Ok(match choose(options)? {
            Choice::Gpu(gpu) => Room { free_bytes: gpu.free_bytes()?, place: Place::Gpu(gpu) },
            Choice::Cpu(_) => Room { free_bytes: free_on_host(), place: Place::Cpu(cpu::Footprint::of(options)?) },
        })
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.place, Place::Gpu(_))
    }

    /// Returns the memory for the parameters, with their gradients, their packed copies and what `optimizer` keeps.
    pub fn parameter_bytes(&self, network: &Network, optimizer: Optimizer) -> usize {
        match self.place {
            Place::Gpu(_) => cuda::parameter_bytes(network, optimizer),
            Place::Cpu(cpu) => cpu.parameter_bytes(network, optimizer),
        }
    }

    /// Returns the memory for the activations of any one of `batches`.
    pub fn pass_bytes(&self, network: &Network, batches: &[Batch], learn: Option<&Learn>) -> usize {
        match &self.place {
            Place::Gpu(gpu) => cuda::pass_bytes(gpu, network, batches, learn),
            Place::Cpu(cpu) => cpu.pass_bytes(network, batches.iter().map(Batch::rows).max().unwrap_or(0), learn),
        }
    }
}

/// Returns the free memory with swap, within what is left of the limit of a container or a batch job. Where the system
/// does not say, there is no limit.
fn free_on_host() -> usize {
    let Ok(mut system) = System::new() else { return usize::MAX };
    system.refresh_memory();
    let own = Pid::from_u32(std::process::id());
    let _ = system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
    let limits = system.process(own).and_then(Process::cgroup_limits).or_else(|| system.cgroup_limits());
    let on_host = system.available_memory() + system.free_swap();
    // A container's own figure for free memory leaves out the cached files, which it would give up.
    let left = |limits: CGroupLimits| limits.total_memory.saturating_sub(limits.rss);
    let limits = limits.filter(|limits| limits.total_memory < system.total_memory());
    usize::try_from(limits.map_or(on_host, left).min(on_host)).unwrap_or(usize::MAX)
}
