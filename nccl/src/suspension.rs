//! Where a communicator is between `ncclCommSuspend` and `ncclCommResume`.

use std::time::{Duration, Instant};

use ringwright_runtime::Result;
use ringwright_runtime::raw::{Communicator, PoolChange};

use crate::status::{NcclError, NcclResult, bad_usage};

/// A change that takes this long is worth a warning.
const LONG_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Suspend,
    Resume,
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    /// The communicator's earlier calls have yet to finish.
    Draining,
    Changing(Box<PoolChange>),
    Failed(NcclError),
}

#[derive(Default)]
pub struct Suspension {
    /// From the start of a suspension to the end of the resumption.
    pub is_suspended: bool,
    is_resuming: bool,
    /// When the change will deserve a warning.
    late_at: Option<Instant>,
    stage: Stage,
}

impl Suspension {
    /// Returns whether a change is in progress.
    pub fn state(&self) -> NcclResult<bool> {
        match &self.stage {
            Stage::Idle => Ok(false),
            Stage::Failed(error) => Err(error.clone()),
            Stage::Draining | Stage::Changing(_) => Ok(true),
        }
    }

    pub fn check(&self, direction: Direction) -> NcclResult<()> {
        if self.state()? {
            return Err(bad_usage("a suspension or a resumption is still in progress"));
        }
        match (direction, self.is_suspended) {
            (Direction::Suspend, true) => Err(bad_usage("the communicator is already suspended")),
            (Direction::Resume, false) => Err(bad_usage("the communicator is not suspended")),
            _ => Ok(()),
        }
    }

    pub fn begin(&mut self, direction: Direction) {
        self.is_suspended = true;
        self.is_resuming = direction == Direction::Resume;
        self.late_at = Some(Instant::now() + LONG_WAIT);
        self.stage = Stage::Draining;
    }

    /// Returns whether the change has ended.
    pub fn advance(&mut self, communicator: &Communicator) -> bool {
        self.try_to_advance(communicator).unwrap_or_else(|error| {
            self.stage = Stage::Failed(error.into());
            true
        })
    }

    fn try_to_advance(&mut self, communicator: &Communicator) -> Result<bool> {
        match &mut self.stage {
            Stage::Idle | Stage::Failed(_) => return Ok(true),
            Stage::Draining if communicator.is_idle() == Ok(false) => {}
            Stage::Draining if self.is_resuming => {
                self.stage = Stage::Changing(Box::new(communicator.resume()?));
            }
            Stage::Draining => self.stage = Stage::Changing(Box::new(communicator.suspend()?)),
            Stage::Changing(change) => {
                if change.poll()? {
                    self.stage = Stage::Idle;
                    self.is_suspended = !self.is_resuming;
                }
            }
        }
        if self.late_at.take_if(|late_at| Instant::now() >= *late_at).is_some() {
            let call = if self.is_resuming { "resume" } else { "suspend" };
            tracing::warn!("still waiting for all ranks to {call} after {} s", LONG_WAIT.as_secs());
        }
        Ok(false)
    }

    pub fn abort(&mut self) {
        if matches!(self.stage, Stage::Draining | Stage::Changing(_)) {
            self.stage = Stage::Failed(bad_usage("the communicator has been aborted"));
        }
    }
}
