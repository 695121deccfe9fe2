//! `cargo install` installs no shared library, and stable Cargo tells no crate where one was built.
//! The compiler's own arguments do: it lies beside the `rlib` of the same package.

use std::path::PathBuf;

use proc_macro::TokenStream;

/// The bytes of the named crate's shared library. The calling crate must depend on that one. They
/// are empty where code is only checked.
#[proc_macro]
pub fn library_bytes(name: TokenStream) -> TokenStream {
    let prefix = format!("{name}=");
    let expand = |argument: String| match argument
        .strip_prefix('@')
        .and_then(|file| std::fs::read_to_string(file).ok())
    {
        Some(listed) => listed.lines().map(String::from).collect(),
        None => vec![argument],
    };
    let mut arguments =
        std::env::args_os().flat_map(|argument| expand(argument.to_string_lossy().into()));
    let rlib = arguments.find_map(|argument| argument.strip_prefix(&prefix).map(PathBuf::from));
    let built = rlib.filter(|path| path.extension().is_some_and(|extension| extension == "rlib"));
    let code = match built.and_then(|path| std::path::absolute(path.with_extension("so")).ok()) {
        Some(path) => format!("include_bytes!({:?})", path.to_string_lossy()),
        None => "&[]".into(),
    };
    code.parse().expect("an expression")
}
