//! Which rank this process is, from a job's `gpus` or the environment that torchrun or `srun` gave it.

use sysinfo::System;

use crate::error::{Error, Result, ensure, ensure_setting};

/// Holds the rank and the invitation of a process that rank 0 started.
pub(super) const CHILD_VARIABLE: &str = "GCNN_CHILD_RANK";
pub(super) const LOOPBACK: &str = "127.0.0.1";
/// SLURM numbers the shells of `sbatch` and `salloc` from here. They are not tasks of `srun`.
const FIRST_SPECIAL_STEP: usize = 0xffff_fff0;

/// One process's place in a job.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Launch {
    pub rank: usize,
    pub size: usize,
    /// Its place among the ranks on its machine.
    pub local_rank: usize,
    pub(super) origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Origin {
    /// This process starts the others.
    Parent,
    Child {
        invitation: String,
    },
    Launcher {
        /// The same on all of a job's ranks, and as far as the launcher allows on no others.
        job: String,
        /// How this rank reaches rank 0. `None` is by the name that rank 0 gives itself.
        host: Option<String>,
        /// All ranks are on this machine.
        is_local: bool,
    },
}

impl Launch {
    /// `None` for a process that is on its own, without `gpus` or a launcher.
    pub fn detect(gpus: Option<usize>) -> Result<Option<Launch>> {
        Launch::read(gpus, &|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    pub(super) fn read(gpus: Option<usize>, variable: &dyn Fn(&str) -> Option<String>) -> Result<Option<Launch>> {
        ensure_setting!(gpus != Some(0), "training", "gpus" = 0, "at least 1");
        if let Some((size, child)) = gpus.zip(variable(CHILD_VARIABLE)) {
            let (rank, invitation) = child.split_once(' ').unwrap_or_default();
            let rank = parse(CHILD_VARIABLE, rank)?;
            let origin = Origin::Child { invitation: invitation.into() };
            return Ok(Some(Launch { rank, size, local_rank: rank, origin }));
        }
        match (Launch::of_launcher(variable)?, gpus) {
            (Some(Launch { size: size @ 2.., .. }), Some(_)) => {
                let reason = format!("the launcher has started {size} ranks, each for one GPU");
                Err(Error::inapplicable("training", "gpus", reason))
            }
            (_, Some(size)) => Ok(Some(Launch { rank: 0, size, local_rank: 0, origin: Origin::Parent })),
            (launch, None) => Ok(launch),
        }
    }

    fn of_launcher(variable: &dyn Fn(&str) -> Option<String>) -> Result<Option<Launch>> {
        let number = |name: &str| variable(name).map(|value| parse(name, &value)).transpose();
        let required = |name: &str| {
            number(name)?.ok_or_else(|| Error::Invalid(format!("the launcher's environment has no {name}")))
        };
        let join = |names: &[&str]| names.iter().filter_map(|name| variable(name)).collect::<Vec<_>>().join(" ");
        let step = number("SLURM_STEP_ID")?.or(number("SLURM_STEPID")?);

        // torchrun comes first, since `srun` may have started it.
        let (rank, size, local_rank, is_local, job);
        if let Some(both) = number("RANK")?.zip(number("WORLD_SIZE")?) {
            (rank, size) = both;
            local_rank = number("LOCAL_RANK")?.unwrap_or(rank);
            is_local = number("LOCAL_WORLD_SIZE")? == Some(size);
            job = join(&["MASTER_PORT", "TORCHELASTIC_RUN_ID"]);
        } else if step.is_some_and(|step| step < FIRST_SPECIAL_STEP) {
            rank = required("SLURM_PROCID")?;
            size = number("SLURM_STEP_NUM_TASKS")?.map_or_else(|| required("SLURM_NTASKS"), Ok)?;
            local_rank = required("SLURM_LOCALID")?;
            is_local = number("SLURM_STEP_NUM_NODES")?.or(number("SLURM_NNODES")?) == Some(1);
            job = join(&["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"]);
        } else {
            return Ok(None);
        }
        // Machines that share a folder may each run a job of their own on torchrun's default port.
        let job = job + &System::host_name().ok().filter(|_| is_local).unwrap_or_default();
        ensure!(rank < size, "the launcher's environment gives rank {rank} of only {size}");
        let host = if is_local { Some(LOOPBACK.into()) } else { variable("MASTER_ADDR") };
        Ok(Some(Launch { rank, size, local_rank, origin: Origin::Launcher { job, host, is_local } }))
    }

    /// Whether rank 0 started this process, and so speaks for it.
    pub fn is_child(&self) -> bool {
        matches!(self.origin, Origin::Child { .. })
    }

    pub fn is_by_launcher(&self) -> bool {
        matches!(self.origin, Origin::Launcher { .. })
    }

    /// This rank's GPU among the `visible` ones. A launcher may show each rank only its own.
    pub fn gpu(&self, visible: usize) -> Result<usize> {
        if self.is_by_launcher() {
            return Ok(if visible == 1 { 0 } else { self.local_rank });
        }
        ensure_setting!(
            self.size <= visible,
            "training",
            "gpus" = self.size,
            "at most the {visible} that the driver shows"
        );
        Ok(self.local_rank)
    }
}

pub(super) fn parse(name: &str, value: &str) -> Result<usize> {
    value.parse().map_err(|_| Error::Invalid(format!("the environment's {name} is {value:?}, not a whole number")))
}
