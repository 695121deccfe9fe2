//! Having a build script gives the command an `OUT_DIR`, from which maturin takes its libraries.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
