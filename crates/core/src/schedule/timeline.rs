//! The room on a pool's GPUs, as holds end one after the other.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{SchedulerInput, release_holds};
use crate::capacity::{self, DeviceDemand, DevicePlacement, GpuCapacity};
use crate::model::WallTime;

/// A pool's GPUs at a time that can be moved forward, which frees the holds that have ended.
#[derive(Clone)]
pub struct PoolCapacityTimeline {
    pub now: WallTime,
    pub gpus: Vec<GpuCapacity>,
    /// Each entry is the time at which a hold is freed, and the hold's index. The earliest is on top.
    pub ends: BinaryHeap<Reverse<(WallTime, usize)>>,
}

impl PoolCapacityTimeline {
    pub fn of(input: &SchedulerInput) -> Self {
        let ends = input
            .holds
            .iter()
            .enumerate()
            .filter_map(|(hold_index, hold)| Some(Reverse((hold.frees_at?, hold_index))));
        Self {
            now: input.now,
            gpus: input.gpus.clone(),
            ends: ends.collect(),
        }
    }

    /// Moves time forward until the demand fits, and gives its placements.
    pub fn wait_for(&mut self, demand: &DeviceDemand) -> Option<Vec<DevicePlacement>> {
        loop {
            while let Some(&Reverse((end, ended_hold))) = self.ends.peek()
                && end <= self.now
            {
                release_holds(&mut self.gpus, |hold_index| hold_index == ended_hold);
                self.ends.pop();
            }
            if let Some(placements) = capacity::place(&self.gpus, demand, &|_| true) {
                return Some(placements);
            }
            let Reverse((next_end, _)) = self.ends.peek()?;
            self.now = *next_end;
        }
    }
}
