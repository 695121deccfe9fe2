//! The tests of the Python package and of the guide, on the command that has just been built.

use std::path::Path;
use std::process::Command;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn unittest(module: &str) {
    let binaries = Path::new(env!("CARGO_BIN_EXE_ringwright")).parent().unwrap();
    let mut python = Command::new("python3");
    // Without site packages, an installed wheel cannot take this checkout's place.
    python.args(["-S", "-m", "unittest", module]).current_dir(format!("{ROOT}/tests/python"));
    python.env("PYTHONPATH", format!("{ROOT}/python"));
    python.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
    let output = python.output().expect("python3 is on the path");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_package_works() {
    unittest("test_package");
}

#[test]
fn the_guide_is_true() {
    unittest("test_guide");
}

#[test]
fn the_wheel_puts_its_libraries_under_its_own_version() {
    let folder = format!("\"ringwright-{}.data/", env!("CARGO_PKG_VERSION"));
    assert!(include_str!("../../pyproject.toml").contains(&folder));
}
