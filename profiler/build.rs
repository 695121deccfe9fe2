fn main() {
    // NCCL closes a plugin after its last communicator, and this one's threads live on.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
