fn main() {
    // The library has threads and handlers that outlive a `dlclose`.
    println!("cargo::rustc-link-arg=-Wl,-soname,libnccl.so.2,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
