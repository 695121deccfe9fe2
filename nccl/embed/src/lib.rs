//! `cargo install` installs no shared library, and stable Cargo tells no crate where one was built.
//! The compiler's own arguments do: it lies beside the `rlib` of the same package.

use std::path::PathBuf;

use proc_macro::TokenStream;

/// `library_bytes!(crate_name, "file name")` gives the bytes of that crate's shared library. The
/// calling crate must depend on that one. They are empty where code is only checked.
///
/// A copy with the given name goes to the calling crate's `OUT_DIR`, for a wheel to install.
#[proc_macro]
pub fn library_bytes(input: TokenStream) -> TokenStream {
    let input = input.to_string();
    let (name, file) = input.split_once(',').expect("a crate and a file's name");
    let prefix = format!("{}=", name.trim());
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
        Some(path) => {
            let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("a build script"));
            let copy = folder.join(file.trim().trim_matches('"'));
            std::fs::copy(&path, copy).expect("room in OUT_DIR");
            format!("include_bytes!({:?})", path.to_string_lossy())
        }
        None => "&[]".into(),
    };
    code.parse().expect("an expression")
}
