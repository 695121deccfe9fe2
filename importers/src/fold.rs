//! Folds steps that come again into `repeat`s, as they are added.

use indexmap::IndexMap;
use ringwright_scenarios::write::{Repeat, Step};

/// The longest loop that is found, in steps that are themselves folded.
const MAX_LOOP_LENGTH: usize = 4096;
/// Keeps the text within what a scenario may have.
const MAX_BYTES: usize = 12 << 20;

#[derive(Clone, PartialEq)]
enum Item {
    /// An index into `Folded::distinct`.
    Step(usize),
    Repeat(u64, Vec<Item>),
}

#[derive(Default)]
pub struct Folded {
    /// Each different step, with the bytes that it takes in a file.
    distinct: IndexMap<Step, usize>,
    items: Vec<Item>,
    /// The bytes that `items` take in a file.
    bytes: usize,
    /// Whether steps were left out for want of room.
    pub is_cut: bool,
}

impl Folded {
    pub fn push(&mut self, step: Step) {
        self.is_cut |= self.bytes > MAX_BYTES;
        if !self.is_cut {
            self.push_even_if_full(step);
        }
    }

    pub fn push_even_if_full(&mut self, step: Step) {
        let entry = self.distinct.entry(step);
        self.items.push(Item::Step(entry.index()));
        self.bytes += *entry.or_insert_with_key(Step::written_bytes);
        while self.fold_once() {}
    }

    fn fold_once(&mut self) -> bool {
        let longest = MAX_LOOP_LENGTH.min(self.items.len() - 1);
        (1..=longest).any(|length| self.fold_last(length))
    }

    fn bytes_of(&self, items: &[Item]) -> usize {
        let bytes = |item: &Item| match item {
            Item::Step(index) => self.distinct[*index],
            Item::Repeat(_, body) => self.bytes_of(body),
        };
        items.iter().map(bytes).sum()
    }

    /// Folds the last `length` items if they are another pass of what comes before them.
    fn fold_last(&mut self, length: usize) -> bool {
        let start = self.items.len() - length;
        let (before, pass) = self.items.split_at_mut(start);
        let kept = if let Some(Item::Repeat(times, body)) = before.last_mut()
            && body == pass
        {
            *times += 1;
            start
        } else if before.last() == pass.last() && before.ends_with(pass) {
            before[start - length] = Item::Repeat(2, pass.to_vec());
            start - length + 1
        } else {
            return false;
        };
        self.bytes -= self.bytes_of(&self.items[start..]);
        self.items.truncate(kept);
        true
    }

    fn steps_of(&self, items: &[Item]) -> Vec<Step> {
        let step = |item: &Item| match item {
            Item::Step(index) => self.distinct.keys()[*index].clone(),
            Item::Repeat(times, body) => {
                Step::Repeat(Repeat { times: *times, steps: self.steps_of(body) })
            }
        };
        items.iter().map(step).collect()
    }

    pub fn steps(&self) -> Vec<Step> {
        self.steps_of(&self.items)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fold(letters: &str) -> Folded {
        let mut folded = Folded::default();
        for letter in letters.chars() {
            folded.push(Step::Destroy(letter.into()));
        }
        folded
    }

    fn spell(steps: &[Step], repeat: &dyn Fn(u64, String) -> String) -> String {
        let spell_step = |step: &Step| match step {
            Step::Destroy(letter) => letter.clone(),
            Step::Repeat(inner) => repeat(inner.times, spell(&inner.steps, repeat)),
            other => panic!("{other:?} was never added"),
        };
        steps.iter().map(spell_step).collect()
    }

    #[test]
    fn loops_within_loops_are_found() {
        let folded = fold(&format!("x{}z", "abababccd".repeat(1000)));
        let short = spell(&folded.steps(), &|times, body| format!("{times}({body})"));
        assert_eq!(short, "x1000(3(ab)2(c)d)z");
        assert_eq!(folded.bytes, 6 * "destroy: a\n".len());
    }

    proptest::proptest! {
        #[test]
        fn unfolding_gives_the_steps_back(letters in "[abc]{0,80}") {
            let long = spell(&fold(&letters).steps(), &|times, body| body.repeat(times as usize));
            proptest::prop_assert_eq!(long, letters);
        }
    }
}
