//! Text on its way to or from a terminal.

use std::borrow::Cow;

use crate::pattern;

/// Spells out control characters, so that the text is safe to print.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// The text without a terminal's escape sequences.
pub fn without_colours(text: &str) -> Cow<'_, str> {
    pattern!(r"\x1b\[[0-9;]*[A-Za-z]").replace_all(text, "")
}
