//! Folds steps that come again into `repeat`s, as they are added.

use std::collections::HashMap;
use std::fmt;

/// The longest loop that is found, in steps that are themselves folded.
const LONGEST: usize = 4096;
/// Keeps the text within what a scenario may have.
const MAX_BYTES: usize = 12 << 20;

#[derive(Clone, PartialEq)]
enum Item {
    /// Its place among the texts.
    Step(usize),
    Repeat(u64, Vec<Item>),
}

#[derive(Default)]
pub struct Folded {
    numbers: HashMap<String, usize>,
    texts: Vec<String>,
    items: Vec<Item>,
    /// Of the texts that the items stand for.
    bytes: usize,
}

impl Folded {
    /// `step` is one line of YAML.
    pub fn push(&mut self, step: String) {
        self.bytes += step.len();
        let number = *self.numbers.entry(step).or_insert_with_key(|step| {
            self.texts.push(step.clone());
            self.texts.len() - 1
        });
        self.items.push(Item::Step(number));
        while (1..self.items.len().min(LONGEST + 1)).any(|length| self.fold_last(length)) {}
    }

    pub fn is_full(&self) -> bool {
        self.bytes > MAX_BYTES
    }

    fn size(&self, items: &[Item]) -> usize {
        let size = |item: &Item| match item {
            Item::Step(number) => self.texts[*number].len(),
            Item::Repeat(_, body) => self.size(body),
        };
        items.iter().map(size).sum()
    }

    /// Whether the last `length` items were another pass of what comes before them.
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
        self.bytes -= self.size(&self.items[start..]);
        self.items.truncate(kept);
        true
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, items: &[Item], indent: usize) -> fmt::Result {
        let lead = " ".repeat(indent);
        items.iter().try_for_each(|item| match item {
            Item::Step(number) => writeln!(f, "{lead}- {}", self.texts[*number]),
            Item::Repeat(times, body) => match body[..] {
                [Item::Step(number)] => {
                    let step = &self.texts[number];
                    writeln!(f, "{lead}- repeat: {{ times: {times}, steps: [{{ {step} }}] }}")
                }
                _ => {
                    writeln!(f, "{lead}- repeat:\n{lead}    times: {times}\n{lead}    steps:")?;
                    self.write(f, body, indent + 6)
                }
            },
        })
    }
}

impl fmt::Display for Folded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, &self.items, 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fold(letters: &str) -> Folded {
        let mut folded = Folded::default();
        letters.chars().for_each(|letter| folded.push(letter.into()));
        folded
    }

    fn spell(folded: &Folded, items: &[Item], repeat: &dyn Fn(u64, String) -> String) -> String {
        let spell = |item: &Item| match item {
            Item::Step(number) => folded.texts[*number].clone(),
            Item::Repeat(times, body) => repeat(*times, spell(folded, body, repeat)),
        };
        items.iter().map(spell).collect()
    }

    #[test]
    fn loops_within_loops_are_found() {
        let folded = fold(&format!("x{}y", "abababccd".repeat(1000)));
        let short = spell(&folded, &folded.items, &|times, body| format!("{times}({body})"));
        assert_eq!((&*short, folded.bytes), ("x1000(3(ab)2(c)d)y", 6));
    }

    proptest::proptest! {
        #[test]
        fn unfolding_gives_the_steps_back(letters in "[abc]{0,80}") {
            let folded = fold(&letters);
            let long = spell(&folded, &folded.items, &|times, body| body.repeat(times as usize));
            proptest::prop_assert_eq!(long, letters);
        }
    }
}
