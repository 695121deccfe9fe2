//! Embeds the machine code that `kernels/build_cubins.py` has made, if a build names its folder.

use std::path::PathBuf;

const FOLDER_VARIABLE: &str = "RINGWRIGHT_CUBINS";

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-env-changed={FOLDER_VARIABLE}");
    let mut entries = Vec::new();
    if let Some(folder) = std::env::var_os(FOLDER_VARIABLE).map(PathBuf::from) {
        println!("cargo::rerun-if-changed={}", folder.display());
        println!("cargo::rerun-if-changed=kernels/kernels.ptx");
        let is_current =
            std::fs::read(folder.join("kernels.ptx"))? == std::fs::read("kernels/kernels.ptx")?;
        assert!(is_current, "{folder:?} has other kernels; run kernels/build_cubins.py again");
        for entry in folder.read_dir()? {
            let path = entry?.path().canonicalize()?;
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if let Some(capability) = name.strip_suffix(".cubin") {
                entries.push(format!("({capability}, aligned!({path:?})),"));
            }
        }
    }
    entries.sort();
    let out = PathBuf::from(std::env::var_os("OUT_DIR").unwrap_or_default());
    std::fs::write(out.join("cubins.rs"), format!("&[{}]", entries.concat()))
}
