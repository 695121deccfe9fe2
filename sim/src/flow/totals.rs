//! What all of an operation's steps need of each link.

use rustc_hash::FxHashMap;

use super::graph::{GraphEnd, OpGraph, slice_of};
use crate::Time;
use crate::network::LinkId;

#[derive(Default)]
pub struct Totals {
    numbers: FxHashMap<LinkId, LinkId>,
    /// Each link that is used, with the seconds for which it is needed.
    pub loads: Vec<(LinkId, Time)>,
    /// Of those, the seconds for which it carries bytes.
    pub carrying: Vec<Time>,
    /// Seconds for which channels are busy, added up.
    pub channel_time: Time,
}

impl Totals {
    /// Takes in what the graph has gained since `start`, for `chunks` chunks. The links in that part
    /// get their places in `loads` as their numbers.
    pub fn add(&mut self, graph: &mut OpGraph, start: GraphEnd, chunks: f64) {
        for (link, ..) in &mut graph.loads[start.loads..] {
            *link = *self.numbers.entry(*link).or_insert_with(|| {
                self.loads.push((*link, 0.0));
                self.carrying.push(0.0);
                self.loads.len() as LinkId - 1
            });
        }
        for body in &graph.loops[start.loops..] {
            let times = chunks * f64::from(body.rounds);
            for operation in slice_of(&graph.operations, &body.operations) {
                for &(link, needed, carried) in slice_of(&graph.loads, &operation.loads) {
                    self.loads[link as usize].1 += times * f64::from(needed);
                    self.carrying[link as usize] += times * f64::from(carried);
                }
                self.channel_time +=
                    times * operation.cost.map_or(0.0, |cost| f64::from(cost.channel));
            }
        }
    }
}
