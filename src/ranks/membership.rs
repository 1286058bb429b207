//! One process's part in a job, from meeting the others to telling them how it ended.

use std::path::Path;
use std::sync::Arc;

use super::launch::Launch;
use super::{GiveUp, Team};
use crate::error::{Error, Result};

/// If it is dropped before it has finished or failed, the other ranks are told so, and do not wait.
pub(crate) struct Membership {
    team: Arc<Team>,
    /// Whether rank 0 started this process, and so speaks for it.
    is_child: bool,
    has_ended: bool,
}

impl Membership {
    /// Waits for all ranks, which must see the same `folder`. Without a `launch`, the process is alone.
    pub fn join(launch: Option<Launch>, folder: &Path, give_up: Option<GiveUp>) -> Result<Membership> {
        let is_child = launch.as_ref().is_some_and(Launch::is_child);
        let team = match launch {
            Some(launch) => launch.meet(folder, give_up)?,
            None => Team::alone(),
        };
        Ok(Membership { team, is_child, has_ended: false })
    }

    pub fn team(&self) -> &Arc<Team> {
        &self.team
    }

    /// Ends a job that went well, after its last exchange.
    pub fn finish(mut self) {
        self.has_ended = true;
        self.team.finish();
    }

    /// Tells the others of `error`, and returns the best account of what went wrong.
    pub fn fail(mut self, error: Error) -> Error {
        self.has_ended = true;
        let error = self.team.fail(error);
        if self.is_child && !self.team.has_vanished() { Error::ReportedByParent(Box::new(error)) } else { error }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if !self.has_ended {
            self.team.fail(Error::Invalid("it left the job before the end".into()));
        }
    }
}
