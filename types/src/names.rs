//! Names as people write them in files, flags and variables.

use strum::EnumMessage;

/// A misspelling is shown up to this many characters.
const MAX_SHOWN: usize = 60;
/// The least [`similarity`] at which a name is offered as what the user meant.
const LIKELY_MEANT: f64 = 1.2;

/// From 0 to 2, where 2 is the same but for letter case.
fn similarity(word: &str, name: &str) -> f64 {
    let word = word.to_lowercase();
    let name = name.to_lowercase();
    strsim::normalized_damerau_levenshtein(&word, &name) + strsim::jaro_winkler(&word, &name)
}

/// Says that `word` is no valid `what`, and offers the nearest valid spelling.
pub fn unknown<'a>(what: &str, word: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let valid: Vec<&str> = valid.into_iter().filter(|name| !name.is_empty()).collect();
    let word: String = word.chars().take(MAX_SHOWN).collect();
    // In reverse, so that the first of equally near names wins.
    let nearest =
        valid.iter().rev().max_by(|a, b| similarity(&word, a).total_cmp(&similarity(&word, b)));
    let shown = word.escape_debug();
    let Some(nearest) = nearest else {
        return format!("unknown {what} `{shown}`: there are none here");
    };
    if similarity(&word, nearest) >= LIKELY_MEANT {
        return format!("unknown {what} `{shown}`; did you mean `{nearest}`?");
    }
    format!("unknown {what} `{shown}`; the nearest is `{nearest}`, out of {}", valid.join(", "))
}

/// Whether two names are the same but for letter case and the choice of `-` or `_`.
pub fn same_name(a: &str, b: &str) -> bool {
    let normalize = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
    a.bytes().map(normalize).eq(b.bytes().map(normalize))
}

/// Looks `word` up among named values.
pub fn choose<T: Clone>(what: &str, word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    match choices.iter().find(|(name, _)| same_name(name, word.trim())) {
        Some((_, value)) => Ok(value.clone()),
        None => Err(unknown(what, word, choices.iter().map(|(name, _)| *name))),
    }
}

/// Looks `word` up among all spellings of an enum's variants.
pub fn choose_variant<T: Copy + EnumMessage>(
    what: &str,
    word: &str,
    variants: &[T],
) -> Result<T, String> {
    let mut choices = Vec::new();
    for &variant in variants {
        // strum lists a variant's own name after its aliases, and messages list it first.
        let mut spellings = variant.get_serializations().to_vec();
        spellings.rotate_right(1);
        choices.extend(spellings.into_iter().map(|spelling| (spelling, variant)));
    }
    choose(what, word, &choices)
}

/// Gives an enum `ALL`, `name`, and a `FromStr` whose error offers the nearest spelling.
///
/// The enum derives strum's `EnumMessage`, `VariantArray` and `VariantNames`, and has no explicit
/// discriminants. `$what` is what messages call a value of it.
#[macro_export]
macro_rules! impl_names {
    ($type:ty, $what:literal) => {
        impl $type {
            /// Every value, in order of declaration.
            pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

            /// The spelling used in files, flags and reports.
            pub const fn name(self) -> &'static str {
                <Self as strum::VariantNames>::VARIANTS[self as usize]
            }
        }

        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(word: &str) -> std::result::Result<Self, String> {
                $crate::names::choose_variant($what, word, Self::ALL)
            }
        }
    };
}
