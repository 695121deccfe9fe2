//! The order in which a rank of a pipeline runs its passes.

use std::collections::VecDeque;

use super::work::Pass;
use super::{Schedule, Training};

/// One micro-batch's pass through one of a rank's stages.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Task {
    pub pass: Pass,
    /// The place of that stage among the rank's.
    pub turn: usize,
    /// Whether it gathers the stage's weights, or reduces its gradients.
    pub synchronises: bool,
    /// Whether the other stage's backward pass runs beside it. Each hides the other's dispatch.
    pub is_paired: bool,
}

impl Task {
    pub fn new(pass: Pass, turn: usize) -> Self {
        Self { pass, turn, synchronises: false, is_paired: false }
    }
}

/// A list of tasks, with the weights' gradients that it has put off.
#[derive(Default)]
struct Order {
    tasks: Vec<Task>,
    put_off: VecDeque<usize>,
}

impl Order {
    fn add(&mut self, pass: Pass, turn: usize) {
        self.tasks.push(Task::new(pass, turn));
        if pass == Pass::InputGradient {
            self.put_off.push_back(turn);
        }
    }

    fn add_weight_gradient(&mut self) {
        let oldest = self.put_off.pop_front();
        self.tasks.extend(oldest.map(|turn| Task::new(Pass::WeightGradient, turn)));
    }

    fn add_pair(&mut self, forward: usize) {
        self.tasks.push(Task { is_paired: true, ..Task::new(Pass::Forward, forward) });
    }
}

impl Training {
    /// The numbers of micro-batches that go through all of a rank's stages together, the largest first.
    fn rounds(&self) -> impl Iterator<Item = u64> + Clone {
        let all = self.micro_batches();
        let rounds = (all / self.layout.pp).max(1);
        (0..rounds).map(move |round| all / rounds + u64::from(round < all % rounds))
    }

    /// The forward passes that a rank runs before it alternates.
    pub(super) fn warm_up(&self, place: u64) -> u64 {
        let later = self.layout.pp - 1 - place;
        let all = self.micro_batches() * self.layout.vp;
        let round = self.rounds().next().unwrap_or(0);
        match self.layout.vp {
            1 => later.min(all),
            _ if round < self.layout.pp => all,
            vp => ((vp - 1) * round + 2 * later).min(all),
        }
    }

    /// The most passes whose activations a rank holds at once.
    pub(super) fn passes_in_flight(&self, place: u64) -> u64 {
        let most = match self.layout.schedule {
            Schedule::OneForwardOneBackward => self.warm_up(place) + 1,
            Schedule::ZeroBubble => self.warm_up(place) + 1 + place,
            Schedule::DualPipe => self.layout.pp + 1,
        };
        most.min(self.micro_batches() * self.layout.vp)
    }

    fn interleaved(&self, place: u64) -> Order {
        let vp = self.layout.vp as usize;
        let turns = self.rounds().flat_map(|round| {
            (0..vp).flat_map(move |turn| std::iter::repeat_n(turn, round as usize))
        });
        let is_split = self.layout.schedule == Schedule::ZeroBubble;
        let mut forward = turns.clone();
        let mut order = Order::default();
        for turn in forward.by_ref().take(self.warm_up(place) as usize) {
            order.add(Pass::Forward, turn);
        }
        for turn in turns {
            if let Some(turn) = forward.next() {
                order.add(Pass::Forward, turn);
            }
            order.add(if is_split { Pass::InputGradient } else { Pass::Backward }, vp - 1 - turn);
            // Later ranks wait longer for the last gradients, so they keep more for that time.
            if order.put_off.len() as u64 > place {
                order.add_weight_gradient();
            }
        }
        order
    }

    /// The eight phases that DeepSeek has published.
    fn dual_pipe(&self, place: u64) -> Order {
        let pp = self.layout.pp;
        let from_end = place.min(pp - 1 - place);
        let to_middle = pp / 2 - from_end - 1;
        // The stage whose micro-batches enter at the nearer end, and the other.
        let near = usize::from(place >= pp / 2);
        let far = 1 - near;
        let mut order = Order::default();
        for _ in 0..2 * to_middle {
            order.add(Pass::Forward, near);
        }
        for _ in 0..=from_end {
            order.add(Pass::Forward, near);
            order.add(Pass::Forward, far);
        }
        for _ in 0..to_middle {
            order.add(Pass::InputGradient, far);
            order.add_weight_gradient();
            order.add(Pass::Forward, far);
        }
        for _ in 0..self.micro_batches() / 2 + from_end + 1 - pp {
            order.add_pair(near);
            order.add_pair(far);
        }
        for _ in 0..to_middle {
            order.add(Pass::Backward, far);
            order.add_pair(far);
        }
        for (count, turn) in (0..2 * (from_end + 1)).zip([far, near].into_iter().cycle()) {
            order.add(if count > from_end { Pass::InputGradient } else { Pass::Backward }, turn);
        }
        for _ in 0..to_middle {
            order.add_weight_gradient();
            order.add(Pass::InputGradient, near);
        }
        order
    }

    pub(super) fn tasks(&self, place: u64) -> Vec<Task> {
        let is_dual = self.layout.schedule == Schedule::DualPipe;
        let mut order = if is_dual { self.dual_pipe(place) } else { self.interleaved(place) };
        while !order.put_off.is_empty() {
            order.add_weight_gradient();
        }
        let mut tasks = order.tasks;
        let turns = self.layout.stages_of(place).len();
        let mut has_gathered = vec![false; turns];
        for task in tasks.iter_mut().filter(|task| task.pass == Pass::Forward) {
            task.synchronises = !std::mem::replace(&mut has_gathered[task.turn], true);
        }
        // Sharded gradients are reduced whenever the rank goes on to another stage.
        let reduces_each_round = self.layout.zero == 2 && self.layout.vp > 2;
        let mut has_reduced = vec![false; turns];
        let mut next_turn = None;
        let has_gradients = |pass| matches!(pass, Pass::Backward | Pass::WeightGradient);
        for task in tasks.iter_mut().rev().filter(|task| has_gradients(task.pass)) {
            let ends_round = next_turn.replace(task.turn) != Some(task.turn);
            let is_last = !std::mem::replace(&mut has_reduced[task.turn], true);
            task.synchronises = is_last || reduces_each_round && ends_round;
        }
        tasks
    }

    /// After how many tasks the order repeats itself, once the pipeline is full.
    pub(super) fn period(&self) -> usize {
        let round = self.rounds().last().unwrap_or(1);
        let passes = if self.layout.vp == 1 { 1 } else { round * self.layout.vp } as usize;
        match self.layout.schedule {
            Schedule::OneForwardOneBackward => 2 * passes,
            Schedule::ZeroBubble => 3 * passes,
            Schedule::DualPipe => 2,
        }
    }
}
