//! Regular expressions.

/// A pattern that is compiled once.
#[macro_export]
macro_rules! pattern {
    ($text:expr) => {{
        static COMPILED: std::sync::LazyLock<$crate::Regex> =
            std::sync::LazyLock::new(|| $crate::Regex::new($text).expect("a valid pattern"));
        &*COMPILED
    }};
}
