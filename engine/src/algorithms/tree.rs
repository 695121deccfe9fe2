//! Double binary tree: half of the message goes up and down each of two trees, whose inner nodes
//! are each other's leaves, so every link carries the same load in logarithmic depth.
//!
//! Across nodes the trees join teams, and each local rank relays its own share.

use super::relay::{self, Family};
use super::{Definition, Grid, Request};
use crate::operation::{Collective, Operation};
use crate::plan::Plan;
use crate::topology::Topology;

pub(crate) const DEFINITION: Definition = Definition { cost, plan };

fn team_size(topology: &Topology) -> u32 {
    if topology.teams() > 1 { topology.team } else { 1 }
}

fn cost(operation: &Operation, topology: &Topology) -> Option<f64> {
    let passes = match operation.collective {
        _ if topology.ranks < 2 => return None,
        Collective::AllReduce => 2.0,
        Collective::Broadcast | Collective::Reduce => 1.0,
        _ => return None,
    };
    let team = f64::from(team_size(topology));
    let depth = f64::from((topology.ranks / team_size(topology)).ilog2());
    let local_steps = if team > 1.0 { 2.0 } else { 0.0 };
    let share = operation.block_bytes() as f64 / team;
    // Within a node, some of a tree's edges join neighbours, and some do not.
    let mixed = (topology.links.neighbour_rate * topology.links.all_pairs_rate).sqrt();
    let network = 2.0 * share / if topology.nodes == 1 { mixed } else { topology.far_rate() };
    let local = passes * share * (team - 1.0) / topology.links.all_pairs_rate;
    let latency =
        passes * depth * topology.far_latency() + local_steps * topology.links.local_latency;
    // A pipeline takes a while to fill; this keeps a ring ahead on the largest messages.
    Some(latency + 1.1 * network.max(local))
}

/// The family of `team` in a tree numbered in order from 1, where team 0 has number `1 + shift`.
/// Odd numbers are leaves, and the root is the highest power of two.
pub fn family(team: u32, teams: u32, shift: u32) -> Family {
    let number = (team + shift) % teams + 1;
    let team_of = |number: u32| (number - 1 + teams - shift % teams) % teams;
    let reach = |number: u32| 1 << number.trailing_zeros();
    let above = |&n: &u32| Some(if n & (2 * reach(n)) == 0 { n + reach(n) } else { n - reach(n) });
    let parent = match number == 1 << teams.ilog2() {
        true => None,
        false => std::iter::successors(above(&number), above).find(|&n| n <= teams),
    };
    let left = (reach(number) > 1).then(|| number - reach(number) / 2);
    let right =
        (0..number.trailing_zeros()).rev().map(|bit| number + (1 << bit)).find(|&n| n <= teams);
    Family {
        parent: parent.map(|parent| (team_of(parent), u32::from(number > parent))),
        children: [left.map(team_of), right.map(team_of), None],
    }
}

fn plan(request: &Request) -> Plan {
    let collective = request.operation.collective;
    let grid = Grid::new(request, team_size(request.topology));
    let root_number = 1 << grid.teams.ilog2();
    let shifts = match collective {
        Collective::AllReduce => vec![0, 1],
        _ => vec![root_number - 1 + grid.teams - request.operation.root / grid.size],
    };
    let slots = relay::slots(collective, grid, 2);
    let program = |(tree, &shift): (u32, &u32)| {
        relay::program(
            request,
            grid,
            slots,
            &family(grid.team, grid.teams, shift),
            tree * grid.size,
        )
    };
    let cut = request.cut(shifts.len() as u32 * grid.size);
    request.assemble(cut, slots.chunks(), (0..).zip(&shifts).map(program).collect())
}
